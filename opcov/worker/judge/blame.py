"""From a failed trial to the piece of the backend that is at fault."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch._subclasses import fake_tensor
from torch.utils._pytree import tree_map_only

from opcov.backends import lowering_library
from opcov.backends.base import Evidence, InnerCall
from opcov.backends.converted_calls import Snippet
from opcov.calls import aten_names, operations
from opcov.calls.arguments import BACKEND, REFUSALS, Unsupported, encode, tensors_in
from opcov.calls.execute import invoke, run_on_cpu
from opcov.records.cases import Call
from opcov.records.op_groups import TAKES_CPU_TENSORS, TAKES_LENGTHS
from opcov.records.op_names import without_overload
from opcov.records.verdicts import NARROWING, Cause, Lowering
from opcov.worker.backend import Backend
from opcov.worker.judge.assess import Assessment, Uncheckable, assess
from opcov.worker.judge.differentiation import gradient_trial
from opcov.worker.judge.reference import Reference
from opcov.worker.judge.structure import same_values
from opcov.worker.trial import Trial

NARROWING_CURE = (
    "64-bit values do not survive narrowing to 32 bits; --x64 (jax_enable_x64) cures it"
)
NARROWING_ADVICE = "Turn on jax_enable_x64 (--x64 in opcov), or keep the model's values in 32 bits."
_PLACEMENT_ADVICE = "Create the CPU tensor with device=x.device, or register it as a buffer."
_MAX_INNER_CALLS = 200
_DATA_ADVICE = (
    "Its result's shape or a Python value depends on the data, which a compiled program cannot "
    "hold. Use a fixed-size form, or keep the call outside the compiled region."
)
NO_GRAD = Lowering("torch.no_grad", "torch.no_grad", kind="override")


def causes_of(backend: Backend, failure: Assessment) -> tuple[Cause, ...]:
    reference, trial = failure.reference, failure.reference.trial
    label = reference.label

    def cause(lowering: Lowering, context: str, advice: str | None = None) -> tuple[Cause, ...]:
        return (Cause(lowering, failure.outcome, context + failure.detail, advice),)

    # An op may refuse narrowed indices although they fit, and a lowering of its own then cures it.
    has_lowering = failure.outcome == "error" and lowering_library.ops_like([label])
    if failure.by_narrowing and not has_lowering:
        return cause(Lowering(NARROWING, label), f"{NARROWING_CURE}: ", NARROWING_ADVICE)
    if failure.attempt.in_setup and not trial.views:
        return cause(Lowering("transfer", "aten._to_copy", kind="placement"), "moving an input: ")
    converts = backend.converts(trial.call)
    if failure.outcome == "wrong" and not converts and _moving_changes_an_input(backend, trial):
        move = backend.adapter.implementation("torch.Tensor.to", "aten._to_copy", Evidence())
        return cause(move, "moving an input to the backend and back changes it: ")
    moved = (
        assess(backend, replace(trial, host=frozenset())) if trial.host and not converts else None
    )
    if moved and (not moved.failed or _has_two_faults(failure, moved)):
        others = causes_of(backend, moved) if moved.failed else ()
        scalars = all(trial.tensors[slot].dim() == 0 for slot in trial.host)
        advice = None if scalars or label in TAKES_CPU_TENSORS else _PLACEMENT_ADVICE
        context = "the model mixes a CPU tensor with the backend's: "
        lowering = Lowering(f"placement:{label}", label, kind="placement")
        if advice is None and not others and (piece := failure.attempt.evidence.raised_in):
            # That piece has to take the CPU tensor, so this is one blocker with its other faults.
            lowering = replace(lowering, id=piece.id, source=piece.source)
        return (*cause(lowering, context, advice), *others)
    if trial.call.op == "torch.Tensor.numpy" and isinstance(failure.attempt.error, TypeError):
        return cause(Lowering(label, label, kind="placement"), "", "Call .cpu() before .numpy().")
    if trial.call.jit and failure.outcome == "error" and _depends_on_data(failure.reference):
        context = "it depends on its data, and so cannot be compiled: "
        return cause(Lowering(f"data:{label}", label), context, _DATA_ADVICE)
    if trial.call.vjp and trial.call.grad != "on" and failure.outcome == "wrong":
        return cause(NO_GRAD, "a gradient passes through a call under torch.no_grad(): ")

    causes = _causes_within(backend, failure) or (own_cause(backend, failure),)
    if trial.call.jit and failure.outcome == "error":
        return tuple(replace(c, detail=f"it cannot be traced: {c.detail}") for c in causes)
    return causes


def _has_two_faults(failure: Assessment, moved: Assessment) -> bool:
    """It fails otherwise with its CPU tensors moved, and PyTorch allows them on a device."""
    is_allowed = failure.reference.label not in TAKES_LENGTHS
    return is_allowed and failure.outcome == "error" and moved.detail != failure.detail


def _moving_changes_an_input(backend: Backend, trial: Trial) -> bool:
    moved = (tensor for slot, tensor in trial.tensors.items() if slot not in trial.host)
    # A move that raises is the call's own error, and is blamed as that.
    with contextlib.suppress(*REFUSALS):
        return not all(same_values(t, backend.download(backend.adapter.upload(t))) for t in moved)
    return False


def _depends_on_data(reference: Reference) -> bool:
    """Whether PyTorch itself needs the values to know the result's form."""
    if reference.result.outputs and not tensors_in(reference.result.outputs):
        return True
    slots = reference.trial.on_cpu()
    try:
        with fake_tensor.FakeTensorMode(allow_non_fake_inputs=True) as mode:
            host = reference.trial.host
            fakes = {s: t if s in host else mode.from_tensor(t) for s, t in slots.items()}
            invoke(reference.trial.call, fakes, {})
    except (fake_tensor.DynamicOutputShapeException, fake_tensor.DataDependentOutputException):
        return True
    except Exception:
        return False
    return False


def _causes_within(backend: Backend, failure: Assessment) -> tuple[Cause, ...]:
    """The faulty inner calls of a composite. Each is then replaced by a right one.

    That shows what it hides. If the call then fails just as before, the composite is at fault too.
    """
    causes: dict[str, Cause] = {}
    remaining: list[Cause] = []
    with contextlib.ExitStack() as bypasses:
        while True:
            found = list(_inner_causes(backend, failure))[::-1]
            if backend.adapter.order_matters:
                # The first fault may have left the worker in a state that fails the later calls.
                found = found[:1]
            if failure.outcome == "missing":
                found.append(own_cause(backend, failure))
            # Unless another inner call explains it.
            is_explained = any(cause.lowering.id not in causes for cause in found)
            found, remaining = found + remaining * (not is_explained), []
            fresh = [
                cause for cause in found if causes.setdefault(cause.lowering.id, cause) is cause
            ]
            ops = {cause.lowering.op for cause in fresh} - {failure.reference.label}
            if (bypass := _bypass(backend, failure, ops)) is None:
                break
            bypasses.enter_context(bypass)
            before, failure = failure, assess(backend, failure.reference.trial)
            if not failure.failed:
                break
            ran = failure.attempt.evidence.lowerings
            is_unmoved = failure.outcome == "wrong" and failure.detail == before.detail
            if is_unmoved and not any(cause.lowering in ran for cause in fresh):
                remaining.append(own_cause(backend, before))
    return tuple(causes.values())


def _bypass(backend: Backend, failure: Assessment, ops: set[str]) -> Any:
    """A context in which the faulty ops run on the CPU, where there can be one."""
    call = failure.reference.trial.call
    if call.jit or call.vjp or backend.converts(call):
        return None
    if ops and all(op.startswith("aten.") for op in ops):
        with contextlib.suppress(operations.UnknownOperation):
            return backend.adapter.bypassing(ops)
    return None


def own_lowering(backend: Backend, assessment: Assessment) -> Lowering:
    reference = assessment.reference
    evidence = assessment.attempt.evidence
    if not backend.converts(reference.trial.call):
        return backend.adapter.implementation(reference.trial.call.op, reference.label, evidence)
    # A call that writes is given a clone to write to.
    left = [each for each in evidence.lowerings if each.op != "aten.clone"]
    own = [each for each in evidence.lowerings if each.op == reference.label]
    return (
        own[0] if own else left[0] if len(left) == 1 else Lowering(reference.label, reference.label)
    )


def piece_behind_view(backend: Backend, failure: Assessment) -> Lowering:
    """For a call that fails only when an argument is a view. Its own lowering may be innocent."""
    trial, own = failure.reference.trial, own_lowering(backend, failure)
    evidence = failure.attempt.evidence
    if failure.attempt.in_setup or trial.call.jit or trial.call.vjp or backend.converts(trial.call):
        return own
    if trial.call.op.startswith("torch.Tensor."):
        receiver = backend.prepare(trial)[trial.call.inputs[0]]
        method = backend.adapter.method_of(receiver, trial.call.op, own.op)
        if method and method.id != own.id:
            return method
    if evidence.raised_in_view:
        # Every call that reads such a view meets this.
        return replace(evidence.raised_in_view, op=aten_names.label(trial.views[-1].op))
    return own


def own_cause(backend: Backend, failure: Assessment) -> Cause:
    error = failure.attempt.error
    missing = error and backend.adapter.missing_op(error)
    op = without_overload(missing or "")
    lowering = Lowering(op, op) if missing else own_lowering(backend, failure)
    if failure.judgement.kind == "placement":
        lowering = replace(lowering, kind="placement")
    return Cause(lowering, failure.outcome, failure.detail)


def inner_calls(backend: Backend, trial: Trial, label: str) -> list[InnerCall]:
    """Run the trial again, collecting the distinct calls that the backend comes down to."""
    found: dict[str, InnerCall] = {}

    def listen(inner: InnerCall) -> None:
        if len(found) < _MAX_INNER_CALLS:
            found.setdefault(_signature(inner), inner)
        if inner.lowering not in announced[-1:] and len(announced) < _MAX_INNER_CALLS:
            announced.append(inner.lowering)
            backend.announce(inner.lowering)

    announced: list[Lowering] = []
    adapter = backend.adapter
    # The call's error is its verdict already. This is after the calls that came before it.
    with backend.answering(trial.call, label), contextlib.suppress(Exception):
        if backend.converts(trial.call):
            snippet = Snippet(trial.tensors, trial.views, trial.call)
            for op, args, kwargs in adapter.converted_calls.leftovers(snippet):
                listen(InnerCall(adapter.lowering_of(op), op, args, kwargs))
        else:
            slots = backend.prepare(trial)
            with adapter.intercepting(listen):
                backend.call(replace(trial.call, vjp=False), slots)
    return list(found.values())


def _signature(inner: InnerCall) -> str:
    with torch._C.DisableTorchFunction():
        arguments = (inner.args, inner.kwargs)
        shapes = tree_map_only(torch.Tensor, lambda t: (t.shape, t.dtype), arguments)
    return f"{inner.function} {shapes}"


def _inner_causes(backend: Backend, failure: Assessment) -> Iterator[Cause]:
    """Inner calls that fail on their own, and not merely because one of theirs does."""
    calls = inner_calls(backend, failure.reference.trial, failure.reference.label)
    if len(calls) == 1 and calls[0].lowering.id == own_lowering(backend, failure).id:
        return
    outer, excused = failure.reference.trial.call, set[int]()
    if converts := backend.converts(outer):
        _convert_together(backend, calls)
    for inner in reversed(calls):
        if inner.declined or id(inner) in excused:
            continue
        try:
            found = assess(backend, _in_the_same_mode(as_trial(inner), outer))
        except (Uncheckable, Unsupported):
            continue
        # A lowering that PyTorch reaches by another route than we do is not shown missing.
        if found.failed and (found.outcome != "missing" or converts):
            if found.by_narrowing:
                continue
            lowering = inner.lowering
            if found.outcome == "missing":
                lowering = own_cause(backend, found).lowering
            elif lowering.source is None:
                lowering = own_lowering(backend, found)
            yield Cause(lowering, found.outcome, found.detail)
            caller = inner.caller
            while caller is not None:
                excused.add(id(caller))
                caller = caller.caller


def _convert_together(backend: Backend, calls: list[InnerCall]) -> None:
    snippets = []
    for inner in calls:
        with contextlib.suppress(Uncheckable, Unsupported):
            trial = as_trial(inner)
            snippets.append(Snippet(trial.tensors, (), trial.call))
    backend.adapter.converted_calls.convert_ahead(snippets, lambda: backend.announce(None))


def _in_the_same_mode(trial: Trial, outer: Call) -> Trial:
    if not outer.vjp:
        return replace(trial, call=replace(trial.call, jit=outer.jit, exported=outer.exported))
    wanted = replace(trial, call=replace(trial.call, grad="on", wrt=tuple(trial.tensors)))
    try:
        trial = gradient_trial(wanted)
    except Exception as error:
        raise Uncheckable from error
    if not trial.call.wrt:
        raise Uncheckable
    return trial


def as_trial(inner: InnerCall) -> Trial:
    tensors: dict[int, torch.Tensor] = {}

    def slot_of(tensor: torch.Tensor) -> int:
        tensors[len(tensors)] = tensor
        return len(tensors) - 1

    def encoded(value: Any) -> Any:
        return encode(BACKEND if isinstance(value, torch.device) else value, slot_of)

    args = [encoded(arg) for arg in inner.args]
    kwargs = {key: encoded(value) for key, value in inner.kwargs.items()}
    trial = Trial(Call(operations.name_of(inner.function), args, kwargs), tensors)
    try:
        returned = run_on_cpu(trial.call, trial.on_cpu())
    except Exception as error:
        # PyTorch rejects these arguments too, so the fault lies with whoever made them.
        raise Uncheckable from error
    outputs = tuple(range(len(tensors), len(tensors) + len(tensors_in(returned))))
    # The composite mostly drops further outputs, such as saved statistics, and its temporaries.
    unread = (*tensors, *(outputs[1:] if isinstance(returned, tuple) else ()))
    return replace(trial, call=replace(trial.call, outputs=outputs, unread=unread))
