"""Checking that a write through one view of a tensor shows through another."""

from dataclasses import replace

from opcov.backends.converted_calls import Snippet
from opcov.calls.aten_names import label
from opcov.calls.dispatch_log import storage_of
from opcov.calls.execute import copy_call, run_on_cpu
from opcov.errors import one_line
from opcov.records.cases import Call, Case
from opcov.records.verdicts import Cause, Lowering, Verdict
from opcov.worker.backend import Backend, Slots
from opcov.worker.judge.assess import Uncheckable, assess
from opcov.worker.judge.blame import own_lowering
from opcov.worker.judge.structure import same_values
from opcov.worker.trial import Trial

RULE = "aliasing"


def lost_write(view: Lowering, write: str) -> Cause:
    """The blocker for a view that does not share memory with its base."""
    lowering = Lowering(f"aliasing:{view.op}", view.op, view.source, "aliasing")
    return Cause(lowering, "wrong", f"a write by {write} does not pass through {view.op}")


def check_aliasing(backend: Backend, case: Case) -> Verdict:
    assert case.reader is not None
    trial = Trial.of(case)
    if backend.converts(trial.call) and (shown := _shown_at_once(backend, trial, case)):
        return shown
    views = (*case.views, *case.later_views)
    mirror = trial.on_cpu()
    for view in case.later_views:
        run_on_cpu(view, mirror)
    lowerings = [_check_view(backend, trial, view, mirror) for view in views]

    write = assess(backend, trial)
    reference = write.reference
    if not reference.written:
        raise Uncheckable("the call writes nothing on the CPU")
    writer = next(iter(reference.written))
    if write.failed:
        # The write has a case of its own. A plain copy shows what happens once it is fixed.
        source = -1
        tensors = {**trial.tensors, source: reference.result.arguments[writer].clone()}
        trial = replace(trial.making(copy_call(writer, source)), tensors=tensors)

    with backend.answering(trial.call, reference.label):
        try:
            stale = _stale(backend, backend.slots_after(trial, case.later_views), mirror, writer)
        except Exception as error:
            raise Uncheckable(f"the write through the view raises {one_line(error)}") from None
    if case.reader not in stale:
        return Verdict("ok", lowerings=tuple(dict.fromkeys(lowerings)), rule=RULE)

    # The write stops at a view that has it on one side and lacks it on the other.
    path, culprit = {writer, case.reader}, lowerings[-1]
    for view, lowering in zip(reversed(views), reversed(lowerings), strict=True):
        if taken := path.intersection(view.outputs):
            path.add(view.inputs[0])
            if any((view.inputs[0] in stale) != (slot in stale) for slot in taken):
                culprit = lowering
                break
    cause = lost_write(culprit, reference.label)
    return Verdict("wrong", cause.detail, (cause,), rule=RULE)


def _shown_at_once(backend: Backend, trial: Trial, case: Case) -> Verdict | None:
    """A converter functionalizes, so one program mostly shows what else takes one for each view."""
    snippet = Snippet(trial.tensors, trial.views, trial.call, case.later_views)
    with backend.answering(trial.call, label(trial.call.op)):
        found = backend.adapter.converted_calls.run(snippet)
    if isinstance(found.results, Exception) or snippet.draws:
        return None
    expected = snippet.forward([tensor.clone() for tensor in trial.tensors.values()])
    if not all(map(same_values, expected, found.results)):
        return None
    lowerings = dict.fromkeys(map(backend.adapter.lowering_of, found.ops))
    return Verdict("ok", lowerings=tuple(lowerings), rule=RULE)


def _check_view(backend: Backend, trial: Trial, view: Call, mirror: Slots) -> Lowering:
    """A view that is wrong in itself has a case of its own, and says nothing about aliasing."""
    inputs = {slot: mirror[slot] for slot in view.inputs}
    found = assess(backend, replace(trial.making(view), tensors=inputs, views=()))
    if found.failed:
        raise Uncheckable(f"the view that it depends on, {view.op}, fails")
    return replace(own_lowering(backend, found), op=found.reference.label)


def _stale(backend: Backend, slots: Slots, mirror: Slots, writer: int) -> set[int]:
    """The aliases of the written tensor that do not show what the backend wrote to it."""
    mirror[writer].copy_(backend.download(slots[writer]))
    storage = storage_of(mirror[writer])
    return {
        slot
        for slot, tensor in mirror.items()
        if storage_of(tensor) == storage and not same_values(tensor, backend.download(slots[slot]))
    }
