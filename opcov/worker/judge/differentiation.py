"""What is particular to judging gradients: which outputs have one, and kinks."""

import re
from dataclasses import replace

import torch

from opcov.calls import gradients
from opcov.calls.arguments import tensors_in
from opcov.calls.execute import invoke, run_on_cpu
from opcov.records import verdicts
from opcov.worker.judge.reference import Reference
from opcov.worker.judge.tolerance import as_real
from opcov.worker.trial import HALVES, Result, Trial, is_inexact

KINK = verdicts.KINK
DERIVATIVE = "the gradient is the true derivative, and PyTorch's is not"
# Relative steps: one that a smooth gradient does not feel, and one that survives rounding.
_TINY, _CLEAR, _CLEAR_OF_HALVES = 1e-9, 1e-3, 5e-2
# A subgradient lies between the one-sided gradients, of which a few nudges find only some.
_REACH = 4
_WRITES = re.compile(r"as_strided_scatter|index_copy|_?index_put.*|max_unpool.d|put|scatter")
_AGREEMENT = 1e-5


def gradient_trial(trial: Trial) -> Trial:
    """The trial whose result is the gradients of this one's."""
    flat = trial.without_views()
    call = flat.call
    wrt = tuple(
        slot for slot in call.wrt if slot not in trial.host and is_inexact(flat.tensors[slot])
    )
    with torch.enable_grad():
        slots = {s: t.clone().requires_grad_(s in wrt).clone() for s, t in flat.tensors.items()}
        outputs = (
            tensors_in(invoke(replace(call, autocast=None), slots, {}))
            if len(call.outputs) > 1
            else []
        )
    # JAX also differentiates what PyTorch marks as having no gradient, such as saved statistics.
    inert = [
        s
        for s, t in zip(call.outputs, outputs, strict=False)
        if s is not None and not t.requires_grad
    ]
    unread = (*call.unread, *(inert if len(inert) < len(outputs) else ()))
    return replace(flat, call=replace(call, wrt=wrt, vjp=True, named=False, unread=unread))


def is_the_derivative(reference: Reference, result: Result) -> bool:
    """Whether a write's gradients are right by finite differences, which PyTorch's may not be.

    PyTorch gives a gradient to every value written to a repeated index, though only one stays.
    No other op is judged so, since some shape their gradients on purpose, as `padding_idx` does.
    """
    if not any(_WRITES.fullmatch(d.family) for d in reference.dispatches):
        return False
    trial, call = reference.doubled, replace(reference.doubled.call, vjp=False)

    def loss(at: Trial) -> float:
        slots = at.on_cpu()
        returned = tensors_in(run_on_cpu(call, slots))
        outputs = gradients.differentiated(call, returned, slots[call.inputs[0]])
        return sum(float((t * gradients.cotangent(n, t)).sum().real) for n, t in enumerate(outputs))

    for seed in (0, 1):
        moved = nudged(trial, _CLEAR, seed)
        steps = (moved.tensors[slot] - trial.tensors[slot] for slot in call.wrt)
        terms = torch.cat([(g * s).flatten() for g, s in zip(result.outputs, steps, strict=True)])
        error = abs(loss(moved) - loss(trial) - float(terms.sum().real))
        if not error <= _AGREEMENT * float(terms.norm()):
            return False
    return True


def nudged(trial: Trial, size: float, seed: int = 0) -> Trial:
    """The differentiated inputs moved off their ties and zeros."""
    generator = torch.Generator().manual_seed(seed)

    def moved(slot: int, tensor: torch.Tensor) -> torch.Tensor:
        if slot not in trial.call.wrt or not tensor.numel():
            return tensor
        noise = 2 * torch.rand(tensor.shape, generator=generator) - 1
        scale = tensor.abs().nan_to_num(0, 0, 0)
        step = (noise + noise.sign()) * (scale + (float(scale.double().mean()) or 1))
        return tensor + (size * step).to(tensor.dtype)

    return trial.with_floats(moved)


def off_the_kink(reference: Reference, result: Result) -> Trial | None:
    """Nearby inputs, if the CPU's own gradient jumps here by as much as the backend's differs."""
    if reference.trial.same_choice:
        return None
    observed = reference.values(result)
    pairs = ((sign * _TINY, seed) for sign in (1, -1) for seed in (0, 1))
    sides = [reference.in_double(nudged(reference.doubled, *pair)) for pair in pairs]
    jump = gap = 0.0
    for name, exact in reference.exact.items():
        wanted, found = as_real(exact), as_real(observed[name])
        if not wanted.numel():
            continue
        finite = wanted.isfinite()
        if not found[finite].isfinite().all():
            return None
        gap = max(gap, float((found - wanted).where(finite, 0).abs().max()))
        for side in filter(None, sides):
            step = (as_real(side[name]) - wanted).where(finite, 0)
            jump = max(jump, float(step.nan_to_num(0).abs().max()))
    if not 0 < gap <= _REACH * jump:
        return None
    return nudged(reference.trial, _CLEAR_OF_HALVES if reference.dtypes & set(HALVES) else _CLEAR)
