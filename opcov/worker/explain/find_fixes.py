"""What is known about fixing a blocker: its code, and what makes all of its failing cases pass."""

import ast
import contextlib
import itertools
import pkgutil
import textwrap
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from opcov.backends import lowering_library
from opcov.backends.base import Adapter
from opcov.backends.candidate_fixes import cures_for
from opcov.backends.jax_patches.draft import parsed
from opcov.backends.registry import describe
from opcov.backends.source_lines import start_of
from opcov.calls import operations
from opcov.calls.arguments import REFUSALS
from opcov.calls.dispatch_log import OpLog
from opcov.calls.execute import run_on_cpu
from opcov.records.cases import Call
from opcov.records.guidance import (
    Breakage,
    Candidate,
    Combined,
    CombineJob,
    Cure,
    FixJob,
    Piece,
    Remedy,
    RemedyJob,
)
from opcov.records.op_names import without_overload
from opcov.records.verdicts import Lowering
from opcov.worker.backend import Backend
from opcov.worker.judge.assess import Uncheckable, assess
from opcov.worker.judge.blame import NO_GRAD
from opcov.worker.judge.differentiation import gradient_trial
from opcov.worker.judge.size_reduction import reduced
from opcov.worker.judge.verdicts import check_case
from opcov.worker.trial import Trial

_SCHEMAS = 4
_PIECE_LINES = 150
_BLAME_TRIALS = 6


def find_remedy(backend: Backend, job: RemedyJob) -> Remedy:
    """Each finding is sent ahead, since a later try may take the worker down."""
    lowering, remedy = job.cause.lowering, _described(backend.adapter, job)
    backend.notify(remedy)
    if lowering.kind == "aliasing" or lowering == NO_GRAD or job.cause.advice or not job.cases:
        return remedy
    trials = [Trial.of(reduced(case) or case) for case in job.cases]
    gradients = [gradient_trial(trial) for trial in trials if trial.call.wrt]
    # A converter has a table of its own, which no cure goes into.
    converts = backend.converts(job.cases[0].call)
    if not converts and (cure := _first_cure(backend, lowering, [*trials, *gradients])):
        remedy = replace(remedy, cure=cure, verified_on=len(job.cases))
        backend.notify(remedy)
    if describe(backend.adapter.name).patcher:
        remedy = replace(remedy, suffices=None if converts else _suffices(backend, job, trials))
        backend.notify(remedy)
        if found := find_fix(backend, FixJob(job.cases, job.lowerings)):
            remedy = replace(remedy, fix=found.fix, verified_on=len(job.cases))
    return remedy


def _patcher(adapter: Adapter) -> Any:
    return pkgutil.resolve_name(describe(adapter.name).patcher)(adapter)


def _described(adapter: Adapter, job: RemedyJob) -> Remedy:
    lowering, remedy = job.cause.lowering, Remedy(pieces=_pieces(adapter, job.lowerings))
    with contextlib.suppress(operations.UnknownOperation):
        if not lowering.op.startswith("torch."):
            packet: Any = operations.resolve(lowering.op)
            every = (str(getattr(packet, name)._schema) for name in packet.overloads())
            # TorchScript has overloads for strings and lists under the same names.
            schemas = [schema for schema in every if "Tensor" in schema]
            remedy = replace(remedy, schemas=tuple(schemas[:_SCHEMAS]))
            # Only a blocker with no implementation of its own goes by its op's name.
            if lowering.id == lowering.op:
                remedy = replace(remedy, registration=adapter.registration(lowering.op))
    return remedy


def _pieces(adapter: Adapter, lowerings: Iterable[Lowering]) -> tuple[Piece, ...]:
    sources = dict.fromkeys(each.source for each in lowerings if each.source)
    return tuple(filter(None, (_piece(adapter, source) for source in sources)))


def _piece(adapter: Adapter, source: str) -> Piece | None:
    file, _, line = source.rpartition(":")
    # A decomposition's source is PyTorch's.
    package = torch if file.startswith("torch/") else adapter.package
    path = Path(package.__file__ or "").parent.parent / file
    if not (line.isdigit() and path.suffix == ".py" and path.is_file()):
        return None
    text = path.read_text(encoding="utf-8")
    nodes = ast.walk(ast.Module(parsed(text), []))
    for node in (node for node in nodes if isinstance(node, ast.FunctionDef)):
        if start_of(node) == int(line):
            lines = text.split("\n")[int(line) - 1 : node.end_lineno]
            cut = [f"# and {len(lines) - _PIECE_LINES} more lines"] * (len(lines) > _PIECE_LINES)
            ops = sorted({each.op for each in adapter.lowerings() if each.source == source})
            shown = textwrap.dedent("\n".join(lines[:_PIECE_LINES]))
            return Piece(source, tuple(ops), "\n".join((shown, *cut)))
    return None


def _suffices(backend: Backend, job: RemedyJob, trials: list[Trial]) -> bool | None:
    """Check the blame as a maintainer would, with the CPU's op as the right one."""
    # A detour can be neither compiled nor differentiated.
    plain = (replace(trial, call=replace(trial.call, jit=False)) for trial in trials)
    with contextlib.suppress(*REFUSALS, Uncheckable, AttributeError):
        failing = [t for t in itertools.islice(plain, _BLAME_TRIALS) if assess(backend, t).failed]
        keys = _patcher(backend.adapter).keys_of(job.lowerings, [t.call.op for t in failing])
        if keys and failing:
            with backend.adapter.curing(Cure("detour", tuple(map(operations.name_of, keys)))):
                return not any(assess(backend, trial).failed for trial in failing)
    return None


def find_fix(backend: Backend, job: FixJob) -> Candidate | None:
    """The first edit to the backend's source under which all the cases pass."""
    cases = list(job.cases)

    def obstacle() -> str | None:
        for case in cases:
            verdict = check_case(backend, case)
            if verdict.outcome not in ("ok", "imprecise"):
                # The case that stopped one edit is the likeliest to stop the next.
                cases.sort(key=lambda other: other is not case)
                return verdict.missing or ""
        return None

    trials = [Trial.of(reduced(case) or case) for case in job.cases]
    breakage = _breakage(backend, job.lowerings, trials)
    if job.shipped:
        breakage = replace(breakage, shipped=(job.shipped,))
    # A backend whose source is laid out in an unknown way lacks what an edit looks for.
    with contextlib.suppress(OSError, StopIteration, IndexError, AttributeError):
        return _patcher(backend.adapter).fix(breakage, obstacle, job.refused)
    return None


def _breakage(backend: Backend, lowerings: tuple[Lowering, ...], trials: list[Trial]) -> Breakage:
    ops = dict.fromkeys(each.op for each in lowerings)
    overloads = dict.fromkeys(name for op in ops for t in trials for name in _overloads(op, t))
    host = {
        at
        for trial in trials
        for at, argument in enumerate(trial.call.args)
        if trial.host.intersection(Call("", [argument]).inputs)
    }
    return Breakage(
        lowerings,
        _pieces(backend.adapter, lowerings),
        tuple(overloads),
        tuple(dict.fromkeys(trial.call.op for trial in trials)),
        tuple(sorted(host)),
        tuple(each for op in ops for each in _shipped(op, trials)),
    )


def combine_fixes(backend: Backend, job: CombineJob) -> Combined:
    return _patcher(backend.adapter).combined(job.edits)


def _shipped(op: str, trials: list[Trial]) -> Iterator[tuple[str, ...]]:
    """The sets of ops in opcov's library of lowerings that are worth trying."""
    own, with_views = (
        [t.call.op for t in trials],
        [c.op for t in trials for c in (t.call, *t.views)],
    )
    found = (*lowering_library.candidates(op, own), *lowering_library.candidates(op, with_views))
    return iter(dict.fromkeys(found))


def _first_cure(backend: Backend, lowering: Lowering, trials: list[Trial]) -> Cure | None:
    for cure in cures_for(_breakage(backend, (lowering,), trials), backend.adapter.cure_kinds):
        try:
            with backend.adapter.curing(cure):
                parts = _parts_if_cured(backend, trials)
        except (*REFUSALS, Uncheckable, AttributeError, operations.UnknownOperation):
            # A cure is a guess, and one that cannot be registered or judged is none.
            continue
        if parts is not None:
            return replace(cure, parts=() if cure.kind in ("detour", "lowering") else parts)
    return None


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
