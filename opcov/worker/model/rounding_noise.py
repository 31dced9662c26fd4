"""The CPU as another right implementation might be, which shows how a model amplifies rounding."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from opcov.calls import input_values
from opcov.calls.arguments import tensors_in
from opcov.calls.dispatch_log import UNINITIALISED, Dispatch, bind
from opcov.tracers.recording.builder import is_plain
from opcov.worker.judge import rules
from opcov.worker.judge.tolerance import rounding_step
from opcov.worker.trial import HALVES, is_inexact

# Half floats are computed in float32 and rounded once, which leaves implementations less room.
_STEPS, _HALF_STEPS = 2, 0.75
# In half floats, larger values are often whole by chance.
_HALF_COUNTS = 16
_HALF_MASK = -9000


class Rounding(TorchDispatchMode):
    """Moves each computed float by about a rounding step, and spoils fresh memory."""

    supports_higher_order_operators = True

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(seed)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not isinstance(func, torch._ops.OpOverload):
            return result
        dispatch = Dispatch(func, bind(func, args, kwargs or {}))
        for tensor in tensors_in(result):
            if not (is_plain(tensor) and is_inexact(tensor) and tensor.element_size() > 1):
                continue
            if dispatch.name in UNINITIALISED:
                tensor.fill_(torch.nan)
            elif _rounds(dispatch, tensor) and input_values.is_dense(tensor):
                moved = jittered(tensor, self._generator)
                tensor.copy_(moved.where(~_is_exact(tensor), tensor))
        return result


def jittered(tensor: torch.Tensor, generator: torch.Generator, steps: float = 0) -> torch.Tensor:
    is_half = tensor.dtype in HALVES
    size = (steps or (_HALF_STEPS if is_half else _STEPS)) * rounding_step(tensor.dtype)
    factors = torch.empty(tensor.shape, dtype=torch.float32 if is_half else tensor.real.dtype)
    moved = (tensor * factors.uniform_(1 - size, 1 + size, generator=generator)).to(tensor.dtype)
    return moved if moved.sum().isfinite() else moved.where(moved.isfinite(), tensor)


def _rounds(dispatch: Dispatch, result: torch.Tensor) -> bool:
    if dispatch.name == "_to_copy":
        source = dispatch.arguments["self"]
        return source.is_floating_point() and source.element_size() > result.element_size()
    return not rules.only_moves(dispatch)


def _is_exact(tensor: torch.Tensor) -> torch.Tensor:
    """Counts, positions and masks come out alike everywhere, and models rely on that."""
    whole = tensor.real == tensor.real.round()
    if tensor.dtype not in HALVES or (tensor.numel() > 1 and whole.all()):
        return whole
    return whole & ((tensor.abs() <= _HALF_COUNTS) | (tensor <= _HALF_MASK))
