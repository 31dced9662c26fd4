"""A call's vector-Jacobian product, with the same cotangents wherever it runs."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch

from opcov.records.cases import Call
from opcov.records.op_groups import FREE_SIGNS

Tensors = Sequence[torch.Tensor]
Function = Callable[..., list[torch.Tensor]]
# From an output's position and its values on the CPU.
Cotangent = Callable[[int, torch.Tensor], torch.Tensor]


def cotangent(position: int, output: torch.Tensor) -> torch.Tensor:
    """Positive, so that sums of it do not cancel, and exact in every floating-point dtype."""
    waves = np.sin(np.arange(position, position + math.prod(output.shape)))
    values = torch.from_numpy(1 + np.round(48 * waves) / 64).view(output.shape)
    return (values * (1 + 0.5j) if output.is_complex() else values).to(output.dtype)


def cotangent_for(call: Call) -> Cotangent:
    if call.op in FREE_SIGNS:
        return lambda position, output: cotangent(position, output).real * output
    return cotangent


def differentiated(call: Call, outputs: Tensors, receiver: torch.Tensor) -> list[torch.Tensor]:
    """What of a call's result gets a cotangent. One that returns nothing wrote to its receiver."""
    pairs = zip(call.outputs, outputs, strict=False)
    read = [output for slot, output in pairs if slot is not None and slot not in call.unread]
    chosen = read if call.outputs else [receiver]
    return [t for t in chosen if t.dtype.is_floating_point or t.dtype.is_complex]


def by_autograd(
    function: Function, tensors: Tensors, wrt: Sequence[int], cotangent: Cotangent
) -> list[torch.Tensor]:
    """The gradients of the tensors at some positions. The function may write to its arguments."""
    with torch.enable_grad():
        leaves = [t.detach().requires_grad_(at in wrt) for at, t in enumerate(tensors)]
        outputs = function(*(leaf.clone() for leaf in leaves))
        tracked = {at: output for at, output in enumerate(outputs) if output.requires_grad}
        if not tracked:
            return [torch.zeros_like(leaves[at]) for at in wrt]
        seeds = [cotangent(at, t.detach().cpu()).to(t.device) for at, t in tracked.items()]
        wanted = [leaves[at] for at in wrt]
        found = torch.autograd.grad(list(tracked.values()), wanted, seeds, allow_unused=True)
    return [torch.zeros_like(t) if g is None else g for t, g in zip(wanted, found, strict=True)]
