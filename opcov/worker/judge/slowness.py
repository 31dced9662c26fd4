"""Lowerings that are right and slow: those that work on the host, or that unroll a loop.

Both show in what a call traces to, so nothing here is compiled or timed.
"""

import contextlib
import json
import math
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal

import torch

from opcov.backends.base import Evidence
from opcov.calls.arguments import REFUSALS, tensors_in
from opcov.calls.aten_names import label
from opcov.calls.operations import UnknownOperation
from opcov.records.cases import Case
from opcov.records.verdicts import Slowness, Verdict
from opcov.worker.backend import Backend
from opcov.worker.judge import size_reduction
from opcov.worker.judge.blame import as_trial, inner_calls
from opcov.worker.trial import Trial

# From this length to twice it, a loop makes its program half as long again, and a scan does not.
_LONG, _GROWTH = 32, 1.5
_MOST_ELEMENTS = 1 << 22
_NUMBER = re.compile(r"(?<=[\[ ])-?\d[\d.e+-]*")
# Calls that differ only in their sizes share an answer.
_known: dict[str, tuple[Slowness, ...]] = {}


def slowness_of(backend: Backend, case: Case, verdict: Verdict) -> tuple[Slowness, ...]:
    call = case.call
    # A result that the model wants on the host is its own doing.
    is_read = not call.outputs or None in call.outputs
    if verdict.outcome not in ("ok", "imprecise") or not verdict.lowerings or is_read:
        return ()
    if not backend.adapter.shows_lookups or case.reader is not None or backend.converts(call):
        return ()
    key = _kind_of(case, verdict)
    if key not in _known:
        trial = Trial.of(size_reduction.reduced(case) or case).without_views()
        _known[key] = tuple(_blamed(backend, trial))
    return _known[key]


def _kind_of(case: Case, verdict: Verdict) -> str:
    arguments = _NUMBER.sub("", json.dumps([case.call.args, case.call.kwargs]))
    tensors = [(spec.dtype, spec.host, [min(n, 2) for n in spec.shape]) for spec in case.tensors]
    return repr((case.call.op, arguments, tensors, verdict.lowerings))


def _blamed(backend: Backend, trial: Trial) -> Iterator[Slowness]:
    """The innermost lowering that is slow in the same way by itself."""
    trial = replace(trial, call=replace(trial.call, jit=False, wrt=()))
    kind, evidence = _slowness(backend, trial)
    if kind is None:
        return
    name = label(trial.call.op)
    for inner in reversed(inner_calls(backend, trial, name)):
        with contextlib.suppress(*REFUSALS, UnknownOperation):
            if not inner.declined and _slowness(backend, as_trial(inner))[0] == kind:
                yield Slowness(kind, inner.lowering)
                return
    own = backend.adapter.implementation(trial.call.op, name, evidence)
    yield Slowness(kind, evidence.raised_in or own)


def _slowness(
    backend: Backend, trial: Trial
) -> tuple[Literal["host_compute", "unrolled"] | None, Evidence]:
    adapter = backend.adapter
    with adapter.observing() as evidence:
        try:
            program = backend.program(trial)
        except Exception as error:
            return "host_compute" if adapter.needs_host(error) else None, evidence
    if program is None or not program.digest:
        return "host_compute" if program else None, evidence
    lengths = {n for tensor in trial.tensors.values() for n in tensor.shape if n > 1}
    is_unrolled = program.size > 1 and any(_grows(backend, trial, n, program.size) for n in lengths)
    return "unrolled" if is_unrolled else None, evidence


def _grows(backend: Backend, trial: Trial, length: int, size: int) -> bool:
    """Whether the program lengthens with the axes of this length."""
    if length > _LONG * size:
        return False
    long = length * math.ceil(_LONG / length)
    # Arguments such as a view's shape must grow too, but a kernel size that is equal must not.
    for with_arguments in (False, True):
        with contextlib.suppress(*REFUSALS, MemoryError):

            def measure(new: int, with_arguments: bool = with_arguments) -> int:
                program = backend.program(_stretched(trial, length, new, with_arguments))
                return program.size if program else 0

            if measure(2 * length) <= size or measure(2 * long) < _GROWTH * measure(long):
                return False
            # A call that returns a tensor for each row has to make each.
            grown = _stretched(trial, length, 2 * length, with_arguments)
            return len(tensors_in(grown.run())) == len(tensors_in(trial.run()))
    return False


def _stretched(trial: Trial, old: int, new: int, with_arguments: bool) -> Trial:
    def repeated(tensor: torch.Tensor) -> torch.Tensor:
        times = [new // old if n == old else 1 for n in tensor.shape]
        if tensor.numel() * math.prod(times) > _MOST_ELEMENTS:
            raise MemoryError
        return tensor.repeat(times) if times else tensor

    def changed(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(changed, value))
        if isinstance(value, dict) and not {"tensor", "numpy"} & value.keys():
            return {key: changed(item) for key, item in value.items()}
        return new if type(value) is int and value == old and with_arguments else value

    call = replace(trial.call, args=changed(trial.call.args), kwargs=changed(trial.call.kwargs))
    return replace(trial, call=call, tensors={s: repeated(t) for s, t in trial.tensors.items()})
