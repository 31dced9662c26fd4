"""Call arguments as JSON: plain values stand for themselves, the rest are `{tag: content}`."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from opcov.calls import vmap_levels

CPU = torch.device("cpu")
# Stands for the backend's device while a model is traced on the CPU.
BACKEND = torch.device("cpu", 0)
# Stands for what a backend's tensor calls its device under vmap. That may be `meta`.
BATCHED = torch.device("cpu", 1)
_DEVICES = {BACKEND: "backend", BATCHED: "batched"}
# The real devices behind those two names. Any that is absent is the CPU.
Devices = Mapping[str, torch.device]

_CONSTANTS: dict[str, type] = {
    "dtype": torch.dtype,
    "layout": torch.layout,
    "memory_format": torch.memory_format,
}
_PYTHON_TYPES = {kind.__name__: kind for kind in (bool, int, float, complex)}
_SEQUENCES: dict[str, Callable[[list[Any]], Any]] = {
    "tuple": tuple,
    "size": torch.Size,
    "slice": lambda parts: slice(*parts),
    "batched": lambda parts: vmap_levels.wrap(*parts),
    "complex": lambda parts: complex(*parts),
}


class Unsupported(Exception):
    """A value that a trace cannot hold."""


def short_name(constant: object) -> str:
    return str(constant).removeprefix("torch.")


def constant(tag: str, name: str) -> Any:
    """The dtype, layout or memory format of that name."""
    found = vars(torch).get(name)
    if not isinstance(found, _CONSTANTS[tag]):
        raise Unsupported(f"torch {torch.__version__} has no {tag} {name!r}")
    return found


def encode(value: Any, slot_of: Callable[[torch.Tensor], int]) -> Any:
    def each(values: Any) -> list[Any]:
        return [encode(item, slot_of) for item in values]

    match value:
        case torch.Tensor():
            tensor, axes = vmap_levels.unwrap(value)
            plain = {"tensor": slot_of(tensor)}
            return {"batched": [plain, [list(pair) for pair in axes]]} if axes else plain
        case np.ndarray() if value.dtype.kind in "biufc":
            return {"numpy": slot_of(torch.from_numpy(value.copy()))}
        case np.generic():
            return encode(value.item(), slot_of)
        case np.dtype():
            return value.name
        case None | bool():
            return value
        case int():
            return int(value)
        case str():
            return str.__str__(value)
        case float():
            return value if math.isfinite(value) else {"float": repr(value)}
        case complex():
            return {"complex": each((value.real, value.imag))}
        case torch.Size():
            return {"size": list(value)}
        case tuple():
            return {"tuple": each(value)}
        case list() | range():
            return each(value)
        case slice():
            return {"slice": each((value.start, value.stop, value.step))}
        case torch.device():
            return {"device": _DEVICES.get(value, "cpu")}
        case torch.Generator():
            return {"generator": None}
        case type() if value in _PYTHON_TYPES.values():
            return {"type": value.__name__}
        case type() if value in torch._tensor_classes:
            return f"{value.__module__}.{value.__name__}"
    if value is Ellipsis:
        return {"ellipsis": None}
    for tag, kind in _CONSTANTS.items():
        if isinstance(value, kind):
            return {tag: short_name(value)}
    raise Unsupported(f"an argument of type {type(value).__name__} cannot be recorded")


def decode(encoded: Any, slots: Mapping[int, Any], devices: Devices, seed: int) -> Any:
    if isinstance(encoded, list):
        return [decode(item, slots, devices, seed) for item in encoded]
    if not isinstance(encoded, dict):
        return encoded
    ((tag, content),) = encoded.items()
    if tag in _SEQUENCES:
        return _SEQUENCES[tag](decode(content, slots, devices, seed))
    if tag in _CONSTANTS:
        return constant(tag, content)
    match tag:
        case "tensor":
            return slots[content]
        case "numpy":
            with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
                return slots[content].numpy()
        case "float":
            return float(content)
        case "device":
            return devices.get(content, CPU)
        case "generator":
            # A device with random streams of its own refuses the CPU's generator.
            device = devices.get("backend", CPU)
            own = device if device.type in ("cuda", "mps", "xpu") else CPU
            return torch.Generator(own).manual_seed(seed)
        case "type":
            return _PYTHON_TYPES[content]
        case "ellipsis":
            return Ellipsis
    raise Unsupported(f"unknown kind of argument {tag!r}")


def rewrite(encoded: Any, changes: Mapping[str, Callable[[Any], Any]]) -> Any:
    """Encoded arguments with the content under some tags changed."""
    if isinstance(encoded, list):
        return [rewrite(item, changes) for item in encoded]
    if isinstance(encoded, dict):
        return {
            tag: changes[tag](content) if tag in changes else rewrite(content, changes)
            for tag, content in encoded.items()
        }
    return encoded


def leaves(value: Any) -> Iterator[Any]:
    """What nested tuples, lists and dicts hold, in order."""
    if isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves(item)
    else:
        yield value


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, torch.Tensor)]


# What PyTorch raises for a call that it does not take, and opcov for one that it cannot express.
# Guesses at a call are tried under these. Any other exception is a fault of opcov's own.
REFUSALS = (
    RuntimeError,
    TypeError,
    ValueError,
    IndexError,
    ArithmeticError,
    AssertionError,
    Unsupported,
)
