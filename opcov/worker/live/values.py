"""What a run of a module leaves, by name, and how two runs differ."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from opcov.calls import recipes
from opcov.calls.arguments import short_name, tensors_in
from opcov.calls.oplog import UNINITIALISED, Dispatch, bind
from opcov.tracers.recording.builder import is_plain
from opcov.worker.judge import rules
from opcov.worker.judge.structure import NARROWED, unequal
from opcov.worker.judge.tolerance import as_real
from opcov.worker.replay.drifting import GRADIENT_SLACK, NEGLIGIBLE, drift, with_noise
from opcov.worker.trial import is_inexact

Named = dict[str, torch.Tensor]
NOT_FINITE = "NaN or infinite"
OUTPUT, GRADIENT = "output", "the gradient of "
# Magnitudes from here up are mask values, which must not excuse errors in the rest.
_MASK = 1e8


def named_values(
    value: Any, name: str, seen: frozenset[int] = frozenset()
) -> Iterator[tuple[str, Any]]:
    """The tensors and numbers in a result. Of an object's attributes, only tensors count."""
    if isinstance(value, torch.Tensor | np.ndarray | np.number | int | float):
        if not isinstance(value, np.ndarray) or value.dtype.kind in "biufc":
            yield name, value
    elif id(value) not in seen and not callable(value) and not isinstance(value, type(torch)):
        seen |= {id(value)}
        if isinstance(value, Mapping | tuple | list):
            for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
                yield from named_values(item, f"{name}[{key!r}]", seen)
            return
        slots = {key: getattr(value, key, None) for key in getattr(type(value), "__slots__", ())}
        for key, item in (getattr(value, "__dict__", {}) | slots).items():
            inner = named_values(item, f"{name}.{key}", seen)
            yield from (pair for pair in inner if isinstance(pair[1], torch.Tensor))


def state_of(module: torch.nn.Module) -> Named:
    """Tied tensors stand under each of their names."""
    buffers = module.named_buffers(remove_duplicate=False)
    parameters = module.named_parameters(remove_duplicate=False)
    return {f"`{name}` afterwards": tensor for name, tensor in (*buffers, *parameters)}


def differing(
    plain: Named, observed: Named, noisy: Named, any_width: bool, narrows: bool
) -> tuple[str, str] | None:
    """The first name whose values differ by more than rounding explains, and how."""
    gradients = (t for name, t in plain.items() if name.startswith(GRADIENT))
    largest = max((float(as_real(t).nan_to_num(0, 0, 0).norm()) for t in gradients), default=0)
    for name, wanted in plain.items():
        if (found := observed.get(name)) is None:
            return name, "it is absent"
        if found.shape != wanted.shape:
            return name, f"expected shape {tuple(wanted.shape)}, observed {tuple(found.shape)}"
        is_narrowed = narrows and NARROWED.get(wanted.dtype) == found.dtype
        are_floats = wanted.is_floating_point() and found.is_floating_point()
        if found.dtype != wanted.dtype and not (is_narrowed or (any_width and are_floats)):
            return name, f"expected {short_name(wanted.dtype)}, observed {short_name(found.dtype)}"
        if found.dtype == wanted.dtype and torch.equal(wanted, found):
            continue
        twin = noisy.get(name, wanted)
        twin = twin if twin.shape == wanted.shape else wanted
        leeway = (GRADIENT_SLACK, NEGLIGIBLE * largest) if name.startswith(GRADIENT) else (1, 0)
        if problem := _drift(wanted, twin, found, *leeway):
            return name, problem
    return None


def _drift(
    plain: torch.Tensor, noisy: torch.Tensor, found: torch.Tensor, slack: float, floor: float
) -> str | None:
    if not is_inexact(plain):
        return drift(plain, noisy, found)
    plain, noisy, found = as_real(plain), as_real(noisy), as_real(found)
    # Where PyTorch's own gradient is not finite, there is no right one.
    settled = (plain.isfinite() == noisy.isfinite()) & (plain.isfinite() | (slack == 1))
    misplaced = settled & ~(plain.isfinite() & found.isfinite()) & unequal(plain, found)
    if misplaced.any():
        return f"{int(misplaced.sum())} of {plain.numel()} elements differ in being {NOT_FINITE}"
    is_mask = plain.abs() >= _MASK
    parts = (drift(plain[at], noisy[at], found[at], slack, floor) for at in (~is_mask, is_mask))
    return next(filter(None, parts), None)


class Rounding(TorchDispatchMode):
    """Moves each computed float as another right implementation might, and spoils fresh memory."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(0)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not isinstance(func, torch._ops.OpOverload):
            return result
        dispatch = Dispatch(func, bind(func, args, kwargs or {}))
        for tensor in (t for t in tensors_in(result) if is_plain(t) and is_inexact(t)):
            if dispatch.name in UNINITIALISED:
                tensor.fill_(torch.nan)
            elif not rules.only_moves(dispatch) and recipes.is_dense(tensor):
                moved = with_noise(tensor, self._generator)
                # Whole numbers are exact everywhere, and models count on that.
                tensor.copy_(moved.where(tensor.real != tensor.real.round(), tensor))
        return result
