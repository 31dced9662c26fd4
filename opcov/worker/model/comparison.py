"""The one comparison of a program's results on the backend with those on the CPU.

The yardstick is the CPU's own rounding error: how far a result moves when each call rounds
otherwise. A difference well beyond that is wrong. One within it is right only if it is also small
in itself, so zeros, or the right answer off by a tenth, are never right however noisy the model.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

import torch

from opcov.calls.arguments import short_name
from opcov.worker.judge.structure import NARROWED, unequal
from opcov.worker.model.result_keys import Key, Values, are_identical
from opcov.worker.trial import is_inexact

Grade = Literal["right", "wrong", "undecided"]
SINGLE_STEP = torch.finfo(torch.float32).eps
# The tolerance of a float32 program is this error, and so many times the rounding error.
_SINGLE_ERROR, _SINGLE_FACTOR = 1e-3, 32
# That of half floats is one rounding step and so many times the rounding error. It is tight, so
# only twice as much is wrong.
_HALF_FACTOR, _HALF_DOUBT = 3, 2
# A rounding error that flips one ReLU changes a gradient by far more than it changes an output.
_GRADIENT_SLACK = 10
# The most error, and the most change of scale, with which anything is right. Rounding errors in
# half floats and in gradients are large, but they do not line up with the values as a scale does.
_MOST_ERROR, _MOST_ROUGH_ERROR, _MOST_SCALING = 0.02, 0.25, 0.045
# Beside the largest gradient, an error of the first share is zero but for rounding, as for a bias
# before a norm. One of the second is, in a gradient that rounding moves by a quarter.
_NEGLIGIBLE, _MINOR = 1e-5, 0.05
# What is left in float32 when values near 1 cancel.
_RESIDUE = 128 * SINGLE_STEP
# Magnitudes from here up are mask values, which must not excuse errors in the rest.
_MASK = 1e8
_TINY = torch.finfo(torch.float32).tiny


@dataclass(frozen=True)
class Precision:
    # The rounding step of the coarsest floats that the program computes in.
    step: float = SINGLE_STEP
    # A float may come back in another precision, as under autocast.
    any_width: bool = False
    # 64-bit tensors become 32-bit ones.
    narrows: bool = False

    @property
    def is_half(self) -> bool:
        return self.step > SINGLE_STEP


@dataclass(frozen=True)
class Noise:
    """How one value moves when the CPU rounds otherwise."""

    error: float = 0
    # The elements that have no one right value, such as fresh memory.
    unsettled: torch.Tensor | None = None


@dataclass(frozen=True)
class Difference:
    key: Key
    grade: Grade
    text: str = ""
    error: float = math.inf
    tolerance: float = 0
    # Whether zeros in its place would have been noticed.
    is_telling: bool = True
    # It differs in being NaN or infinite.
    is_gross: bool = False


@dataclass(frozen=True)
class Comparison:
    grade: Grade
    # Why it is not right.
    text: str = ""
    # The values that have this grade, if it is not right, in the order in which they were made.
    differences: tuple[Difference, ...] = ()
    errors: Mapping[Key, float] = field(default_factory=dict)


def compare(
    expected: Values,
    observed: Values,
    noise: Mapping[Key, Noise],
    precision: Precision,
    unchanged: Collection[Key] = (),
) -> Comparison:
    """`unchanged` is state that the program leaves alone, whose being right shows nothing."""
    gradients = (t for key, t in expected.items() if key.role == "gradient")
    largest = max((float(_finite(t).norm()) for t in gradients), default=0)
    found = []
    for key, wanted in expected.items():
        got = observed.get(key)
        if key.is_inner and (got is None or got.shape != wanted.shape or key.role == "chosen"):
            continue
        if key in unchanged and got is not None and are_identical(wanted, got):
            continue
        each = _difference(key, wanted, got, noise.get(key, Noise()), precision, largest)
        if key.role == "passing" and each.grade == "undecided":
            continue
        found.append(replace(each, is_telling=False) if key in unchanged else each)
    errors = {each.key: each.error for each in found}
    grades: tuple[Grade, ...] = ("wrong", "undecided")
    for grade in grades:
        if those := tuple(each for each in found if each.grade == grade):
            return Comparison(grade, f"{those[0].key} {those[0].text}", those, errors)
    if not expected:
        return Comparison("undecided", "it gives no tensor that can be compared", (), errors)
    if not any(each.is_telling for each in found):
        text = "all that it gives on the CPU is empty, zero or NaN, which a wrong run gives too"
        return Comparison("undecided", text, (), errors)
    return Comparison("right", errors=errors)


def noise_of(expected: Values, noisy: Values, earlier: Mapping[Key, Noise]) -> dict[Key, Noise]:
    """The larger of the earlier estimate and what one more noisy run shows."""
    found = dict(earlier)
    for key, wanted in expected.items():
        got, before = noisy.get(key), earlier.get(key, Noise())
        if got is not None and are_identical(wanted, got):
            continue
        if got is None or got.shape != wanted.shape or not is_inexact(wanted):
            found[key] = Noise(math.inf)
            continue
        plain, moved = _flat(wanted), _flat(got)
        unsettled = plain.isfinite() != moved.isfinite()
        unsettled |= False if before.unsettled is None else before.unsettled
        kept = plain.isfinite() & ~unsettled
        error = max(before.error, _distance(plain[kept], moved[kept])[0])
        found[key] = Noise(error, unsettled if unsettled.any() else None)
    return found


def relative_error(wanted: torch.Tensor, got: torch.Tensor) -> float:
    """Infinite where the two differ in shape, or in which elements are finite."""
    if wanted.shape != got.shape or wanted.is_complex() != got.is_complex():
        return math.inf
    plain, found = _flat(wanted), _flat(got)
    finite = plain.isfinite()
    is_alike = finite.equal(found.isfinite())
    return _distance(plain[finite], found[finite])[0] if is_alike else math.inf


def _difference(
    key: Key,
    wanted: torch.Tensor,
    got: torch.Tensor | None,
    noise: Noise,
    precision: Precision,
    largest_gradient: float,
) -> Difference:
    def wrong(how: str) -> Difference:
        return Difference(key, "wrong", f"differs from the CPU's: {how}")

    if got is None:
        return wrong("it is absent")
    if problem := _dtype_problem(key, wanted, got, precision):
        return wrong(problem)
    if are_identical(wanted, got):
        return Difference(key, "right", error=0, is_telling=bool(_finite(wanted).any()))
    if got.shape != wanted.shape:
        problem = f"expected shape {tuple(wanted.shape)}, observed {tuple(got.shape)}"
    elif is_inexact(wanted):
        return _float_difference(key, _flat(wanted), _flat(got), noise, precision, largest_gradient)
    elif count := int(unequal(wanted, got).sum()):
        problem = f"{count} of {wanted.numel()} elements differ"
    else:
        return Difference(key, "right", error=0, is_telling=bool(wanted.any()))
    if noise.error == math.inf:
        return Difference(key, "undecided", "changes on the CPU too, with how it rounds or draws")
    return wrong(problem)


def _dtype_problem(
    key: Key, wanted: torch.Tensor, got: torch.Tensor, precision: Precision
) -> str | None:
    is_narrowed = precision.narrows and NARROWED.get(wanted.dtype) == got.dtype
    are_floats = wanted.is_floating_point() and got.is_floating_point()
    is_free = key.is_inner and wanted.is_complex() == got.is_complex()
    if got.dtype == wanted.dtype or is_narrowed or is_free or (precision.any_width and are_floats):
        return None
    return f"expected {short_name(wanted.dtype)}, observed {short_name(got.dtype)}"


def _float_difference(
    key: Key,
    plain: torch.Tensor,
    found: torch.Tensor,
    noise: Noise,
    precision: Precision,
    largest_gradient: float,
) -> Difference:
    is_gradient = key.role == "gradient"
    if noise.unsettled is not None:
        plain, found = plain[~noise.unsettled], found[~noise.unsettled]
        if not plain.numel():
            grade: Grade = "undecided" if key.role == "output" else "right"
            return Difference(key, grade, "is not settled on the CPU", 0, is_telling=False)
    if not (finite := plain.isfinite() & found.isfinite()).all():
        # Where PyTorch's own gradient is not finite, there is no right one.
        misplaced = ~finite & unequal(plain, found) & (plain.isfinite() | (not is_gradient))
        if count := int(misplaced.sum()):
            text = f"{count} of {plain.numel()} elements differ in being NaN or infinite"
            return Difference(key, "wrong", f"differs from the CPU's: {text}", is_gross=True)
        plain, found = plain[finite], found[finite]
    error, scale = _distance(plain, found)
    tolerance, limit = _tolerances(noise.error, precision, is_gradient)
    most = _MOST_ROUGH_ERROR if precision.is_half or is_gradient else _MOST_ERROR
    if error <= min(tolerance, most) and abs(scale - 1) <= _MOST_SCALING:
        return Difference(key, "right", "", error, tolerance, bool(plain.any()))
    grade = "wrong" if error > limit else "undecided"
    if is_gradient:
        is_noisy = grade == "undecided" or noise.error >= _MOST_ROUGH_ERROR
        share = _MINOR if is_noisy else _NEGLIGIBLE
        is_nothing = float((found - plain).norm()) <= share * largest_gradient
    else:
        is_noisy = noise.error >= 0.5 or not plain.any()
        is_nothing = is_noisy and float(plain.abs().maximum(found.abs()).max()) <= _RESIDUE
    if is_nothing:
        return Difference(key, "right", error=0, is_telling=False)
    sizes = f"a relative error of {error:.2g}, where rounding on the CPU makes {noise.error:.2g}"
    if error == math.inf:
        sizes = "it should be zero"
    text = f"differs from the CPU's: {sizes}" if grade == "wrong" else f"has {sizes}"
    return Difference(key, grade, text, error, tolerance)


def _tolerances(noise: float, precision: Precision, is_gradient: bool) -> tuple[float, float]:
    """The error that rounding explains, and that beyond which it cannot."""
    if precision.is_half:
        tolerance = precision.step * (1 + is_gradient) + _HALF_FACTOR * noise
        return tolerance, _HALF_DOUBT * tolerance
    tolerance = _SINGLE_ERROR * (_GRADIENT_SLACK if is_gradient else 1) + _SINGLE_FACTOR * noise
    return tolerance, tolerance


def _distance(plain: torch.Tensor, found: torch.Tensor) -> tuple[float, float]:
    """The relative RMS error of finite values, and the factor that fits them best to the CPU's.

    An element above the usual size counts as one of that size, or the few huge activations of a
    language model would hide what happens to all the others.
    """
    sizes = plain.abs()
    if not plain.numel() or not (largest := float(sizes.max())):
        return (math.inf, 0) if (found.abs() > _TINY).any() else (0, 1)
    usual = sizes[sizes < _MASK] if largest >= _MASK else sizes
    floor = max(float(usual.mean()), float(usual.square().mean().sqrt()) / 8) if usual.any() else 1
    sizes.clamp_(min=max(floor, _TINY))
    plain, found = plain / sizes, found / sizes
    total = float(plain.dot(plain))
    if not total:
        return (math.inf, 0) if found.any() else (0, 1)
    return float((found - plain).norm()) / math.sqrt(total), float(plain.dot(found)) / total


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    """float64, with the two parts of a complex number side by side."""
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).double().flatten()


def _finite(tensor: torch.Tensor) -> torch.Tensor:
    return _flat(tensor).nan_to_num(0, 0, 0)
