"""Indexing and slices on torchax, as PyTorch has them. This goes into workaround.py."""

import functools
from collections.abc import Callable
from typing import Any

import torch


def mend_indexing(torchax: Any) -> None:
    """Hand JAX only the indices that it takes, and give a slice the methods of a tensor."""
    env, tensor_class, view_class = torchax.default_env(), torchax.tensor.Tensor, torchax.view.View
    getitem = env._ops[torch.Tensor.__getitem__]
    read, write = getitem.func, tensor_class.__setitem__

    def on_device(value: Any) -> Any:
        if isinstance(value, view_class):
            return value.torch()
        return env.to_xla(value) if isinstance(value, torch.Tensor) else value

    def plain(index: Any) -> Any:
        if isinstance(index, tuple):
            return tuple(map(plain, index))
        if isinstance(index, slice):
            bounds = map(on_device, (index.start, index.stop, index.step))
            return slice(*(b.jax().item() if isinstance(b, tensor_class) else b for b in bounds))
        if isinstance(index, list) and all(isinstance(each, int) for each in index):
            return on_device(torch.tensor(index, dtype=None if index else torch.int64))
        return tuple(map(plain, index)) if isinstance(index, list) else on_device(index)

    def get(tensor: Any, index: Any) -> Any:
        index = plain(index)
        parts = index if isinstance(index, tuple) else (index,)
        copies = any(isinstance(part, torch.Tensor) for part in parts)
        return read(on_device(tensor) if copies else tensor, index)

    def put(tensor: Any, index: Any, value: Any) -> None:
        whole = on_device(tensor)
        write(whole, plain(index), on_device(value))
        if whole is not tensor:
            tensor.update(whole)

    def of_its_values(method: Callable[..., Any]) -> Callable[..., Any]:
        return functools.wraps(method)(lambda view, *args: method(view.torch(), *args))

    env.override_op_definition(torch.Tensor.__getitem__, get, is_view_op=True)
    tensor_class.__setitem__ = view_class.__setitem__ = put
    for name in ("tolist", "numpy"):
        setattr(view_class, name, of_its_values(getattr(tensor_class, name)))
