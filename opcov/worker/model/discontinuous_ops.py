"""Calls whose result jumps with a rounding error, such as `argmax`, `>` and `round`.

Near a tie two right backends choose differently, and nothing after that can be compared. So the
backend takes the CPU's choice, and its own is checked against the values that it chose from.
"""

import contextlib
import re
from collections.abc import Callable, Sequence

import torch

from opcov.calls.dispatch_log import OpLog
from opcov.records.op_names import base_name
from opcov.worker.judge.rules import JUMPS
from opcov.worker.model.rounding_noise import jittered
from opcov.worker.trial import is_inexact

# Their float results jump too. No gradient passes the first kind.
_STEPS = frozenset(("ceil", "floor", "heaviside", "histc", "round", "sign", "trunc"))
_JUMPS = JUMPS - {"div"} | {"floordiv", "mod"}
# The signs of their factors are free.
_FACTORISATIONS = frozenset(("eig", "eigh", "eigvals", "qr", "svd"))
_TAKES_NO_VALUES = re.compile(r".*_like|new_.*|isnan|isinf|isfinite|is(neg|pos)inf|view")
# A tie between two values survives so many perturbations in no run that will ever be made.
_TRIES, _STEPS_APART = 48, 4


def is_choice(
    op: str, given: Sequence[torch.Tensor], made: Sequence[torch.Tensor], differentiates: bool
) -> bool:
    if not (made and any(map(is_inexact, given))) or _TAKES_NO_VALUES.fullmatch(_family(op)):
        return False
    return not all(map(is_inexact, made)) or jumps_in_floats(op, differentiates)


def jumps_in_floats(op: str, differentiates: bool) -> bool:
    """A float that is replaced passes no gradient on, which would hide the faults before it."""
    return _family(op) in (_STEPS if differentiates else _JUMPS | _FACTORISATIONS)


def selection_axis(given: Sequence[torch.Tensor], made: Sequence[torch.Tensor]) -> int | None:
    """For values with their indices, as of `topk`: the axis along which they were taken."""
    if len(made) != 2 or made[1].dtype != torch.int64 or made[0].shape != made[1].shape:
        return None
    for axis in reversed(range(given[0].dim())):
        with contextlib.suppress(RuntimeError, IndexError):
            if selected(given[0], axis, made[1]).equal(made[0]):
                return axis
    return None


def selected(source: torch.Tensor, axis: int, indices: torch.Tensor) -> torch.Tensor:
    if indices.dim() == source.dim():
        return source.gather(axis, indices)
    return source.gather(axis, indices.unsqueeze(axis)).squeeze(axis)


def unexplained(
    op: str,
    choose: Callable[[list[torch.Tensor]], list[torch.Tensor]],
    given: list[torch.Tensor],
    chosen: dict[int, torch.Tensor],
) -> int:
    """How many elements of the backend's choice no tie among its own inputs accounts for."""
    if _family(op) in _FACTORISATIONS:
        return 0
    with OpLog() as log:
        right = choose(given)
    odd = {at: _differing(right[at], own) for at, own in chosen.items()}
    if (free := log.undefined) is not None:
        odd = {at: mask & ~free if mask.shape == free.shape else mask for at, mask in odd.items()}
    generator = torch.Generator().manual_seed(0)
    for _ in range(_TRIES):
        if not any(mask.any() for mask in odd.values()):
            break
        nearby = choose([_nearby(t, generator) if t.is_floating_point() else t for t in given])
        for at, mask in odd.items():
            moved = _differing(right[at], nearby[at])
            odd[at] = mask & ~(moved if moved.shape == mask.shape else moved.any())
    return sum(int(mask.sum()) for mask in odd.values())


def _nearby(tensor: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Zeros and infinities tie as well, and no factor parts them."""
    if tensor.element_size() == 1:
        return tensor
    limits = torch.finfo(tensor.dtype)
    noise = limits.tiny * 64 * (2 * torch.rand(tensor.shape, generator=generator) - 1)
    finite = tensor.clamp(limits.min / 2, limits.max / 2)
    return jittered(finite, generator, _STEPS_APART) + noise.to(tensor.dtype)


def _differing(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    if first.shape != second.shape:
        return torch.tensor(True)
    if not is_inexact(first):
        return first != second.to(first.dtype)
    step = torch.finfo(first.dtype).eps
    return ~second.to(first.dtype).isclose(first, 64 * step, 64 * step, equal_nan=True)


def _family(op: str) -> str:
    return base_name(op).removeprefix("linalg_").strip("_")
