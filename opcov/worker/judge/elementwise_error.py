"""Judging each element by its own size, so that a large one hides no small one."""

import torch

from opcov.worker.judge.reference import Reference
from opcov.worker.judge.tolerance import as_real
from opcov.worker.trial import HALVES

# The relative error that an element may always have, in float32 and in half floats.
_SINGLE, _HALF = 1e-3, 1 / 8
# How far beyond the CPU's own error, and beyond the effect of rounding the inputs, it may go.
_ROOM = 16
_JITTERS = 4


def shares(
    reference: Reference, name: str, error: torch.Tensor, dtype: torch.dtype
) -> torch.Tensor:
    """Each element's error as a share of what its own size allows."""
    exact = as_real(reference.exact[name])
    size = exact.abs().nan_to_num(0, 0, 0)
    cpu_error = (as_real(reference.expected[name]) - exact).abs().nan_to_num(0, 0, 0)
    limits = torch.finfo(dtype)
    relative = _HALF if reference.dtypes & set(HALVES) else _SINGLE
    allowed = relative * size + _ROOM * cpu_error
    # What cancels to nothing has no size, and the terms of a result near zero may be flushed.
    allowed = allowed.where(size > limits.tiny / limits.eps, torch.inf)
    if (error <= allowed).all():
        return error / allowed
    generator = torch.Generator().manual_seed(0)
    step = max(torch.finfo(d).eps for d in (dtype, *(reference.dtypes & set(HALVES))))

    def jitter(_: int, tensor: torch.Tensor) -> torch.Tensor:
        noise = torch.rand(tensor.shape, generator=generator, dtype=torch.float64)
        return tensor * (1 + step * (2 * noise - 1))

    moved = (reference.in_double(reference.doubled.with_floats(jitter)) for _ in range(_JITTERS))
    shifts = [(as_real(each[name]) - exact).abs() for each in moved if name in each]
    shift = torch.stack(shifts).nan_to_num(torch.inf).amax(0) if shifts else torch.inf
    return error / (allowed + _ROOM * shift)
