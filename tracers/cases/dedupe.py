"""From a Graph to its distinct cases, by replaying it on the CPU."""

import math
import zlib
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from opcov.calls.execute import run_on_cpu
from opcov.calls.graph import Graph, Step, lineage
from opcov.records.cases import Case
from opcov.records.traces import Recording, Site, Use
from opcov.tracers.cases.aliases import shared_writes
from opcov.tracers.cases.case_maker import CaseMaker, Detail
from opcov.tracers.cases.length_families import Family, family_of, representatives
from opcov.tracers.recording import large_models

_SITES = 3
# How many sets of integer arguments to keep for calls that are otherwise alike.
_INDEX_VARIANTS = 3


@dataclass
class _Draft:
    # The step and the alias that the case is made from.
    origin: tuple[int, tuple[int, int] | None]
    family: Family
    # Positions among the call's inputs and outputs that none of the merged calls reads later.
    unread: set[int]
    case: Case | None = None
    count: int = 0
    sites: list[Site] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)


def dedupe(graph: Graph, detail: Detail | None = None) -> Recording:
    """The graph's cases. Each step is told which cases stand for it."""
    detail = detail or Detail()
    _mark_unread(graph)
    values: dict[int, torch.Tensor] = {}
    maker = CaseMaker(graph, values, detail)
    readers = shared_writes(graph)
    drafts: dict[Any, dict[int, _Draft]] = defaultdict(dict)
    members = Counter[Hashable]()

    def add(index: int, alias: tuple[int, int] | None) -> None:
        step = graph.steps[index]
        signature = maker.signature(index, alias)
        if signature is None:
            return
        inputs = [] if step.unchecked or alias else [values[slot] for slot in step.call.inputs]
        flags, magnitude = _value_class(inputs)
        variants = drafts[signature, flags, magnitude]
        digest = _index_digest(inputs)
        if digest not in variants and len(variants) >= _INDEX_VARIANTS:
            digest = next(iter(variants))
        slots = [*step.call.inputs, *step.call.outputs]
        unread = {position for position, slot in enumerate(slots) if slot in step.call.unread}
        if digest not in variants:
            family = family_of(maker.skeleton(index, alias), flags)
            variants[digest] = _Draft((index, alias), family, unread)
            members[family.key] += 1
            # Choosing values is slow, and most members of a large family will be left out.
            if members[family.key] <= detail.family:
                variants[digest].case = maker.case(index, alias)
        draft = variants[digest]
        draft.unread &= unread
        draft.count += 1
        draft.steps.append(step)
        if step.site not in draft.sites and len(draft.sites) < _SITES:
            draft.sites.append(step.site)

    for index in _replay(graph, values):
        for alias in (None, *readers.get(index, ())):
            add(index, alias)
    distinct = [draft for variants in drafts.values() for draft in variants.values()]
    kept = _thinned(distinct, detail.family)

    waiting = defaultdict(list)
    for draft in (draft for draft in kept if draft.case is None):
        waiting[draft.origin[0]].append(draft)
    for index in _replay(graph, values) if waiting else ():
        for draft in waiting.pop(index, ()):
            draft.case = maker.case(*draft.origin)
        if not waiting:
            break

    note = (
        f"{len(distinct) - len(kept):,} of {len(distinct):,} distinct calls were left out: of "
        f"calls that differ only in lengths, a spread of {detail.family} with the extremes is kept"
    )
    notes = (note,) if len(kept) < len(distinct) else ()
    uses = tuple(map(_finish, kept))
    return Recording(uses, tuple(graph.gaps), notes=notes, left_out=len(distinct) - len(kept))


def _replay(graph: Graph, values: dict[int, torch.Tensor]) -> Iterator[int]:
    """Run the graph, pausing before each step with its inputs in `values`."""
    values.clear()
    for index, step, _ in graph.walk(values, last_uses=_lifetimes(graph)):
        yield index
        if step.unchecked is None:
            run_on_cpu(step.call, values, seed=index)


def _thinned(drafts: list[_Draft], limit: int) -> list[_Draft]:
    replaced = representatives([draft.family for draft in drafts], limit)
    for left_out, kept in replaced.items():
        drafts[kept].count += drafts[left_out].count
        drafts[kept].unread &= drafts[left_out].unread
        drafts[kept].steps += drafts[left_out].steps
    return [draft for position, draft in enumerate(drafts) if position not in replaced]


def _finish(draft: _Draft) -> Use:
    case = draft.case
    assert case is not None
    if case.unchecked is None and case.reader is None:
        slots = [*case.call.inputs, *case.call.outputs]
        unread = {slot for position in draft.unread if (slot := slots[position]) is not None}
        case = replace(case, call=replace(case.call, unread=tuple(sorted(unread))))
    for step in draft.steps:
        if case.reader is None:
            step.case = case.id
        else:
            step.alias_cases.append(case.id)
    return Use(case, draft.count, tuple(draft.sites), tuple(draft.steps[0].ops))


def _mark_unread(graph: Graph) -> None:
    parents = graph.parents()
    last_read = {slot: index for index, step in enumerate(graph.steps) for slot in step.call.inputs}
    last_read |= dict.fromkeys(graph.results, len(graph.steps))
    base_read: dict[int, int] = defaultdict(int)
    for slot, index in last_read.items():
        base = lineage(slot, parents)[-1]
        base_read[base] = max(base_read[base], index)
    for index, step in enumerate(graph.steps):
        inputs = step.call.inputs
        fresh = [slot for slot in step.call.outputs if slot is not None and slot not in inputs]
        unread = [slot for slot in fresh if slot not in last_read]
        if len(unread) == len(step.call.outputs):
            # The model may still have read their shapes, and a check needs something to judge.
            unread = []
        unread += [
            slot
            for slot in inputs
            if base_read[lineage(slot, parents)[-1]] <= index
            and slot not in (*step.writes, *step.reshapes, *graph.host)
        ]
        step.call = replace(step.call, unread=tuple(unread))


def _lifetimes(graph: Graph) -> dict[int, int]:
    """Last uses, with whatever made a view kept for as long as the view, to rebuild it from."""
    last = graph.last_uses()
    for step in reversed(graph.steps):
        for view, _ in step.views:
            for slot in step.call.inputs:
                last[slot] = max(last[slot], last[view])
    return last


def _value_class(inputs: list[torch.Tensor]) -> tuple[tuple[Any, ...], int]:
    """A coarse summary under which calls of one shape may take different paths or overflow."""
    flags, largest = [], 0.0
    for tensor in inputs:
        if tensor.numel() == 0 or tensor.is_complex() or large_models.is_mapped(tensor):
            continue
        wide = tensor if tensor.dtype in (torch.float32, torch.int64) else tensor.double()
        low, high = (float(end) for end in wide.aminmax())
        finite = math.isfinite(low) and math.isfinite(high)
        flags.append((finite, math.isnan(low), low < 0, low == 0, low == high))
        if finite:
            largest = max(largest, -low, high)
    return tuple(flags), math.frexp(largest)[1] // 3


def _index_digest(inputs: list[torch.Tensor]) -> int:
    digest = 0
    for tensor in inputs:
        if not (tensor.is_floating_point() or tensor.is_complex()):
            # A tensor that NumPy has seen can no longer be resized.
            digest = zlib.crc32(tensor.clone().numpy().tobytes(), digest)
    return digest
