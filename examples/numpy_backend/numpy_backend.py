"""A very small backend that computes with NumPy, and the adapter that lets opcov check it.

pip install examples/numpy_backend
opcov check my_model.py --backend numpy --mode eager
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from opcov.backends.base import Adapter

__version__ = "0.1.0"

LOWERINGS: dict[str, Callable[..., Any]] = {
    "aten.add.Tensor": lambda x, y, alpha=1: x + alpha * y,
    "aten.addmm.default": lambda bias, x, y: bias + x @ y,
    "aten.detach.default": lambda x: x,
    "aten.mm.default": np.matmul,
    "aten.mul.Tensor": np.multiply,
    "aten.relu.default": lambda x: np.maximum(x, 0),
    "aten.t.default": np.transpose,
    "aten.tanh.default": np.tanh,
}


class NoLowering(NotImplementedError):
    pass


class NumpyTensor(torch.Tensor):
    array: np.ndarray

    def __new__(cls, array: np.ndarray) -> "NumpyTensor":
        dtype = torch.from_numpy(np.empty(0, array.dtype)).dtype
        tensor = torch.Tensor._make_wrapper_subclass(cls, array.shape, dtype=dtype)
        tensor.array = array
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if str(op) not in LOWERINGS:
            raise NoLowering(str(op))
        args, kwargs = tree_map_only(cls, lambda tensor: tensor.array, (args, kwargs or {}))
        return cls(np.asarray(LOWERINGS[str(op)](*args, **kwargs)))


class NumpyAdapter(Adapter):
    def start(self) -> None:
        self.package = sys.modules[__name__]
        self.libraries = [torch, np]
        self.device, self.platform, self.precision = torch.device("cpu"), "cpu", "highest"

    def upload(self, tensor: torch.Tensor) -> torch.Tensor:
        return NumpyTensor(tensor.detach().numpy().copy())

    def owns(self, tensor: torch.Tensor) -> bool:
        return isinstance(tensor, NumpyTensor)

    def download(self, tensors: Sequence[Any]) -> list[torch.Tensor]:
        return [torch.from_numpy(tensor.array.copy()) for tensor in tensors]

    def missing_op(self, error: BaseException) -> str | None:
        return str(error) if isinstance(error, NoLowering) else None
