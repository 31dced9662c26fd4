"""Trying stand-ins for a blocker until one makes all of its failing cases pass."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from opcov.calls import operations
from opcov.calls.execute import run_on_cpu
from opcov.calls.oplog import OpLog
from opcov.records.guidance import Cure, Remedy, RemedyJob
from opcov.records.names import without_overload
from opcov.worker.backend import Backend
from opcov.worker.judge.assess import assess
from opcov.worker.judge.blame import NO_GRAD
from opcov.worker.judge.differentiation import gradient_trial
from opcov.worker.judge.reduction import reduced
from opcov.worker.trial import Trial

_SCHEMAS = 4


def find_remedy(backend: Backend, job: RemedyJob) -> Remedy:
    lowering = job.cause.lowering
    remedy = Remedy()
    with contextlib.suppress(operations.UnknownOperation):
        # Only a blocker with no implementation of its own goes by its op's name.
        if lowering.id == lowering.op and not lowering.op.startswith("torch."):
            packet: Any = operations.resolve(lowering.op)
            schemas = [str(getattr(packet, name)._schema) for name in packet.overloads()]
            remedy = Remedy(tuple(schemas[:_SCHEMAS]), backend.adapter.registration(lowering.op))
    backend.notify(remedy)
    if lowering.kind == "aliasing" or lowering == NO_GRAD or job.cause.advice or not job.cases:
        return remedy
    trials = [Trial.of(reduced(case) or case) for case in job.cases]
    trials += [gradient_trial(trial) for trial in trials if trial.call.wrt]
    for cure in _candidates(backend, lowering.op, trials):
        with contextlib.suppress(Exception), backend.adapter.curing(cure):
            if (parts := _parts_if_cured(backend, trials)) is not None:
                parts = () if cure.kind == "detour" else parts
                return replace(remedy, cure=replace(cure, parts=parts), verified_on=len(job.cases))
    return remedy


def _candidates(backend: Backend, op: str, trials: list[Trial]) -> Iterator[Cure]:
    overloads = dict.fromkeys(name for trial in trials for name in _overloads(op, trial))
    kinds = backend.adapter.cure_kinds
    for name in overloads:
        if "twin" in kinds and op.endswith("_") and not op.endswith("__"):
            yield Cure("twin", (name,))
        if (
            "decomposition" in kinds
            and operations.resolve(name) in torch._decomp.decomposition_table
        ):
            yield Cure("decomposition", (name,))
    if "detour" in kinds:
        # The narrowest detour first, and the model's own calls last.
        calls = tuple(dict.fromkeys(trial.call.op for trial in trials))
        for ops in filter(None, dict.fromkeys((tuple(overloads), (op,), calls))):
            yield Cure("detour", ops)


def _overloads(op: str, trial: Trial) -> list[str]:
    """The overloads of `op` that the trial reaches on the CPU."""
    log = OpLog()
    run_on_cpu(trial.call, trial.on_cpu(), log=log)
    names = (trial.call.op, *(str(dispatch.op) for dispatch in log.dispatches))
    return [name for name in names if name != op and without_overload(name) == op]


def _parts_if_cured(backend: Backend, trials: list[Trial]) -> tuple[str, ...] | None:
    parts: set[str] = set()
    for trial in trials:
        found = assess(backend, trial)
        if found.outcome != "ok" or found.attempt.evidence.fallbacks:
            return None
        parts.update(lowering.op for lowering in found.attempt.evidence.lowerings)
    return tuple(sorted(parts))
