"""A smaller form of a case that is over the size budget: the same call on shorter axes."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from opcov.calls import recipes
from opcov.calls.arguments import constant, tensors_in
from opcov.calls.execute import invoke, run_on_cpu, store
from opcov.records import Call, Case

# Elements of a call's inputs and outputs together.
BUDGET = 1 << 20
_META = torch.device("meta")
_MOST_LENGTHS = 5
_CPU_TRIES = 4
Shapes = list[tuple[int, ...]]


def size_of(case: Case) -> int:
    return _elements(_shapes(case, _outputs(case, on_cpu=False)))


def reduced(case: Case, budget: int = BUDGET, least: int = 32) -> Case | None:
    """None if the case is within the budget, or if no smaller form of it is valid.

    Equal lengths stay equal, different ones stay different, and odd ones stay odd.
    """
    outputs = _outputs(case, on_cpu=False)
    shapes = _shapes(case, outputs)
    if _elements(shapes) <= budget:
        return None
    tries = 0
    for lengths in _choices(shapes, least):
        smaller = _resized(case, lengths, with_values=False)
        if outputs is not None and not _alike(outputs, _outputs(smaller, on_cpu=False)):
            continue
        smaller = _resized(case, lengths, with_values=True)
        for candidate in (smaller, _with_indices_below(smaller, min(lengths.values()))):
            found = _outputs(candidate, on_cpu=True)
            if found is not None and (outputs is None or _alike(outputs, found)):
                return candidate
        if (tries := tries + 1) == _CPU_TRIES:
            break
    return None


def _shapes(case: Case, outputs: Shapes | None) -> Shapes:
    return [spec.shape for spec in case.tensors] + (outputs or [])


def _elements(shapes: Shapes, lengths: Mapping[int, int] | None = None) -> int:
    new = lengths or {}
    return sum(math.prod(new.get(length, length) for length in shape) for shape in shapes)


def _choices(shapes: Shapes, least: int) -> Iterator[dict[int, int]]:
    """New lengths for some of the long axes, the choice that saves most first."""
    long = sorted({n for shape in shapes for n in shape if n > least + 1})[-_MOST_LENGTHS:]
    choices = []
    for count in range(1, len(long) + 1):
        for chosen in itertools.combinations(long, count):
            new = (least + least // 4 * rank + n % 2 for rank, n in enumerate(chosen))
            lengths = {old: n for old, n in zip(chosen, new, strict=True) if n < old}
            if 2 * _elements(shapes, lengths) <= _elements(shapes):
                choices.append(lengths)
    return iter(sorted(choices, key=lambda lengths: _elements(shapes, lengths)))


def _alike(before: Shapes, after: Shapes | None) -> bool:
    """A slice or a split that now falls outside its axis would make another call of it."""
    if after is None or len(before) != len(after):
        return False
    pairs = zip(before, after, strict=True)
    return all([min(n, 2) for n in old] == [min(n, 2) for n in new] for old, new in pairs)


def _outputs(case: Case, on_cpu: bool) -> Shapes | None:
    """The shapes that the case's calls return. None if one of them raises."""
    shapes = []
    try:
        slots = {
            slot: recipes.build(spec)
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


def _resized(case: Case, lengths: Mapping[int, int], with_values: bool) -> Case:
    def changed(value: Any) -> Any:
        if isinstance(value, list):
            return [changed(item) for item in value]
        if isinstance(value, dict):
            return {k: v if k in ("tensor", "numpy") else changed(v) for k, v in value.items()}
        return lengths.get(value, value) if type(value) is int else value

    def call(old: Call) -> Call:
        vmap = tuple((lengths.get(size, size), randomness) for size, randomness in old.vmap)
        kwargs = {name: changed(value) for name, value in old.kwargs.items()}
        return replace(old, args=changed(old.args), kwargs=kwargs, vmap=vmap)

    shapes = (tuple(lengths.get(n, n) for n in spec.shape) for spec in case.tensors)
    tensors = tuple(
        recipes.cut(spec, shape) if with_values else replace(spec, shape=shape)
        for spec, shape in zip(case.tensors, shapes, strict=True)
    )
    views, later = tuple(map(call, case.views)), tuple(map(call, case.later_views))
    return replace(case, call=call(case.call), tensors=tensors, views=views, later_views=later)


def _with_indices_below(case: Case, limit: int) -> Case:
    tensors = tuple(
        recipes.with_values(replace(spec, sketch=None), recipes.build(spec).fmod(limit))
        if spec.dtype in ("int64", "int32")
        else spec
        for spec in case.tensors
    )
    return replace(case, tensors=tensors)
