"""The allow-list that stands between a name in a trace and a callable."""

import functools
import importlib
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from opcov.records.op_groups import FILLS
from opcov.records.op_names import base_name

_LIST = Path(__file__).with_name("operations.txt").read_text(encoding="ascii")
_NAMES = frozenset(_LIST.partition("\n")[2].split())
# Namespaces outside aten: the module that registers each, and its ops.
_LIBRARIES = {
    "torchvision": (
        "torchvision",
        "nms roi_align roi_pool ps_roi_align ps_roi_pool deform_conv2d",
    ),
    "torchaudio": ("torchaudio", "_lfilter_core_loop _overdrive_core_loop forced_align"),
    # What a mixture of experts is exported with.
    "transformers": ("transformers.integrations.moe", "grouped_mm_fallback"),
    "quantized_decomposed": (
        "torch.ao.quantization.fx._decomposed",
        "choose_qparams quantize_per_tensor dequantize_per_tensor quantize_per_channel "
        "dequantize_per_channel quantize_per_token dequantize_per_token",
    ),
}
_METHOD = "torch.Tensor"
# Where one function has several names, the first namespace gives the one that is recorded.
_NAMESPACES: dict[str, Any] = {
    _METHOD: torch.Tensor,
    "torch": torch,
    "torch.nn.functional": torch.nn.functional,
    "torch.linalg": torch.linalg,
    "torch.fft": torch.fft,
    "torch.special": torch.special,
    "torch.nn.init": torch.nn.init,
    "torch._C._nn": torch._C._nn,
}
SET_DATA = "torch.Tensor.data.__set__"
GET_ITEM = "torch.Tensor.__getitem__"
SET_ITEM = "torch.Tensor.__setitem__"
# Their second result, the sequence lengths, is on the CPU wherever the data is.
HOST_LENGTHS = ("_pack_padded_sequence", "_pad_packed_sequence")
# Calls that write to their receiver without reading it.
OVERWRITES = ("copy_", "fill_", "zero_", "__setitem__")


class UnknownOperation(Exception):
    pass


@functools.cache
def resolve(name: str) -> Callable[..., Any]:
    """The callable for a recorded name."""
    if name == SET_DATA:
        return lambda receiver, value: setattr(receiver, "data", value)
    namespace, _, base = name.rpartition(".")
    if namespace not in _NAMESPACES:
        return _resolve_operator(name)
    if base not in _NAMES:
        raise UnknownOperation(f"{name} is not among the tensor operations that opcov may run")
    found = getattr(_NAMESPACES[namespace], base, None)
    # Backends override methods and properties on their tensor class, so ask the receiver.
    if namespace == _METHOD and inspect.isgetsetdescriptor(found):
        return lambda receiver: getattr(receiver, base)
    if not inspect.isroutine(found):
        raise UnknownOperation(f"torch {torch.__version__} has no {name}")
    if namespace == _METHOD:
        return lambda receiver, /, *args, **kwargs: getattr(receiver, base)(*args, **kwargs)
    return found


def _resolve_operator(name: str) -> Callable[..., Any]:
    namespace, _, rest = name.partition(".")
    base, _, overload = rest.partition(".")
    library, listed = _LIBRARIES.get(namespace, ("torch", ""))
    if base not in (_NAMES if namespace == "aten" else listed.split()):
        raise UnknownOperation(f"{name} is not among the tensor operations that opcov may run")
    try:
        importlib.import_module(library)
    except (ImportError, RuntimeError) as error:
        raise UnknownOperation(f"{name} needs {library} beside the backend") from error
    packet: Any = getattr(getattr(torch.ops, namespace), base, None)
    if packet is None or (overload and overload not in packet.overloads()):
        raise UnknownOperation(f"torch {torch.__version__} has no {name}")
    return getattr(packet, overload) if overload else packet


def loaded_libraries() -> tuple[str, ...]:
    return tuple(module for module, _ in _LIBRARIES.values() if module in sys.modules)


def library_of(name: str) -> str | None:
    """The module that must be imported for an op outside aten."""
    return _LIBRARIES.get(name.partition(".")[0], (None,))[0]


@functools.cache
def takes_values(name: str) -> bool:
    """Whether the numbers among an op's arguments are operands, and not sizes or indices."""
    base = base_name(name)
    packets = (getattr(torch.ops.aten, each, None) for each in (base, base.strip("_")))
    found = (each for each in packets if isinstance(each, torch._ops.OpOverloadPacket))
    overloads = [getattr(packet, overload) for packet in found for overload in packet.overloads()]
    return name in FILLS or any(torch.Tag.pointwise in overload.tags for overload in overloads)


@functools.cache
def _names_by_function() -> dict[Any, str]:
    names: dict[Any, str] = {}
    for namespace, owner in _NAMESPACES.items():
        for base in sorted(_NAMES):
            found = getattr(owner, base, None)
            own_name = getattr(found, "__name__", None) == base
            if inspect.isgetsetdescriptor(found):
                names[found.__get__] = f"{namespace}.{base}"
            elif inspect.isroutine(found):
                known = names.get(found)
                if known is None or (own_name and not known.endswith(f".{base}")):
                    names[found] = f"{namespace}.{base}"
    names[inspect.getattr_static(torch.Tensor, "data").__set__] = SET_DATA
    return names


def name_of(function: Any) -> str:
    """The name to record for a function. Unlisted functions get one that does not resolve."""
    if isinstance(function, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return str(function)
    listed = _names_by_function().get(function)
    return listed or torch.overrides.resolve_name(function) or _unlisted_name(function)


def _unlisted_name(function: Any) -> str:
    module = getattr(function, "__module__", None) or "torch"
    return f"{module}.{getattr(function, '__name__', type(function).__name__)}"
