"""Calls that are wrong, and whose fault cannot reach a model's outputs, state or gradients.

This goes by dataflow and not by the outputs that one input gives, since `argmax` or a mask can hide
a wrong value on this input and show it on the next.
"""

from collections.abc import Iterator
from dataclasses import replace

import torch

from opcov.calls.arguments import leaves
from opcov.calls.execute import run_on_cpu
from opcov.calls.graph import Graph, Step, lineage
from opcov.calls.operations import UnknownOperation
from opcov.records.verdicts import Excuse
from opcov.records.whole_model_jobs import GraphJob
from opcov.worker.backend import Backend
from opcov.worker.judge.reference import as_tensor
from opcov.worker.judge.structure import NARROWED, unequal
from opcov.worker.model.comparison import relative_error
from opcov.worker.trial import Trial, is_inexact

Slots = dict[int, torch.Tensor]
_ROUNDING_STEPS = 4


def harmless_cases(backend: Backend, graph: Graph, job: GraphJob) -> dict[str, Excuse]:
    silent = {step.case for step in graph.steps} & job.silent
    if not silent:
        return {}
    unused = silent - {step.case for step in _needed(graph)}
    try:
        cast_away = _cast_away(backend, graph, silent - unused, job.mode.exports)
    except (UnknownOperation, RuntimeError):
        # The backend's PyTorch does not repeat the recorded calls, so nothing is shown of these.
        cast_away = set()
    return {**dict.fromkeys(unused, "unused"), **dict.fromkeys(cast_away, "cast_away")}


def _needed(graph: Graph) -> Iterator[Step]:
    """The steps that a result, or anything that Python or an unchecked call sees, depends on."""
    parents = graph.parents()

    def bases(slots: object) -> set[int]:
        return {lineage(slot, parents)[-1] for slot in leaves(slots) if slot is not None}

    wanted = bases(graph.results)
    for step in reversed(graph.steps):
        made = (*step.call.outputs, *step.writes, *step.reshapes)
        is_seen = step.unchecked or step.reads or not made or None in made
        if is_seen or wanted & bases(made):
            wanted |= bases(step.call.inputs)
            yield step


def _cast_away(backend: Backend, graph: Graph, cases: set[str], exported: bool) -> set[str]:
    """Those whose values are right in another dtype, which is gone before anything can see it."""
    # By case, the tensors that have another dtype on the backend.
    others: dict[str, Slots] = {case: {} for case in cases}
    values: Slots = {}
    for index, step, _ in graph.walk(values):
        if not others:
            break
        inputs = step.call.inputs
        met = [c for c, odd in others.items() if c == step.case or odd.keys() & inputs]
        before = {slot: values[slot].clone() for slot in inputs} if met else {}
        result = None if step.unchecked else run_on_cpu(step.call, values, index)
        for case in met:
            given = before | {s: t for s, t in others[case].items() if s in before}
            made = replace(step, call=replace(step.call, exported=exported))
            found = _outputs(backend, graph, made, index, given, case == step.case)
            right = [*leaves(result), *(values[slot] for slot in step.writes)]
            odd = None if found is None else _odd_outputs(step, right, found, case == step.case)
            if odd is None or (case == step.case and not odd):
                del others[case]
            else:
                others[case] |= odd
    return {case for case, odd in others.items() if odd.keys().isdisjoint(graph.results)}


def _outputs(
    backend: Backend, graph: Graph, step: Step, index: int, given: Slots, on_backend: bool
) -> list[object] | None:
    """What the step returns and writes, given these tensors. None if that is not known."""
    if step.unchecked:
        return None
    if not on_backend:
        slots = {slot: tensor.clone() for slot, tensor in given.items()}
        try:
            result = run_on_cpu(step.call, slots, index)
        except Exception:
            return None
        return [*leaves(result), *(slots[slot] for slot in step.writes)]
    trial = Trial(replace(step.call, wrt=()), given, (), frozenset(graph.host & given.keys()))
    found = backend.attempt(trial, step.call.op).result
    if found is None or found.misplaced:
        return None
    outputs = [*found.outputs, *(found.arguments[slot] for slot in step.writes)]
    right = [each for each in leaves(trial.run()) if each is not None]
    for at, (own, other) in enumerate(zip(outputs, right, strict=False)):
        # Such a backend narrows every tensor, and that is no fault of this call.
        is_narrowed = _is_narrowed(other, own)
        outputs[at] = own.to(other.dtype) if backend.adapter.narrows and is_narrowed else own
    return outputs


def _is_narrowed(wanted: object, got: object) -> bool:
    if not (isinstance(wanted, torch.Tensor) and isinstance(got, torch.Tensor)):
        return False
    return NARROWED.get(wanted.dtype) == got.dtype


def _odd_outputs(
    step: Step, right: list[object], found: list[object], is_source: bool
) -> Slots | None:
    """The outputs that have another dtype. None if any has other values, or is seen by Python."""
    right, found = ([each for each in side if each is not None] for side in (right, found))
    if len(right) != len(found):
        return None
    slots, odd = iter((*step.call.outputs, *step.writes)), {}
    for wanted, got in zip(right, found, strict=True):
        slot = next(slots, None) if isinstance(wanted, torch.Tensor) else None
        wanted, got = as_tensor(wanted), as_tensor(got)
        if not _are_equal_but_for_dtype(wanted, got, is_source) or (
            slot is None and wanted.dtype != got.dtype
        ):
            return None
        if slot is not None and wanted.dtype != got.dtype:
            odd[slot] = got
    return odd


def _are_equal_but_for_dtype(wanted: torch.Tensor, got: torch.Tensor, is_source: bool) -> bool:
    """Only the faulty call itself may round to a narrower float. No later one may feel that."""
    if wanted.shape != got.shape or is_inexact(wanted) != is_inexact(got):
        return wanted.shape == got.shape and wanted.double().equal(got.double())
    if not is_inexact(wanted):
        return not unequal(wanted.long(), got).any()
    step = max(torch.finfo(each.dtype).eps for each in (wanted, got)[: 1 + is_source])
    return relative_error(wanted, got) <= _ROUNDING_STEPS * step
