"""Tracing a large untrained model without paying for its weights or for its repeated layers."""

import math
import mmap
import random
import tempfile
from collections.abc import Callable
from typing import IO, Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from opcov.calls.arguments import leaves, tensors_in

_BLOCK = 1 << 22
# Multiply-adds from which a call is worth remembering.
_HEAVY = 10**8
_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm")
# Weights of at least so many elements are mapped from a file, and not initialised.
_LARGE = 1 << 20
_FILLS = ("normal_", "uniform_", "kaiming_uniform_", "trunc_normal_")
_SHAPING = ("erfinv_", "mul_", "add_", "clamp_")
# From a tensor and the spread that its values are to have, to a mapped one like it.
Mapped = Callable[[torch.Tensor, float], torch.Tensor]
_mapped: Any = WeakIdKeyDictionary()


def is_mapped(tensor: torch.Tensor) -> bool:
    return bool(_mapped) and tensor.untyped_storage() in _mapped


class RandomFiles:
    """Random tensors that are private mappings of a few files, and so take no memory each."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._files: dict[tuple[float, torch.dtype], IO[bytes]] = {}
        self._random = random.Random(0)

    def tensor(self, shape: torch.Size, dtype: torch.dtype, spread: float) -> torch.Tensor:
        spread = 2.0 ** round(math.log2(spread))
        if (spread, dtype) not in self._files:
            self._files[spread, dtype] = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
        file = self._files[spread, dtype]
        start = 64 * self._random.randrange(1 << 12)
        length = start + shape.numel() * dtype.itemsize
        if file.tell() < length:
            # A prime length keeps rows from repeating.
            block = (torch.randn(_BLOCK - 3) * spread).to(dtype).view(torch.uint8).numpy()
            while file.tell() < length:
                file.write(block.data)
            file.flush()
        memory = mmap.mmap(file.fileno(), length, access=mmap.ACCESS_COPY)
        tensor = torch.frombuffer(memory, dtype=dtype, offset=start).view(shape)
        _mapped[tensor.untyped_storage()] = None
        return tensor


def _is_large(tensor: Any) -> bool:
    is_dense = isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided
    return is_dense and tensor.is_floating_point() and tensor.dim() > 1 and tensor.numel() >= _LARGE


class Unfilled(TorchFunctionMode):
    """Skips the initialisation and casting of large parameters, which would touch their memory."""

    def __init__(self, mapped: Mapped) -> None:
        super().__init__()
        self._mapped = mapped

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name, target = getattr(func, "__name__", ""), args[0] if args else kwargs.get("tensor")
        if func is torch.empty:
            # Some models leave small weights as they find them, to be loaded later.
            made = func(*args, **kwargs)
            return made if made.numel() >= _LARGE else made.zero_()
        if not _is_large(target) or target.device.type != "cpu":
            return func(*args, **kwargs)
        if name in _FILLS and isinstance(target, torch.nn.Parameter) and not is_mapped(target):
            target.data = self._mapped(target, 1 / math.sqrt(target[0].numel()))
        if is_mapped(target):
            if name in (*_FILLS, *_SHAPING):
                return target
            dtypes = [v for v in (*args, *kwargs.values()) if isinstance(v, torch.dtype)]
            if name == "to":
                if dtypes in ([], [target.dtype]):
                    return target
                like = torch.empty(target.shape, dtype=dtypes[0], device="meta")
                return self._mapped(like, 1 / math.sqrt(target[0].numel()))
        return func(*args, **kwargs)


def fill(module: torch.nn.Module, mapped: Mapped) -> None:
    """Give values to the large weights whose initialisation was skipped."""
    for tensor in module.parameters():
        if _is_large(tensor) and not is_mapped(tensor):
            tensor.data = mapped(tensor, 1 / math.sqrt(tensor[0].numel()))


class Repeats(TorchDispatchMode):
    """Gives a heavy call the result of the first one like it. Only the shapes are then exact."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self._results: dict[str, Any] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if types or _work(func.__name__.partition(".")[0], args) < _HEAVY:
            return func(*args, **kwargs)
        given = [leaf for leaf in leaves((args, kwargs)) if not callable(leaf)]
        described = tree_map_only(torch.Tensor, lambda t: (t.shape, t.stride(), t.dtype), given)
        key = f"{func} {described}"
        if key not in self._results:
            self._results[key] = func(*args, **kwargs)
        return tree_map_only(torch.Tensor, torch.clone, self._results[key])


class Unsaved(Repeats):
    """Also keeps no activations for a backward pass, which recording does not run."""

    def __enter__(self) -> "Unsaved":
        self._hooks = torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda none: none)
        self._hooks.__enter__()
        return super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        self._hooks.__exit__(*exception)


def _work(name: str, args: Any) -> int:
    if name in _PRODUCTS:
        left, right = tensors_in(args)[-2:]
        return left.numel() * right.shape[-1]
    if name == "convolution":
        return args[0].numel() // max(args[0].shape[1], 1) * args[1].numel()
    if name in ("_scaled_dot_product_flash_attention_for_cpu", "flex_attention"):
        return args[0].numel() * args[1].shape[-2]
    return 0
