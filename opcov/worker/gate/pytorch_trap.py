"""Telling a lowering that has PyTorch work out its result from one that does so itself."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from opcov.calls.arguments import Unsupported, tensors_in
from opcov.calls.dispatch_log import UNINITIALISED, Dispatch
from opcov.records.cases import Case
from opcov.worker.backend import Backend
from opcov.worker.judge.assess import Uncheckable, reference_for
from opcov.worker.trial import Trial

# Any backend needs these to move a tensor to or from the CPU.
_MOVES = ("clone", "copy_", "_to_copy", "_local_scalar_dense", "resize_", "set_", "fill_", "zero_")
_LARGEST = 1 << 14


def is_needed(case: Case) -> bool:
    """Whether values decide the result's shape, or are to come back to the host anyway."""
    if not case.call.outputs or None in case.call.outputs:
        return True
    try:
        return any(each.depends_on_data for each in reference_for(Trial.of(case)).dispatches)
    except (Uncheckable, Unsupported):
        return True


def asks_pytorch(backend: Backend, case: Case) -> bool:
    """Whether the call reaches a kernel that it takes on the CPU, with the same values."""
    call = case.call
    if (
        case.reader is not None
        or case.hostile
        or call.jit
        or call.wrt
        or call.vmap
        or call.exported
    ):
        return False
    # On the CPU device itself, that is how every call is made.
    if any(spec.host for spec in case.tensors) or backend.adapter.owns(torch.empty(0)):
        return False
    trial = Trial.of(case)
    if not 1 < max((t.numel() for t in trial.tensors.values()), default=0) <= _LARGEST:
        return False
    kernels = [
        each
        for each in reference_for(trial).dispatches
        if not (each.is_view or each.name in _MOVES or each.name in UNINITIALISED)
        and tensors_in(each.arguments)
    ]
    slots, asked = backend.prepare(trial), list[list[torch.Tensor]]()
    with _trapping(kernels, asked):
        backend.attempt_in(call, slots)
    given = [tensor for each in kernels for tensor in tensors_in(each.arguments)]
    given += trial.tensors.values()
    return any(_is_same(a, b) for tensors in asked for a in tensors for b in given)


@contextlib.contextmanager
def _trapping(kernels: Sequence[Dispatch], asked: list[list[torch.Tensor]]) -> Iterator[None]:
    """The dispatcher's own table holds the trap, so turning modes off does not get around it."""

    def trap(*args: Any, **kwargs: Any) -> None:
        asked.append(tensors_in((args, kwargs)))
        raise RuntimeError("PyTorch's kernel is out of use")

    with torch.library._scoped_library("aten", "IMPL") as library:
        for op in dict.fromkeys(each.op for each in kernels if each.op.namespace == "aten"):
            library.impl(op, trap, "CPU")
        yield


def _is_same(a: torch.Tensor, b: torch.Tensor) -> bool:
    if a.shape != b.shape or a.numel() < 2 or torch.strided not in {a.layout} & {b.layout}:
        return False
    return torch.equal(a.to(torch.complex64), b.to(torch.complex64))
