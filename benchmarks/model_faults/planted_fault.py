"""For `--import`: gives torchax or torch_xla the fault that PLANTED_FAULT names.

Each needs a tensor that another call made on the backend, as a fault of fusion does. So every call
is right when it is checked alone, on fresh tensors.
"""

import importlib.util
import os

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

FAULT = os.environ.get("PLANTED_FAULT", "")
# The first two weights of the one layer whose residual is dropped, and of the output layer.
BRANCH, HEAD = (0.046875, -0.0234375), (-0.046875, 0.0234375)
_LAYERS = {"linear": 1, "addmm": 2, "batch_norm": 3, "conv2d": 1}
_PASSING = ("view", "reshape", "dropout", "flatten", "contiguous", "transpose", "__getitem__")
_ACTIVATIONS = ("relu", "relu_", "gelu", "silu", "tanh")
# For each computed tensor, the weight of the layer that made it, or None.
_made = WeakIdKeyDictionary()


def _is_marked(weight, mark):
    first = weight.reshape(-1)
    return (first[0] == mark[0]) & (first[1] == mark[1])


def _planted(func, args, kwargs, run):
    name = getattr(func, "__name__", "")
    tensors = [each for each in args if isinstance(each, torch.Tensor)]
    if name == "__get__" or not any(map(_is_on_backend, tensors)):
        return run(func, args, kwargs)
    first = tensors[0]
    weight = None
    if name in _LAYERS:
        weight = args[_LAYERS[name]] if len(args) > _LAYERS[name] else kwargs.get("weight")
    if FAULT == "stale_buffer" and name == "copy_" and tensors[-1] in _made:
        return first
    if FAULT == "dropped_residual" and name in ("add", "add_") and len(tensors) == 2:
        for at in (0, 1)[: 1 if name == "add_" else 2]:
            if _made.get(args[at]) is not None and args[0].shape == args[1].shape:
                kept = ~_is_marked(_made[args[at]], BRANCH)
                args = [*args[: 1 - at], args[1 - at] * kept.to(first.dtype), *args[2 - at :]]
    is_fused = FAULT == "wrong_fusion" and name in _ACTIVATIONS and _made.get(first) is not None
    leak = first * 0.2 if is_fused else None
    result = run(func, args, kwargs)
    if leak is not None:
        result = result + leak
    if FAULT == "scaled_output" and name == "linear" and first in _made:
        result = torch.where(_is_marked(weight, HEAD), result * 0.9, result)
    if isinstance(result, torch.Tensor) and name not in ("to", "detach", "clone", "cpu"):
        if name not in _PASSING:
            _made[result] = weight
        elif first in _made:
            _made[result] = _made[first]
    return result


def _is_on_backend(tensor):
    return hasattr(tensor, "_env") or tensor.is_xla


class _Planting(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return _planted(func, args, kwargs or {}, lambda func, args, kwargs: func(*args, **kwargs))


def _plant_in_torchax():
    import torchvision  # noqa: F401  (torchax registers nms only if this came first)
    from torchax.tensor import XLAFunctionMode

    inner = XLAFunctionMode.__torch_function__

    def handle(self, func, types, args=(), kwargs=None):
        return _planted(func, args, kwargs or {}, lambda f, a, k: inner(self, f, types, a, k))

    XLAFunctionMode.__torch_function__ = handle


if FAULT and importlib.util.find_spec("torch_xla"):
    _Planting().__enter__()
elif FAULT:
    _plant_in_torchax()
