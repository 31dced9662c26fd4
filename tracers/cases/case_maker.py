"""Cutting one step out of a Graph as a Case that stands alone."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import torch

from opcov.calls import input_values, operations
from opcov.calls.arguments import tensors_in
from opcov.calls.execute import run_on_cpu, with_arguments
from opcov.calls.graph import Graph, lineage
from opcov.records.cases import Call, Case, TensorSpec
from opcov.records.op_groups import STRUCTURED

# Element counts up to which tensors are kept exactly, when a sketch will not do.
_MEDIUM = 1 << 14
_LARGE = 1 << 18
_MAX_VIEWS = 8


@dataclass(frozen=True)
class Detail:
    """How much of a model its trace keeps."""

    # Calls that differ only in their lengths.
    family: int = 32
    # Tensors of so many elements are kept exactly, and indices that compress to so many bytes.
    exact_up_to: int = input_values.SMALL
    index_limit: int = input_values.INDEX_LIMIT
    # Recipes for at most so many elements are tried on the CPU before they are stored.
    tried_up_to: float = math.inf


@dataclass(frozen=True)
class _Outline:
    """A case before its values are chosen: its steps, and the graph's slots that feed them."""

    index: int
    views: list[int]
    sources: list[int]
    reader: int | None = None


class CaseMaker:
    """Makes cases from the steps of a graph, given the values of a replay just before each."""

    def __init__(self, graph: Graph, values: Mapping[int, torch.Tensor], detail: Detail) -> None:
        self._detail = detail
        self._graph = graph
        self._values = values
        self._parents = graph.parents()
        self._reshaped = {slot for step in graph.steps for slot in step.reshapes}

    def signature(self, index: int, alias: tuple[int, int] | None) -> str | None:
        """Equal for calls that differ only in values. None if the alias cannot be rebuilt."""
        step = self._graph.steps[index]
        if step.unchecked:
            return f"{step.call.op} {step.unchecked}"
        outline = self._outline(index, alias)
        if outline is None:
            return None
        if alias:
            return repr(self._skeleton(outline))
        view_ops = [self._graph.steps[view].call.op for view in outline.views]
        return repr((view_ops, self._skeleton(_Outline(index, [], step.call.inputs))))

    def skeleton(self, index: int, alias: tuple[int, int] | None) -> Case:
        """The case without its values."""
        step = self._graph.steps[index]
        if step.unchecked:
            return Case(Call(step.call.op), unchecked=step.unchecked)
        outline = self._outline(index, alias)
        assert outline is not None
        return self._skeleton(outline)

    def case(self, index: int, alias: tuple[int, int] | None) -> Case:
        """The most compact form on which the CPU behaves as it does on the real values."""
        step = self._graph.steps[index]
        if step.unchecked:
            return self.skeleton(index, alias)
        viewed = self._outline(index, alias)
        assert viewed is not None
        flat = viewed if alias else _Outline(index, [], step.call.inputs)
        least = self._detail.exact_up_to
        if step.call.op in STRUCTURED:
            least = _LARGE if step.call.op.startswith(("torch.", "aten.")) else _MEDIUM
        attempts = [(viewed, least), (viewed, _MEDIUM), (flat, least), (flat, _LARGE)]
        real: tuple[bool, ...] | None = None
        cases = []
        for outline, limit in attempts:
            case = self._with_values(outline, max(limit, least))
            cases.append(case)
            sketched = [math.prod(spec.shape) for spec in case.tensors if spec.sketch]
            # The attempts that follow would keep none of these exactly.
            if not outline.views and min(sketched, default=math.inf) > _LARGE:
                return case
            if not sketched or sum(sketched) > self._detail.tried_up_to:
                return case
            found = health(case, [input_values.build(spec) for spec in case.tensors])
            if found == HEALTHY:
                return case
            real = real or health(case, [self._values[s].clone() for s in outline.sources])
            if found == real:
                return case
        return cases[0]

    def _outline(self, index: int, alias: tuple[int, int] | None) -> _Outline | None:
        call = self._graph.steps[index].call
        if alias is None:
            views = {step for slot in call.inputs for step in self._layout_steps(slot)}
        else:
            writer, reader = (lineage(slot, self._parents) for slot in alias)
            common = next(slot for slot in writer if slot in reader)
            below = writer[: writer.index(common)] + reader[: reader.index(common)]
            if self._reshaped & {common, *below}:
                return None
            views = {self._parents[slot][1] for slot in below}
        calls = [self._graph.steps[view].call for view in sorted(views)]
        made = {slot for view in calls for slot in view.outputs}
        needed = (slot for each in (*calls, call) for slot in each.inputs if slot not in made)
        sources = list(dict.fromkeys(needed))
        if not all(slot in self._values for slot in sources):
            return None
        return _Outline(index, sorted(views), sources, alias[1] if alias else None)

    def _layout_steps(self, slot: int, limit: int = _MAX_VIEWS) -> list[int]:
        """The view steps that make a tensor unlike a fresh one, on some backend."""
        if slot not in self._parents or limit == 0:
            return []
        parent, index = self._parents[slot]
        if self._reshaped & {slot, parent}:
            return []
        tensor, base = self._values[slot], self._values[parent]
        earlier = self._layout_steps(parent, limit - 1)
        is_slice = self._graph.steps[index].call.op == operations.GET_ITEM
        if is_slice or not tensor.is_contiguous() or (earlier and tensor.is_set_to(base)):
            return [*earlier, index]
        return []

    def _skeleton(self, outline: _Outline) -> Case:
        numbers = {slot: number for number, slot in enumerate(outline.sources)}

        def renumber(index: int) -> Call:
            call = self._graph.steps[index].call
            call = with_arguments(call, tensor=numbers.__getitem__, numpy=numbers.__getitem__)
            outputs = tuple(
                None if slot is None else numbers.setdefault(slot, len(numbers))
                for slot in call.outputs
            )
            wrt = call.wrt if index == outline.index and outline.reader is None else ()
            return replace(call, outputs=outputs, unread=(), wrt=tuple(numbers[s] for s in wrt))

        views = tuple(renumber(view) for view in outline.views if view < outline.index)
        call = renumber(outline.index)
        later = tuple(renumber(view) for view in outline.views if view > outline.index)
        reader = None if outline.reader is None else numbers[outline.reader]
        return Case(call, tuple(map(self._layout, outline.sources)), views, later, reader)

    def _layout(self, slot: int) -> TensorSpec:
        host, requires_grad = slot in self._graph.host, slot in self._graph.requires_grad
        return input_values.layout_of(self._values[slot], host=host, requires_grad=requires_grad)

    def _with_values(self, outline: _Outline, exact_up_to: int) -> Case:
        case = self._skeleton(outline)
        specs = (
            input_values.with_values(
                spec, self._values[slot], exact_up_to, self._detail.index_limit
            )
            for spec, slot in zip(case.tensors, outline.sources, strict=True)
        )
        return replace(case, tensors=tuple(specs))


HEALTHY = (True, True, True)


def health(case: Case, tensors: Iterable[torch.Tensor]) -> tuple[bool, ...]:
    """Whether the call runs, gives no NaN, and gives something other than zeros."""
    slots = dict(enumerate(tensors))
    try:
        for view in case.views:
            run_on_cpu(view, slots)
        outputs = tensors_in(run_on_cpu(case.call, slots))
    except Exception:
        return (False,)
    floats = [t for t in outputs if t.is_floating_point() and t.layout == torch.strided]
    has_nan = any(bool(t.isnan().any()) for t in floats)
    return (True, not has_nan, not floats or any(bool(t.any()) for t in floats))
