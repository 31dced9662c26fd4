"""From a trace to the cases that one run checks: its modes, dtype, ops and shard."""

import fnmatch
import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from opcov.checking.device_branches import on_any_device
from opcov.errors import OpcovError
from opcov.records.cases import Case
from opcov.records.modes import MODES, recording_of
from opcov.records.op_names import base_name, without_overload
from opcov.records.options import Scope
from opcov.records.traces import Recording, Trace, Use

T = TypeVar("T")


def recording_for(trace: Trace, mode: str) -> Recording:
    source = recording_of(trace.model, mode)
    absent = f"the trace has no {source} recording; trace the model again with --mode {source}"
    return trace.modes.get(source) or Recording(error=absent)


def as_checked(trace: Trace, scope: Scope, is_stored: bool = True) -> Trace:
    """The trace with one recording for each mode of the run, in the run's dtype."""
    if scope.dtype and trace.dtype not in (None, scope.dtype):
        raise OpcovError(
            f"{trace.model} was traced in {trace.dtype}. Trace it again in {scope.dtype}."
        )
    cast = None if trace.dtype else scope.dtype
    modes = {}
    for mode in scope.modes:
        recording = recording_for(trace, mode)
        # A program is exported on the CPU.
        if is_stored and not MODES[mode].exports:
            recording = on_any_device(recording)
        if cast or MODES[mode].compiles or MODES[mode].exports:
            uses = (replace(use, case=_derived(use.case, mode, cast)) for use in recording.uses)
            recording = replace(recording, uses=tuple(uses))
        modes[mode] = recording
    notes = (f"cast to {cast} call by call, after tracing",) if cast else ()
    return replace(trace, modes=modes, notes=(*trace.notes, *notes))


def _derived(case: Case, mode: str, cast: str | None) -> Case:
    if cast and not case.call.autocast and any(spec.dtype == "float32" for spec in case.tensors):
        case = replace(case, cast=cast)
    # Views share memory, or fail to, before a compiler sees anything.
    if MODES[mode].compiles and case.reader is None and case.unchecked is None:
        case = replace(case, call=replace(case.call, jit=True))
    if MODES[mode].exports:
        case = replace(case, call=replace(case.call, exported=True))
    return case


@functools.cache
def matches(op: str, globs: tuple[str, ...]) -> bool:
    """`add`, `aten.add`, `aten::add.Tensor` and `torch.add` may all be meant for one op."""
    spellings = {op, without_overload(op), base_name(op), op.replace("torch.nn.functional.", "F.")}
    patterns = (glob.replace("::", ".").removeprefix("torch.ops.").lower() for glob in globs)
    return any(fnmatch.fnmatchcase(name.lower(), p) for p in patterns for name in spellings)


def reaches(use: Use, globs: tuple[str, ...]) -> bool:
    calls = (*use.case.views, use.case.call) if use.case.reader is not None else (use.case.call,)
    return any(matches(op, globs) for op in (*(call.op for call in calls), *use.ops))


def limited(trace: Trace, wanted: Callable[[Use], bool]) -> Trace:
    """Only some of the cases. A model of which others were left out cannot be ready."""
    modes = {}
    for mode, recording in trace.modes.items():
        uses = tuple(filter(wanted, recording.uses))
        gap = ("calls that --op leaves out",) if len(uses) < len(recording.uses) else ()
        modes[mode] = replace(recording, uses=uses, gaps=(*gap, *recording.gaps))
    return replace(trace, modes=modes)


def no_match(globs: Sequence[str]) -> OpcovError:
    return OpcovError(
        f"No call of these models matches --op {', '.join(globs)}. "
        "For an op that no model uses, add a target such as 'opinfo:NAME'."
    )


def shard_of(
    models: Sequence[T], name: Callable[[T], str], shard: tuple[int, int] | None
) -> list[T]:
    """Every Nth model by name, so that each shard can trace its own and check them whole."""
    if shard is None:
        return list(models)
    return sorted(models, key=name)[shard[0] - 1 :: shard[1]]
