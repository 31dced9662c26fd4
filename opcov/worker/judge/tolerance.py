"""How far from the float64 result a right answer can lie."""

from collections.abc import Iterator

import torch

from opcov.worker.judge.reference import Reference, Values
from opcov.worker.judge.rules import is_jump
from opcov.worker.trial import is_inexact

# A backend may be this many times less accurate than the CPU.
CPU_FACTOR = 4
# float64 has no finer reference, so its results get room for a long chain of roundings.
_DOUBLE_STEP = 2.0**-36
# The floor, in rounding steps, for ops that the CPU cannot run in float64.
BLIND_FLOOR = 64
# Magnitudes from here up, if far above all the others, are mask values with a scale of their own.
_MASK_FROM = 1e3
_MASK_GAP = 8
# The CPU error at which a result counts as lost, and the input size by which such tails are flat.
_LOST, _TAIL = 1e-2, 10
_ZERO_GRADIENT_STEPS = 1000


def rounding_step(dtype: torch.dtype) -> float:
    return max(torch.finfo(dtype).eps, _DOUBLE_STEP)


def as_real(tensor: torch.Tensor) -> torch.Tensor:
    """float64, with a last axis for the two parts of complex numbers."""
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj().to(torch.complex128))
    return tensor.double()


def base_tolerance(
    comparison: str, size: torch.Tensor, cpu_error: torch.Tensor, floor: float
) -> torch.Tensor:
    """`size` is each element's magnitude, and `floor` the relative error that is always allowed."""
    if comparison == "elementwise":
        # Functions such as gelu and log cancel internally, around 1, on the way to a small result.
        return CPU_FACTOR * cpu_error + floor * (size + min(1.0, float(size.max())))
    return CPU_FACTOR * largest(cpu_error, size) + floor * largest(size, size)


def is_within_floor(comparison: str, cpu: torch.Tensor, found: torch.Tensor, steps: int) -> bool:
    """A quick test that only float32 results within `base_tolerance` can pass.

    The error is at most the distance from the CPU's result plus the CPU's error, which is allowed.
    """
    if not (cpu.dtype == found.dtype == torch.float32 and cpu.shape == found.shape and cpu.numel()):
        return False
    low, high = cpu.aminmax()
    size = float(torch.maximum(-low, high))
    if not 0 < size < _MASK_FROM / 2:
        return False
    distance, floor = (found - cpu).abs_(), 0.9 * steps * rounding_step(cpu.dtype)
    if comparison == "elementwise":
        return float(distance.sub_(cpu.abs(), alpha=floor).max()) <= floor * min(1.0, size)
    return float(distance.max()) <= floor * size


def largest(values: torch.Tensor, size: torch.Tensor) -> torch.Tensor:
    """The maximum of `values`, taken apart for mask values so that they do not excuse the rest."""
    if size.max() < _MASK_FROM:
        return values.max()
    exponents = torch.frexp(size[size > 0]).exponent.unique()
    gaps = (exponents.diff() > _MASK_GAP) & (2.0 ** exponents[1:].double() >= _MASK_FROM)
    if not gaps.any():
        return values.max()
    is_mask = size >= 2.0 ** int(exponents[:-1][gaps][0])
    return torch.where(is_mask, values[is_mask].max(), values[~is_mask].max())


def conditioning(reference: Reference, name: str, size: torch.Tensor, step: float) -> torch.Tensor:
    """The further error that rounding the inputs alone can cause. It costs more CPU runs."""
    exact = as_real(reference.exact[name])

    def shift(values: Values) -> torch.Tensor:
        if name not in values:
            return torch.zeros_like(exact)
        return (as_real(values[name]) - exact).abs().nan_to_num(0, 0, 0)

    doubled = reference.doubled
    if reference.rule.comparison == "sum":
        magnitudes = reference.in_double(doubled.with_floats(lambda _, t: t.abs().to(t.dtype)))
        total = magnitudes.get(name, reference.exact[name]).abs().double().nan_to_num(0, 0, 0)
        return step * (total.unsqueeze(-1) if reference.exact[name].is_complex() else total)
    if reference.rule.comparison == "elementwise":
        # The smaller side is taken so that a step, as in `round`, excuses nothing.
        slopes = [torch.minimum(*map(shift, pair)) for pair in _nudged_one_by_one(reference, step)]
        lost = (as_real(reference.expected[name]) - exact).abs().max() >= _LOST * size.max()
        if lost:
            # The CPU has cancelled its result away too, as far in the tail of `ndtr` or `gelu`.
            inputs = (as_real(t).nan_to_num(0, 0, 0) for t in doubled.tensors.values() if t.numel())
            largest_input = max((float(t.abs().max()) for t in inputs), default=0)
            slopes.append(torch.full_like(exact, step * min(largest_input, _TAIL)))
        return CPU_FACTOR * sum(slopes, torch.zeros_like(exact))
    if reference.trial.call.vjp and size.max() < step:
        # A gradient of zero may be the difference of two terms of the cotangent's size or more.
        return torch.full_like(exact, min(_ZERO_GRADIENT_STEPS * step, _LOST))
    generator = torch.Generator().manual_seed(0)
    # Whole numbers were never rounded, and would excuse anything if moved over a bin's edge.
    has_steps = not reference.trial.call.vjp and any(map(is_jump, reference.dispatches))

    def jitter(_: int, tensor: torch.Tensor) -> torch.Tensor:
        noise = torch.rand(tensor.shape, generator=generator, dtype=torch.float64)
        moved = tensor * (1 + step * (2 * noise - 1))
        return tensor.where(tensor == tensor.real.round(), moved) if has_steps else moved

    shifts = [largest(shift(reference.in_double(doubled.with_floats(jitter))), size) for _ in "ab"]
    return CPU_FACTOR * torch.minimum(*shifts)


def _nudged_one_by_one(reference: Reference, step: float) -> Iterator[list[Values]]:
    def nudged(target: int, factor: float) -> Values:
        trial = reference.doubled.with_floats(lambda s, t: t * factor if s == target else t)
        return reference.in_double(trial)

    for slot, tensor in reference.doubled.tensors.items():
        if is_inexact(tensor):
            yield [nudged(slot, 1 + step), nudged(slot, 1 - step)]
