"""Calls under `vmap`, recorded on the tensors beneath and replayed under the same levels."""

import contextlib
import importlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch._C import _functorch

# Its names for these calls are the ones that torch.export can record, where it can.
_vmap: Any = importlib.import_module("torch._functorch.vmap")
# A batch axis and the level of vmap that it belongs to, from the outermost level inwards.
Axes = list[tuple[int, int]]


def unwrap(tensor: torch.Tensor) -> tuple[torch.Tensor, Axes]:
    axes: Axes = []
    while _functorch.is_batchedtensor(tensor):
        axes.insert(0, (_functorch.maybe_get_bdim(tensor), _functorch.maybe_get_level(tensor)))
        tensor = _functorch.get_unwrapped(tensor)
    return tensor, axes


def wrap(tensor: torch.Tensor, axes: Sequence[Sequence[int]]) -> torch.Tensor:
    for axis, level in axes:
        tensor = _vmap._add_batch_dim(tensor, axis, level)
    return tensor


def beneath(tensor: torch.Tensor, levels: Sequence[tuple[int, str]]) -> torch.Tensor:
    """What `unwrap` gives, by the calls that `vmap` itself makes, which torch.export records."""
    for axis, level in reversed(unwrap(tensor)[1]):
        tensor = _vmap._remove_batch_dim(tensor, level, levels[level - 1][0], axis)
    return tensor


def current_levels() -> tuple[tuple[int, str], ...] | None:
    """Each vmap's batch size and randomness, or None under any other torch.func transform."""
    stack: Any = _functorch.get_interpreter_stack() or []
    if any(entry.key() != _functorch.TransformType.Vmap for entry in stack):
        return None
    levels: Any = [_functorch.CVmapInterpreterPtr(entry) for entry in stack]
    return tuple((level.batchSize(), level.randomness().name.lower()) for level in levels)


@contextlib.contextmanager
def under(levels: Sequence[tuple[int, str]]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for size, randomness in levels:
            _vmap._vmap_increment_nesting(size, randomness)
            stack.callback(_vmap._vmap_decrement_nesting)
        yield
