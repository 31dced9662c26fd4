"""How far a whole model's result may lie from the CPU's, given how it amplifies rounding."""

import torch

from opcov.worker.judge.structure import unequal
from opcov.worker.judge.tolerance import as_real, rounding_step
from opcov.worker.trial import is_inexact

_NOISE_STEPS = 2
# The run fails when its RMS error is over this share of the values plus so many times the noise's.
_RELATIVE = 1e-3
_NOISE_FACTOR = 32
# A rounding error that flips one ReLU changes a gradient by far more than it changes an output.
GRADIENT_SLACK = 10
# A gradient this far below the largest is zero but for rounding, as for a bias before a norm.
NEGLIGIBLE = 1e-5


def with_noise(tensor: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    if not is_inexact(tensor):
        return tensor
    size = _NOISE_STEPS * rounding_step(tensor.dtype)
    factors = torch.empty(tensor.shape, dtype=tensor.real.dtype)
    moved = tensor * factors.uniform_(1 - size, 1 + size, generator=generator)
    return moved if moved.sum().isfinite() else moved.where(moved.isfinite(), tensor)


def drift(
    plain: torch.Tensor,
    noisy: torch.Tensor,
    observed: torch.Tensor,
    slack: float = 1,
    floor: float = 0,
) -> str | None:
    if observed.shape != plain.shape:
        return f"expected shape {tuple(plain.shape)}, observed {tuple(observed.shape)}"
    if not is_inexact(plain):
        differing = int(unequal(plain, observed).sum())
        return f"{differing} of {plain.numel()} elements differ" if differing else None
    plain, noisy, observed = as_real(plain), as_real(noisy), as_real(observed)
    finite = plain.isfinite() & noisy.isfinite()
    size, noise, error = (
        float(values[finite].norm()) for values in (plain, noisy - plain, observed - plain)
    )
    if (
        error
        <= slack * _RELATIVE * size
        + _NOISE_FACTOR * noise
        + floor
        + torch.finfo(torch.float32).tiny
    ):
        return None
    return f"its result is off by {error:.2g} on a norm of {size:.2g}"
