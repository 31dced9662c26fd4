"""Cases on which the CPU gives no answer to hold a backend to.

The gate tries inputs that PyTorch's own tests do not, and a right lowering must not fail for what
the CPU's kernels do there. They overflow, return stale memory, or disagree with one another.
"""

from dataclasses import replace

import torch

from opcov.calls.arguments import Unsupported, tensors_in
from opcov.records.cases import Case
from opcov.records.gate import CpuFaultJob
from opcov.worker.backend import Backend
from opcov.worker.judge.assess import Uncheckable, reference_for
from opcov.worker.judge.reference import Reference
from opcov.worker.judge.structure import unequal
from opcov.worker.judge.tolerance import as_real
from opcov.worker.trial import Trial, is_inexact

# The relative error at which the CPU has lost a result, and at which two of its own are at odds.
_LOST, _AT_ODDS = 0.5, 0.1
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def run_cpu_fault(backend: Backend, job: CpuFaultJob) -> bool:
    return is_unreliable(job.case)


def is_unreliable(case: Case) -> bool:
    try:
        reference = reference_for(Trial.of(case))
        return (
            _overflows(reference, case.hostile == "extreme")
            or (bool(case.hostile) and _depends_on_position(reference))
            or _depends_on_layout(reference)
        )
    except (Uncheckable, Unsupported):
        return False


def _overflows(reference: Reference, is_extreme: bool) -> bool:
    """Whether the CPU leaves the dtype's range, in the result or on the way to it."""
    is_huge = is_extreme and _is_huge(reference.trial)
    if not reference.exact:
        # The op has no float64 form to compare with.
        return is_huge and not all(each.isfinite().all() for each in reference.expected.values())
    for name, exact in reference.exact.items():
        if is_inexact(exact) and exact.numel():
            own, wide = as_real(reference.expected[name]), as_real(exact)
            if (~own.isfinite() & unequal(wide, own)).any():
                return True
            if is_huge and _largest(own - wide) > _LOST * _largest(wide):
                return True
    return False


def _is_huge(trial: Trial) -> bool:
    """Whether the square of some input is beyond its dtype."""
    floats = (t for t in trial.tensors.values() if t.is_floating_point() and t.itemsize > 1)
    return any((t.isfinite() & (t * t).isinf()).any() for t in floats)


def _depends_on_position(reference: Reference) -> bool:
    """Given NaN, some elementwise kernels leave their result unset, and return the one before."""
    trial = reference.trial
    is_elementwise = all(torch.Tag.pointwise in each.op.tags for each in reference.dispatches)
    if not is_elementwise or trial.views or trial.call.wrt:
        return False

    def flipped(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.flip(list(range(tensor.dim())))

    floats = (t for t in trial.tensors.values() if is_inexact(t))
    if not any(tensor.isnan().any() for tensor in floats):
        return False
    backwards = replace(trial, tensors={slot: flipped(t) for slot, t in trial.tensors.items()})
    pairs = zip(tensors_in(trial.run()), map(flipped, tensors_in(backwards.run())), strict=True)
    return any(not torch.allclose(a, b, _LOST, equal_nan=True) for a, b in pairs if is_inexact(a))


def _depends_on_layout(reference: Reference) -> bool:
    """Image ops have a second kernel for channels-last inputs, and one of the two may be wrong."""
    trial = reference.trial
    images = {s: t for s, t in trial.tensors.items() if t.dim() in _CHANNELS_LAST and t.numel()}
    if trial.views or not images or reference.rule.comparison in ("structure", "distribution"):
        return False
    # For these, the layout is a part of the input.
    if any("storage_offset" in each.arguments for each in reference.dispatches):
        return False
    moved = {s: t.contiguous(memory_format=_CHANNELS_LAST[t.dim()]) for s, t in images.items()}
    other = reference_for(replace(trial, tensors={**trial.tensors, **moved})).expected
    pairs = ((own, other[name]) for name, own in reference.expected.items() if name in other)
    return any(
        _largest(as_real(a) - as_real(b)) > _AT_ODDS * _largest(as_real(a))
        for a, b in pairs
        if is_inexact(a) and a.numel() and a.shape == b.shape
    )


def _largest(values: torch.Tensor) -> float:
    return float(values.nan_to_num(0, 0, 0).abs().max())
