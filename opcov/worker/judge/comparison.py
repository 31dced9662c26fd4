"""Comparing a backend's result with the references, by the rule of the call's family."""

import math
from dataclasses import dataclass, field
from typing import Literal

import torch

from opcov.worker.judge import elementwise_error, structure, tolerance
from opcov.worker.judge.equivalent_outputs import Invalid
from opcov.worker.judge.reference import Reference
from opcov.worker.judge.rules import LEAST_FLOOR
from opcov.worker.judge.tolerance import as_real
from opcov.worker.trial import HALVES, Result, is_inexact


@dataclass
class Judgement:
    problem: str | None = None
    # `rounding` is a float result beyond its tolerance, which a higher precision may cure.
    kind: Literal["placement", "structure", "values", "rounding"] | None = None
    # The largest error as a share of its tolerance, and as a share of the result's size.
    margin: float | None = None
    error: float = 0
    # The smallest relative error that would have been noticed. Infinite for all zeros or NaN.
    resolution: float = 0
    # The size of the worst element, if it is wrong only by its own scale.
    element: float | None = None
    notes: list[str] = field(default_factory=list)


def judge(reference: Reference, result: Result, narrows: bool, briefly: bool = False) -> Judgement:
    notes = []
    for difference in structure.differences(reference, result, narrows):
        if difference.matters:
            return Judgement(
                difference.text, "placement" if difference.is_placement else "structure"
            )
        notes.append(f"never read by the model: {difference.text}")
    if reference.undefined is not None:
        count = int(reference.undefined.sum())
        notes.append(f"{count} elements not compared: PyTorch leaves their cast undefined")
    is_plain = briefly and _is_near_the_cpu(reference, result)
    judgement = Judgement() if is_plain else judge_values(reference, result)
    judgement.notes += notes + structure.narrowings(reference, result)
    return judgement


def _is_near_the_cpu(reference: Reference, result: Result) -> bool:
    """Whether the result is sure to pass, whatever the float64 reference is."""
    rule = reference.rule
    if rule.form or rule.comparison not in ("elementwise", "sum", "normwise"):
        return False
    return all(
        tolerance.is_within_floor(rule.comparison, reference.expected[name], found, rule.floor)
        for name, found in reference.values(result).items()
    )


def judge_values(reference: Reference, result: Result, step: float | None = None) -> Judgement:
    """With `step`, compare with the float64 result alone, to within that rounding step."""
    if reference.rule.comparison in ("structure", "distribution"):
        return Judgement()
    try:
        observed = reference.values(result)
    except Invalid as invalid:
        return Judgement(str(invalid), "values")
    judgements = []
    for name, found in observed.items():
        if name not in reference.expected or found.shape != reference.expected[name].shape:
            return Judgement(f"{name} has another shape", "structure")
        if found.numel():
            judgements.append(_compare(reference, name, found, _precision(found, result), step))
    failed = [judgement for judgement in judgements if judgement.problem]
    if failed:
        return max(failed, key=lambda judgement: (judgement.kind != "rounding", judgement.error))
    margins = [judgement.margin for judgement in judgements if judgement.margin is not None]
    resolution = min((judgement.resolution for judgement in judgements), default=0)
    return Judgement(margin=max(margins, default=None), resolution=resolution)


def _precision(found: torch.Tensor, result: Result) -> torch.dtype:
    """The dtype that a value was computed in: invariants and Python floats are held in float64."""
    if found.dtype not in (torch.float64, torch.complex128):
        return found.dtype
    outputs = [output for output in result.outputs if isinstance(output, torch.Tensor)]
    floats = [t.dtype for t in outputs or result.arguments.values() if is_inexact(t)]
    return max(floats, key=tolerance.rounding_step, default=found.dtype)


def _compare(
    reference: Reference, name: str, found: torch.Tensor, dtype: torch.dtype, step: float | None
) -> Judgement:
    wanted = reference.expected[name]
    if is_inexact(wanted) != is_inexact(found) or wanted.is_complex() != found.is_complex():
        return Judgement(f"{name} has another dtype", "structure")
    if not is_inexact(wanted):
        return _compare_exactly(name, wanted, found)
    is_double = {torch.float64, torch.complex128} & reference.dtypes
    narrowed = (
        bool(is_double) and dtype in (torch.float32, torch.complex64) and wanted.dtype != dtype
    )
    if reference.rule.comparison == "exact" and not narrowed:
        judgement = _compare_exactly(name, wanted, found)
        judgement.resolution = 0 if as_real(wanted).nan_to_num().any() else math.inf
        return judgement

    cpu, backend = as_real(wanted), as_real(found)
    finite = cpu.isfinite()
    all_finite = bool(finite.all())
    if not (all_finite and backend.isfinite().all()):
        misplaced = ~(finite & backend.isfinite()) & structure.unequal(cpu, backend)
        # Where PyTorch's own gradient is not finite, there is no right one.
        is_strict = step is None and not reference.trial.call.vjp
        if misplaced.any() and (is_strict or (misplaced & finite).any()):
            return Judgement(_describe(name, cpu, backend, misplaced), "values", error=math.inf)
        cpu, backend = cpu.where(finite, 0), backend.where(finite, 0)

    has_exact = reference.rule.comparison != "exact" and name in reference.exact
    truth = as_real(reference.exact[name]) if has_exact else cpu
    truth = truth.where(finite & truth.isfinite(), cpu)
    size, error = truth.abs(), (backend - truth).abs()
    if wanted.is_complex():
        size = size.amax(-1, keepdim=True).expand_as(size)
    cpu_error = (cpu - truth).abs() if step is None else torch.zeros_like(cpu)
    floor = reference.rule.floor if has_exact or narrowed else tolerance.BLIND_FLOOR
    floor = LEAST_FLOOR if dtype in HALVES else floor
    unit = step or tolerance.rounding_step(dtype)
    allowed = tolerance.base_tolerance(reference.rule.comparison, size, cpu_error, floor * unit)
    allowed = allowed + torch.finfo(dtype).tiny * (1 if dtype != torch.float16 else unit)
    if has_exact and not narrowed and step is None and (error > allowed).any():
        allowed = allowed + tolerance.conditioning(reference, name, size, unit)

    shares = error / allowed
    scale = tolerance.largest(size, size)
    judgement = Judgement(margin=float(shares.max()))
    judgement.resolution = float((allowed / scale).max()) if size.any() else math.inf
    if shares.max() > 1:
        judgement.kind, judgement.error = "rounding", float((error / scale).nan_to_num(0).max())
        judgement.problem = _describe(name, truth, backend, shares > 1, shares)
    elif reference.trial.own_scale and has_exact and not (narrowed or step or reference.rule.form):
        shares = elementwise_error.shares(reference, name, error, dtype)
        if shares.max() > 1:
            judgement.kind, judgement.margin = "rounding", float(shares.max())
            judgement.error = float((error / size)[shares > 1].max())
            judgement.element = float(size.flatten()[shares.argmax()])
            judgement.problem = _describe(name, truth, backend, shares > 1, shares)
    return judgement


def _compare_exactly(name: str, wanted: torch.Tensor, found: torch.Tensor) -> Judgement:
    if wanted.dtype == found.dtype and torch.equal(wanted, found):
        return Judgement()
    differing = structure.unequal(wanted, found)
    if not differing.any():
        return Judgement()
    return Judgement(_describe(name, wanted, found, differing), "values", error=math.inf)


def _describe(
    name: str,
    wanted: torch.Tensor,
    found: torch.Tensor,
    differing: torch.Tensor,
    badness: torch.Tensor | None = None,
) -> str:
    worst = (differing.byte() if badness is None else badness).argmax()
    index = tuple(int(part) for part in torch.unravel_index(worst, wanted.shape))
    expected, observed = _distinguish(wanted[index].item(), found[index].item())
    where = f" at {list(index)}" if index else ""
    counts = f"{int(differing.sum())} of {differing.numel()} elements differ"
    return f"{name}: expected {expected}, observed {observed}{where}; {counts}"


def _distinguish(expected: complex, observed: complex) -> tuple[str, str]:
    """Both numbers, with as many digits as it takes to tell them apart."""
    if isinstance(expected, float):
        for digits in (5, 8):
            if f"{expected:.{digits - 1}g}" != f"{observed:.{digits - 1}g}":
                return f"{expected:.{digits}g}", f"{observed:.{digits}g}"
    return str(expected), str(observed)
