"""A call in other dtypes, in mixed ones, and under autocast. The CPU says which are valid."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from opcov.calls import python_source
from opcov.worker.trial import Trial, converted, is_inexact

_ALL = (
    *("float16", "bfloat16", "float32", "float64", "complex64", "bool"),
    *("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32"),
)
# For the first tensor, and for the others.
_MIXED = (
    *((name, "float32") for name in ("float16", "bfloat16", "int64", "uint8", "bool", "complex64")),
    *(("float32", name) for name in ("float16", "int64", "bool", "complex64")),
    *(("float16", "bfloat16"), ("int8", "uint8"), ("int16", "int64"), ("bool", "int32")),
)


def others(trial: Trial, named: Sequence[str]) -> Iterator[tuple[str, Trial]]:
    """`named` are further dtypes to try, of which this torch may lack some."""
    own = {slot: t for slot, t in trial.tensors.items() if slot not in trial.host}
    # Beside floats, other tensors are indices or masks.
    data = [slot for slot, tensor in own.items() if is_inexact(tensor)] or list(own)
    if not data or any(own[slot].is_complex() for slot in data):
        return
    named = [name for name in named if isinstance(getattr(torch, name, None), torch.dtype)]
    for name in dict.fromkeys((*named, *_ALL)):
        if any(own[slot].dtype != getattr(torch, name) for slot in data):
            yield name, _cast(trial, dict.fromkeys(data, name))
    beside = [pair for name in named for pair in ((name, "float32"), ("float32", name))]
    for first, rest in dict.fromkeys((*beside, *_MIXED)) if len(data) > 1 else ():
        text = f"{python_source.variable(data[0])} in {first} beside {rest}"
        yield text, _cast(trial, dict.fromkeys(data, rest) | {data[0]: first})
    if masks := [slot for slot in own if slot not in data and own[slot].dtype == torch.bool]:
        yield "uint8 masks", _cast(trial, dict.fromkeys(masks, "uint8"))
    if indices := [slot for slot in own if slot != data[0] and own[slot].dtype == torch.int64]:
        narrow = {slot: own[slot].int() for slot in indices}
        yield "int32 indices", replace(trial, tensors={**trial.tensors, **narrow})


def under_autocast(trial: Trial) -> Iterator[tuple[str, Trial]]:
    floats = [slot for slot, tensor in trial.tensors.items() if tensor.is_floating_point()]
    if floats:
        lowered = replace(trial, call=replace(trial.call, autocast="bfloat16"))
        yield "autocast", lowered
        yield "autocast of bfloat16", _cast(lowered, dict.fromkeys(floats, "bfloat16"))
        yield "autocast of mixed dtypes", _cast(lowered, {floats[0]: "bfloat16"})


def _cast(trial: Trial, names: dict[int, str]) -> Trial:
    cast = {slot: _in(trial.tensors[slot], getattr(torch, name)) for slot, name in names.items()}
    return replace(trial, tensors={**trial.tensors, **cast})


def _in(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if dtype.is_complex:
        real = tensor.float()
        return torch.complex(real, real.flatten().flip(0).view(real.shape) / 2).to(dtype)
    if dtype == torch.bool or dtype.is_floating_point:
        return converted(tensor.double(), dtype)
    whole = converted(tensor.double(), torch.int64) if is_inexact(tensor) else tensor.long()
    return (whole if dtype.is_signed else whole.abs()).to(dtype)
