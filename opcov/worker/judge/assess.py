"""Deciding a trial's outcome: the judge's answer, and the further runs that explain it."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import torch

from opcov.calls.operations import UnknownOperation
from opcov.errors import one_line
from opcov.records.op_groups import NORMALIZATIONS, STRUCTURED
from opcov.records.verdicts import AT_HIGHEST, FAILURES, Outcome
from opcov.worker.backend import Attempt, Backend
from opcov.worker.judge import differentiation, equivalent_outputs, rules, structure
from opcov.worker.judge.comparison import Judgement, judge, judge_values
from opcov.worker.judge.distribution import distribution_problem
from opcov.worker.judge.reference import Reference, Values, default_dtype
from opcov.worker.judge.tolerance import rounding_step
from opcov.worker.trial import HALVES, TO_SINGLE, Result, Trial, is_inexact

# The largest relative error that can be put down to precision. Half floats get 16 rounding steps.
IMPRECISE_CAP = 1e-2
# The largest relative error with which float64 values have survived narrowing.
SURVIVAL = 1e-4
# A check that would miss errors of the first size is repeated on other values. One that would
# miss the second has shown nothing. Half floats get 32 rounding steps for both.
_BLUNT, _BLIND = 1e-4, 1e-2
# Where the tolerance is itself a guess from noise, a miss by less than this factor means nothing.
_NOISE_MARGIN = 16
_NOISE = "the result misses its tolerance, but is mostly rounding noise on the CPU too"
_SINGLE_STEP = rounding_step(torch.float32)


class Uncheckable(Exception):
    pass


@dataclass
class Assessment:
    outcome: Outcome
    detail: str
    reference: Reference
    attempt: Attempt
    judgement: Judgement = field(default_factory=Judgement)
    # The call is right once 64-bit tensors stay 64-bit.
    by_narrowing: bool = False
    on_other_values: bool = False

    @property
    def failed(self) -> bool:
        return self.outcome in FAILURES


def reference_for(trial: Trial, seed: int = 0) -> Reference:
    try:
        return Reference(trial, seed)
    except UnknownOperation as error:
        raise Uncheckable(str(error)) from None
    except Exception as error:
        raise Uncheckable(f"the CPU reference raises {one_line(error, 200)}") from None


def _under_the_same_policy(reference: Reference, result: Result) -> Reference:
    """Each device has its own list of ops that autocast lowers, so follow the backend's choice."""
    trial = reference.trial
    if trial.call.vjp:
        # A gradient has its input's dtype, so only the least accurate choice is safe to assume.
        policies = [trial.call.autocast]
    elif result.float_dtypes == reference.result.float_dtypes:
        return reference
    else:
        policies = [trial.call.autocast, "float32"]
    for policy in policies:
        with contextlib.suppress(Uncheckable):
            other = reference_for(replace(trial, call=replace(trial.call, policy=policy)))
            if result.float_dtypes == other.result.float_dtypes:
                return other
    return reference


def assess(backend: Backend, trial: Trial, draws: bool = True) -> Assessment:
    """Run a trial, and make sure that passing it means something.

    Without `draws`, a random op is judged by the form of its result alone, and cannot pass.
    """
    first = _assess_once(backend, trial)
    if first.failed:
        return first
    reference = first.reference
    if reference.rule.comparison == "distribution":
        undrawn = replace(first, outcome="unchecked", detail="its distribution was not tested")
        return _assess_distribution(backend, first) if draws else undrawn
    if first.judgement.resolution > _limit(_BLUNT, reference):
        first = _assess_on_other_values(backend, first)
    for context, variation in () if first.failed else _sharper_variations(reference):
        found = _try(backend, variation)
        if found and found.outcome == "wrong" and found.judgement.kind in ("values", "rounding"):
            return replace(found, detail=f"{context}, {found.detail}")
    return first


def _sharper_variations(reference: Reference) -> Iterator[tuple[str, Trial]]:
    """The same call, in forms that show a fault which rounding would hide."""
    trial = reference.trial
    if reference.dtypes & set(HALVES) and reference.rule.comparison != "exact":
        trial = trial.cast(TO_SINGLE)
        yield "in float32", trial
    norms = [dispatch for dispatch in reference.dispatches if dispatch.name in NORMALIZATIONS]
    epsilon = next((dispatch.arguments.get("eps") for dispatch in norms), None)
    if epsilon and trial.call.inputs:
        flat, first = trial.without_views(), trial.call.inputs[0]
        size = float(flat.tensors[first].abs().double().mean())
        if 0 < size < math.inf:
            shrunk = flat.with_floats(lambda s, t: t * (epsilon**0.5 / size) if s == first else t)
            yield "on inputs small enough for eps to matter", shrunk


def _assess_once(backend: Backend, trial: Trial) -> Assessment:
    reference = reference_for(trial)
    attempt = backend.attempt(trial, reference.label)
    if trial.call.autocast and attempt.result:
        reference = _under_the_same_policy(reference, attempt.result)
    if attempt.batched_as and attempt.result:
        judgement = judge(reference, attempt.result, backend.adapter.narrows)
        if judgement.problem is None:
            return Assessment("ok", "", reference, attempt, judgement)
        backend.adapter.converted_calls.leave_batch(attempt.batched_as)
        return _assess_once(backend, trial)
    found = conclude(backend, reference, attempt)
    differs = found.outcome != "ok" and found.judgement.kind in ("values", "rounding")
    return _other_right_gradient(backend, found) or found if trial.call.vjp and differs else found


def _other_right_gradient(backend: Backend, found: Assessment) -> Assessment | None:
    reference, result = found.reference, found.attempt.result
    assert result is not None
    if differentiation.is_the_derivative(reference, result):
        judgement = Judgement(notes=[differentiation.DERIVATIVE])
        return replace(found, outcome="ok", detail="", judgement=judgement)
    with contextlib.suppress(Uncheckable):
        if nearby := differentiation.off_the_kink(reference, result):
            smooth = reference_for(nearby)
            there = conclude(backend, smooth, backend.attempt(nearby, reference.label))
            there.judgement.notes.append(differentiation.KINK)
            return None if there.failed else there
    return None


def _try(backend: Backend, trial: Trial) -> Assessment | None:
    try:
        return _assess_once(backend, trial)
    except Uncheckable:
        return None


def conclude(
    backend: Backend, reference: Reference, attempt: Attempt, briefly: bool = False
) -> Assessment:
    """The outcome of one attempt. `briefly` may leave a pass without its margin and resolution."""
    if attempt.result is None:
        assert attempt.error is not None
        missing = backend.adapter.missing_op(attempt.error)
        detail = f"{missing} has no lowering" if missing else one_line(attempt.error)
        if missing and backend.converts(reference.trial.call):
            # A converter may keep its lowerings for these apart.
            is_complex = any(tensor.is_complex() for tensor in reference.trial.tensors.values())
            detail += " for complex inputs" * is_complex
        found = Assessment("missing" if missing else "error", detail, reference, attempt)
        found.by_narrowing = not missing and _right_when_widened(backend, reference)
        return found

    judgement = judge(reference, attempt.result, backend.adapter.narrows, briefly)
    found = Assessment("wrong", judgement.problem or "", reference, attempt, judgement)
    is_noise = judgement.resolution > _limit(_BLIND, reference) and judgement.kind == "rounding"
    if judgement.problem is None:
        found.outcome, found.detail = "ok", ""
    elif judgement.kind in ("values", "rounding") and _right_at_highest(backend, reference):
        found.outcome = "imprecise"
        judgement.notes.append(AT_HIGHEST)
    elif is_noise and (judgement.margin or 0) <= _NOISE_MARGIN:
        # This shows nothing either way, and `assess` looks further.
        found.outcome, found.detail = "unchecked", _NOISE
    elif judgement.kind in ("values", "rounding") and _right_when_widened(backend, reference):
        if judgement.error <= SURVIVAL:
            found.outcome, found.detail = "ok", ""
            judgement.notes.append(f"narrowing to 32 bits costs a relative {judgement.error:.0e}")
        else:
            found.by_narrowing = True
    elif judgement.kind == "rounding" and _right_in_higher_precision(backend, reference, judgement):
        found.outcome = "imprecise"
    return found


def _right_at_highest(backend: Backend, reference: Reference) -> bool:
    """Accelerators round what they multiply, unless told not to. They may have no float64."""

    def is_right() -> bool:
        result = backend.attempt(reference.trial, reference.label).result
        return result is not None and not judge(reference, result, backend.adapter.narrows).problem

    if backend.adapter.precision == "highest" or not backend.adapter.heeds_precision:
        return False
    with backend.adapter.precise():
        if not is_right():
            return False
    # A fault that comes and goes has nothing to do with precision.
    return not is_right()


def _right_when_widened(backend: Backend, reference: Reference) -> bool:
    if not (backend.adapter.narrows and reference.dtypes & structure.NARROWED.keys()):
        return False
    with backend.adapter.widened():
        result = backend.attempt(reference.trial, reference.label).result
    return result is not None and judge(reference, result, narrows=False).problem is None


def _right_in_higher_precision(
    backend: Backend, reference: Reference, judgement: Judgement
) -> bool:
    if judgement.error > _limit(IMPRECISE_CAP, reference, steps=16):
        return False
    if reference.dtypes & set(HALVES):
        twin = _try(backend, reference.trial.cast(TO_SINGLE))
        return twin is not None and twin.outcome in ("ok", "imprecise")
    if not (reference.exact and reference.dtypes & {torch.float32, torch.complex64}):
        return False
    with backend.adapter.precise(), backend.adapter.widened(), default_dtype(torch.float64):
        result = backend.attempt(reference.doubled, reference.label).result
    if result is None or len(result.outputs) != len(reference.result.outputs):
        return False
    # Lowerings hold float32 constants, so float64 accuracy would be too much to ask.
    return judge_values(reference, result, step=_SINGLE_STEP / 2).problem is None


def _limit(least: float, reference: Reference, steps: int = 32) -> float:
    halves = reference.dtypes & set(HALVES)
    return max([least, *(steps * rounding_step(dtype) for dtype in halves)])


def _assess_on_other_values(backend: Backend, first: Assessment) -> Assessment:
    """The guard against checks that could not fail."""
    reference, resolution = first.reference, first.judgement.resolution
    generator = torch.Generator().manual_seed(0)

    def signed(_: int, tensor: torch.Tensor) -> torch.Tensor:
        return torch.empty_like(tensor).normal_(generator=generator)

    def positive(_: int, tensor: torch.Tensor) -> torch.Tensor:
        return torch.empty_like(tensor).uniform_(0.1, 0.9, generator=generator)

    has_floats = any(is_inexact(t) and t.numel() for t in reference.trial.tensors.values())
    # Random values would not be inputs that the model could ever pass.
    is_structured = reference.trial.call.op in STRUCTURED
    is_constant = _is_trivial(reference) and not (is_structured and has_floats)
    limit = _limit(_BLIND, reference)
    # Cancellation explains any disagreement about a sum. Elsewhere nobody knows the right answer.
    sums = any(dispatch.family in rules.SUMS for dispatch in reference.dispatches)
    disputed = limit < resolution < math.inf and not sums
    is_shown = first.outcome == "ok"
    for fill in (signed, positive) if has_floats and not is_structured else ():
        probe = _try(backend, reference.trial.with_floats(fill))
        if probe is None:
            is_constant = False
        elif probe.failed:
            if not probe.reference.exact or _is_finite(probe.reference.expected):
                detail = f"on other input values, {probe.detail}"
                return replace(probe, detail=detail, on_other_values=True)
        elif probe.outcome == "ok":
            is_shown |= probe.judgement.resolution <= limit or _is_trivial(probe.reference)
            is_constant &= _is_trivial(probe.reference)
            resolution = min(resolution, probe.judgement.resolution)
            if resolution <= _limit(_BLUNT, reference):
                break
    if disputed:
        reason = "the CPU's results in this dtype and in float64 disagree too much to judge by"
        return replace(first, outcome="unchecked", detail=reason)
    if not is_shown:
        return first
    if resolution > limit and not is_constant:
        reason = "the reference is all zeros or NaN, and no other inputs that were tried did better"
        return replace(first, outcome="unchecked", detail=reason)
    if first.outcome == "unchecked":
        first.judgement.notes.append(f"judged on other values: {_NOISE}")
    return replace(first, outcome="ok", detail="")


def _is_trivial(reference: Reference) -> bool:
    """Whether the result is all zeros and infinities, or NaN that was put there, not computed."""
    values = reference.expected.values()
    computed_nan = reference.rule.comparison != "exact" and any(t.isnan().any() for t in values)
    return not computed_nan and not any(t.nan_to_num(0, 0, 0).any() for t in values)


def _is_finite(values: Values) -> bool:
    return all(tensor.isfinite().all() for tensor in values.values())


def _assess_distribution(backend: Backend, first: Assessment) -> Assessment:
    reference = first.reference
    if any(
        dispatch.family in equivalent_outputs.FACTORISATIONS for dispatch in reference.dispatches
    ):
        return replace(first, outcome="unchecked", detail="a random result whose signs are free")

    def draw(seed: int) -> Values:
        attempt = backend.attempt(reference.trial, reference.label, seed)
        if attempt.result is None:
            raise _DrawFailed(attempt)
        return reference.values(attempt.result)

    backend.adapter.seed(0)
    try:
        # A lazy backend compiles a converted program again for each draw.
        is_slow = backend.adapter.is_lazy and backend.converts(reference.trial.call)
        problem = distribution_problem(reference, draw, is_slow)
    except _DrawFailed as failure:
        return conclude(backend, reference, failure.args[0])
    return replace(first, outcome="wrong", detail=problem) if problem else first


class _DrawFailed(Exception):
    pass
