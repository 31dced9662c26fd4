"""Running a recorded call."""

import contextlib
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import replace
from typing import Any

import torch

from opcov.calls.arguments import CPU, constant, decode, rewrite, tensors_in
from opcov.calls.operations import resolve
from opcov.records import Call


def invoke(call: Call, slots: Mapping[int, Any], device: torch.device, seed: int = 0) -> Any:
    """Make the call under whatever modes are on."""
    args = decode(call.args, slots, device, seed)
    kwargs = {key: decode(value, slots, device, seed) for key, value in call.kwargs.items()}
    return resolve(call.op)(*args, **kwargs)


def run_on_cpu(call: Call, slots: MutableMapping[int, Any], seed: int = 0) -> Any:
    """Make the call repeatably on the CPU, and put its outputs in their slots."""
    torch.default_generator.manual_seed(seed)
    with torch.no_grad(), _autocast(call):
        result = invoke(call, slots, CPU, seed)
    store(call, tensors_in(result), slots)
    return result


def _autocast(call: Call) -> contextlib.AbstractContextManager[Any]:
    if call.autocast is None:
        return contextlib.nullcontext()
    return torch.autocast("cpu", constant("dtype", call.autocast))


def store(call: Call, outputs: list[Any], slots: MutableMapping[int, Any]) -> None:
    """Fill the call's output slots. An in-place call's receiver keeps its slot."""
    for slot, output in zip(call.outputs, outputs, strict=False):
        if slot is not None:
            slots.setdefault(slot, output)


def with_arguments(call: Call, **changes: Callable[[Any], Any]) -> Call:
    """The call with the content under some argument tags changed."""
    kwargs = {key: rewrite(value, changes) for key, value in call.kwargs.items()}
    return replace(call, args=rewrite(call.args, changes), kwargs=kwargs)
