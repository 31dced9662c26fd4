"""A smaller form of a case that is over the size budget: the same call on shorter axes."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from opcov.calls import input_values
from opcov.calls.arguments import constant, tensors_in
from opcov.calls.execute import invoke, run_on_cpu, store
from opcov.records.cases import Call, Case, TensorSpec
from opcov.records.jobs import BUDGET
from opcov.records.op_names import base_name
from opcov.worker.fatal_inputs import is_fatal

_META = torch.device("meta")
_MOST_LENGTHS = 5
_CPU_TRIES = 24
_LEAST = (32, 8, 2)
# Kernels and heads are no longer than this, and are left alone.
_SHORT = 9
_DIVISORS = (4, 16, 64)
_SLOT_TAGS = ("tensor", "numpy")
_INDEXING = ("__getitem__", "__setitem__", "select", "slice", "narrow")
Shapes = list[tuple[int, ...]]


def size_of(case: Case) -> int:
    return _elements(_shapes(case, _outputs(case, on_cpu=False)))


def reduced(case: Case, budget: int = BUDGET) -> Case | None:
    """None if the case is within the budget, or if no smaller form of it is valid."""
    outputs = _outputs(case, on_cpu=False)
    shapes = _shapes(case, outputs)
    if _elements(shapes) <= budget:
        return None
    tries = 0
    for lengths, wraps in itertools.product(_choices(shapes, budget), (False, True)):
        smaller = _resized(case, lengths, wraps, with_values=False)
        if outputs is not None and not _alike(outputs, _outputs(smaller, on_cpu=False)):
            continue
        smaller = _resized(case, lengths, wraps, with_values=True)
        found = _outputs(smaller, on_cpu=True)
        if found is not None and (outputs is None or _alike(outputs, found)):
            return smaller
        # Tries on small tensors are cheap.
        tries += max(_elements(shapes, lengths), budget // 64)
        if tries > _CPU_TRIES * budget:
            break
    return None


def _shapes(case: Case, outputs: Shapes | None) -> Shapes:
    return [spec.shape for spec in case.tensors] + (outputs or [])


def _elements(shapes: Shapes, lengths: Mapping[int, int] | None = None) -> int:
    new = lengths or {}
    return sum(math.prod(new.get(length, length) for length in shape) for shape in shapes)


def _choices(shapes: Shapes, budget: int) -> list[dict[int, int]]:
    """New lengths for the long axes. Those within the budget come first, the mildest first."""
    every = sorted({n for shape in shapes for n in shape})
    ranked = []
    for mildness, least in enumerate(_LEAST):
        long = [n for n in every if n > max(least + 1, _SHORT)][-_MOST_LENGTHS:]
        subsets = (c for size in range(len(long)) for c in itertools.combinations(long, size + 1))
        # A few fixed lengths let many cases share one compiled program.
        choices = [_fixed(chosen, least) for chosen in subsets]
        # One divisor keeps sums and multiples, as between an LSTM's gates and its state.
        for divisor in _DIVISORS:
            divided = {n: n // divisor for n in long if n % divisor == 0 and n >= 8 * divisor}
            choices.append(_fixed([n for n in long if n not in divided], least) | divided)
        for lengths in choices:
            size = _elements(shapes, lengths)
            if 2 * size <= _elements(shapes):
                ranked.append(((mildness if size <= budget else len(_LEAST), size), lengths))
    ranked.sort(key=lambda pair: pair[0])
    return list({tuple(lengths.items()): lengths for _, lengths in ranked}.values())


def _fixed(chosen: Sequence[int], least: int) -> dict[int, int]:
    """Different lengths stay different, and odd ones stay odd."""
    new = (least + max(least // 4, 2) * rank + n % 2 for rank, n in enumerate(chosen))
    return {old: n for old, n in zip(chosen, new, strict=True) if n < old}


def _alike(before: Shapes, after: Shapes | None) -> bool:
    """A slice or a split that now falls outside its axis would make another call of it."""
    if after is None or len(before) != len(after):
        return False
    pairs = zip(before, after, strict=True)
    return all([min(n, 2) for n in old] == [min(n, 2) for n in new] for old, new in pairs)


def _outputs(case: Case, on_cpu: bool) -> Shapes | None:
    """The shapes that the case's calls return. None if PyTorch does not take one of them."""
    attempt = partial(_try_outputs, case, on_cpu)
    return None if is_fatal(attempt) else attempt()


def _try_outputs(case: Case, on_cpu: bool) -> Shapes | None:
    shapes = []
    try:
        slots = {
            slot: input_values.build(spec)
            if on_cpu
            else torch.empty(spec.shape, dtype=constant("dtype", spec.dtype), device=_META)
            for slot, spec in enumerate(case.tensors)
        }
        for call in (*case.views, case.call, *case.later_views):
            if on_cpu:
                outputs = tensors_in(run_on_cpu(call, slots))
            else:
                outputs = tensors_in(invoke(call, slots, {"backend": _META}))
                store(call, outputs, slots)
            shapes += [tuple(output.shape) for output in outputs]
    except Exception:
        return None
    return shapes


def _resized(case: Case, lengths: Mapping[int, int], wraps: bool, with_values: bool) -> Case:
    """`wraps` brings indices, in tensors and in the views' arguments, within the shortest axis."""
    shortest = min(lengths.values())

    def changed(value: Any, in_view: bool) -> Any:
        if isinstance(value, list):
            return [changed(item, in_view) for item in value]
        if isinstance(value, dict):
            return {k: v if k in _SLOT_TAGS else changed(v, in_view) for k, v in value.items()}
        if type(value) is not int:
            return value
        if value < 0 and in_view and -value in lengths:
            return -lengths[-value]
        # Not every backend clamps a bound that is counted from the end and lies before the start.
        if value < -max(shortest, _SHORT) and in_view and -value not in unchanged:
            return -max(shortest // 2, 1)
        is_index = wraps and in_view and value > 0 and value not in unchanged
        return lengths.get(value, value % shortest if is_index else value)

    def call(old: Call, in_view: bool = True) -> Call:
        vmap = tuple((lengths.get(size, size), randomness) for size, randomness in old.vmap)
        kwargs = {name: changed(value, in_view) for name, value in old.kwargs.items()}
        return replace(old, args=changed(old.args, in_view), kwargs=kwargs, vmap=vmap)

    def tensor(spec: TensorSpec) -> TensorSpec:
        shape = tuple(lengths.get(n, n) for n in spec.shape)
        if not with_values:
            return replace(spec, shape=shape)
        spec = input_values.cut(spec, shape)
        if wraps and shape and spec.dtype in ("int64", "int32"):
            values = input_values.build(spec).fmod(shortest)
            return input_values.with_values(replace(spec, sketch=None), values)
        return spec

    unchanged = {n for spec in case.tensors for n in spec.shape}
    own = call(case.call, in_view=base_name(case.call.op) in _INDEXING)
    views, later = tuple(map(call, case.views)), tuple(map(call, case.later_views))
    return replace(
        case, call=own, tensors=tuple(map(tensor, case.tensors)), views=views, later_views=later
    )
