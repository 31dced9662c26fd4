"""Cases that are safe to share: the same calls, on stand-ins for the user's values."""

import itertools
import math
import zlib
from collections import Counter
from collections.abc import Callable, Container, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from opcov.calls import input_values, operations, synthetic_values
from opcov.calls.graph import Graph
from opcov.records.cases import Call, Case, TensorSpec
from opcov.records.op_groups import LINEAR_ALGEBRA, STRUCTURED
from opcov.records.op_names import base_name
from opcov.records.redaction import LEAST_PRIVATE, redacted_text
from opcov.records.traces import Recording
from opcov.tracers.cases.case_maker import HEALTHY, health

_NO_STAND_IN = "only the model's own values make this call valid, and a trace holds none"
_TRIES = 4
# The numbers that these calls are given are elements or indices.
_TAKES_DATA = (
    "tensor",
    "as_tensor",
    "asarray",
    "new_tensor",
    "__getitem__",
    "__setitem__",
    "select",
)
# Tags whose numbers are slots and sizes.
_NOT_DATA = ("tensor", "numpy", "batched", "size", "slice")


def with_stand_ins(recording: Recording, graph: Graph, model: str) -> Recording:
    """The recording as it may be stored. The graph's steps are given the new cases' ids."""
    integers, ids, uses = graph.private_integers(), {}, []
    anonymiser = Anonymiser(integers, any(isinstance(each, float) for each in graph.numbers))
    alike = Counter[str]()
    for use in recording.uses:
        # Like calls get unlike stand-ins, so that each keeps a verdict of its own.
        alike[use.case.summary] += 1
        seed = f"{model} {use.case.summary} {alike[use.case.summary]}"
        uses.append(replace(use, case=anonymiser.case(use.case, zlib.crc32(seed.encode()))))
        ids[use.case.id] = uses[-1].case.id
    for step in graph.steps:
        step.case = ids.get(step.case, step.case)
        step.alias_cases = [ids.get(case, case) for case in step.alias_cases]
    gaps = tuple(redacted_text(gap, integers) for gap in recording.gaps)
    return replace(recording, uses=tuple(uses), gaps=gaps)


class Anonymiser:
    def __init__(self, integers: Container[int], has_floats: bool) -> None:
        """With `has_floats`, Python has seen one of the user's, from which any float may stem."""
        self._integers, self._has_floats = integers, has_floats

    def case(self, original: Case, seed: int) -> Case:
        """The first stand-in on which the CPU behaves as it does on the real values."""
        if original.unchecked:
            return original
        real, runnable = None, None
        for attempt in range(_TRIES):
            case = self._attempt(original, seed + attempt, keeps_totals=attempt == _TRIES - 1)
            # Rounded quantiles keep their signs, and so stay in the op's domain.
            is_sketched = all(spec.data is None for spec in case.tensors)
            if case == original or (is_sketched and case.call == original.call):
                return case
            found = health(case, map(input_values.build, case.tensors))
            if found == HEALTHY:
                return case
            real = real or health(original, map(input_values.build, original.tensors))
            if found == real:
                return case
            runnable = runnable or (case if found[0] else None)
        return runnable or replace(case, unchecked=_NO_STAND_IN)

    def call(self, call: Call, random: np.random.Generator) -> Call:
        """With stand-ins for the data among its Python arguments."""

        def change(value: Any) -> Any:
            if isinstance(value, list | dict):
                if base_name(call.op) in _TAKES_DATA and _shape_of(value):
                    return synthetic_values.stand_in(
                        torch.from_numpy(np.array(value)), random
                    ).tolist()
                return _inside(value, change)
            return self._number(call.op, value) if type(value) in (int, float) else value

        kwargs = {key: change(value) for key, value in call.kwargs.items()}
        return replace(call, args=list(map(change, call.args)), kwargs=kwargs)

    def _number(self, op: str, value: float) -> float:
        is_data = base_name(op) in _TAKES_DATA
        if synthetic_values.is_public(value):
            return value
        if isinstance(value, float):
            # One that a person typed, such as a rate of 0.999, has few digits.
            is_private = (is_data or self._has_floats) and float(f"{value:.3g}") != value
            return float(synthetic_values.rough(value)) if is_private else value
        is_private = is_data or (operations.takes_values(op) and abs(value) in self._integers)
        return (
            int(synthetic_values.rough(value))
            if is_private and abs(value) >= LEAST_PRIVATE
            else value
        )

    def _attempt(self, original: Case, seed: int, keeps_totals: bool) -> Case:
        random = np.random.default_rng(seed)
        call = self.call(original.call, random)
        views = tuple(self.call(view, random) for view in original.views)
        later = tuple(self.call(view, random) for view in original.later_views)
        # An element that equals a size or an argument, such as a padding index, goes on doing so.
        sizes = {size for spec in original.tensors for size in spec.shape}
        given = _numbers([call.args, call.kwargs])
        landmarks = {float(n): float(n) for n in (*sizes, *(size - 1 for size in sizes), *given)}
        before, after = ((*each.args, *each.kwargs.values()) for each in (original.call, call))
        pairs = zip(before, after, strict=True)
        landmarks |= {old: new for old, new in pairs if type(old) in (int, float)}

        def values(tensor: torch.Tensor) -> torch.Tensor:
            is_inexact = tensor.is_floating_point() or tensor.is_complex()
            if tensor.numel() == 0:
                return tensor
            if not is_inexact:
                is_lengths = keeps_totals and tensor.dim() == 1 and int(tensor.sum()) in sizes
                if is_lengths and tensor.dtype != torch.bool:
                    return synthetic_values.lengths_stand_in(tensor)
            elif tensor.dim() > 1 and call.op in STRUCTURED:
                if operations.library_of(call.op) == "torchvision" and tensor.shape[-1] in (4, 5):
                    return synthetic_values.boxes_stand_in(tensor, random)
                if call.op in LINEAR_ALGEBRA and tensor.double().isfinite().all():
                    return synthetic_values.matrix_stand_in(tensor, random)
            whole = {k: v for k, v in landmarks.items() if float(v).is_integer()}
            return synthetic_values.stand_in(tensor, random, whole)

        def spec(old: TensorSpec, position: int) -> TensorSpec:
            new = input_values.with_changed_values(old, values, synthetic_values.rough_quantiles)
            return old if new == old and not old.sketch else replace(new, seed=seed + position)

        tensors = tuple(map(spec, original.tensors, itertools.count()))
        return replace(original, call=call, views=views, later_views=later, tensors=tensors)


def _shape_of(value: Any) -> tuple[int, ...] | None:
    """None for anything but a number, or lists of them that are nested as a tensor's are."""
    if not isinstance(value, list):
        return () if type(value) in (bool, int, float) else None
    shape, *others = set(map(_shape_of, value)) or [None]
    return None if others or shape is None else (len(value), *shape)


def _inside(value: list[Any] | dict[str, Any], change: Callable[[Any], Any]) -> Any:
    if isinstance(value, list):
        return list(map(change, value))
    # A tuple of indices is no tensor's data, though a list in it may be.
    return {
        tag: content
        if tag in _NOT_DATA
        else _inside(content, change)
        if isinstance(content, list)
        else content
        for tag, content in value.items()
    }


def _numbers(encoded: Any) -> Iterator[float]:
    if isinstance(encoded, list):
        yield from (number for item in encoded for number in _numbers(item))
    elif isinstance(encoded, dict):
        yield from _numbers([item for tag, item in encoded.items() if tag not in _NOT_DATA])
    elif type(encoded) in (int, float) and math.isfinite(encoded):
        yield encoded
