"""Running a recorded call."""

import contextlib
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import replace
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from opcov.calls import batching
from opcov.calls.arguments import Devices, constant, decode, rewrite, tensors_in
from opcov.calls.operations import resolve
from opcov.calls.oplog import OpLog
from opcov.records import Call


def invoke(call: Call, slots: Mapping[int, Any], devices: Devices, seed: int = 0) -> Any:
    """Make the call under whatever modes are on."""
    with batching.under(call.vmap):
        args = decode(call.args, slots, devices, seed)
        kwargs = {key: decode(value, slots, devices, seed) for key, value in call.kwargs.items()}
        result = resolve(call.op)(*args, **kwargs)
    if call.vmap:
        return tree_map_only(torch.Tensor, lambda tensor: batching.unwrap(tensor)[0], result)
    return result


def run_on_cpu(
    call: Call, slots: MutableMapping[int, Any], seed: int = 0, log: OpLog | None = None
) -> Any:
    """Make the call repeatably on the CPU, and put its outputs in their slots."""
    torch.default_generator.manual_seed(seed)
    with torch.no_grad(), _autocast(call), log or OpLog():
        result = invoke(call, slots, {}, seed)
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


def copy_call(target: int, source: int) -> Call:
    return Call("torch.Tensor.copy_", [{"tensor": target}, {"tensor": source}])


def with_arguments(call: Call, **changes: Callable[[Any], Any]) -> Call:
    """The call with the content under some argument tags changed."""
    kwargs = {key: rewrite(value, changes) for key, value in call.kwargs.items()}
    return replace(call, args=rewrite(call.args, changes), kwargs=kwargs)
