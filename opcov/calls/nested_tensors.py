"""Tensors inside whatever a model takes, holds or returns."""

import copy
from collections.abc import Iterable, Iterator
from typing import Any

import torch


def reachable_tensors(root: Any) -> Iterator[torch.Tensor]:
    """Tensors in containers and in attributes, since models return all kinds of objects."""
    seen, pending = set(), [root]
    while pending:
        value = pending.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, dict):
            pending.extend(reversed(value.values()))
        elif isinstance(value, list | tuple):
            pending.extend(reversed(value))
        elif isinstance(value, torch.nn.Module) or not _is_code(value):
            pending.extend(getattr(value, "__dict__", {}).values())
            slots = getattr(type(value), "__slots__", ())
            pending.extend(getattr(value, name, None) for name in slots)


def _is_code(value: Any) -> bool:
    return callable(value) or isinstance(value, type(torch))


def with_tensors(value: Any, replacements: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> Any:
    """New containers and objects, in which the first tensor of each pair has become the second."""
    kept = {id(tensor): tensor for tensor in reachable_tensors(value)}
    return copy.deepcopy(value, kept | {id(old): new for old, new in replacements})
