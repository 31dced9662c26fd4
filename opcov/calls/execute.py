"""Running a recorded call."""

import contextlib
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import replace
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from opcov.calls import gradients, vmap_levels
from opcov.calls.arguments import Devices, constant, decode, rewrite, tensors_in
from opcov.calls.dispatch_log import OpLog
from opcov.calls.operations import resolve
from opcov.records.cases import Call


def invoke(call: Call, slots: Mapping[int, Any], devices: Devices, seed: int = 0) -> Any:
    """Make the call under whatever modes are on."""
    with vmap_levels.under(call.vmap):
        args = decode(call.args, slots, devices, seed)
        kwargs = {key: decode(value, slots, devices, seed) for key, value in call.kwargs.items()}
        if call.policy:
            args, kwargs = _cast_floats((args, kwargs), constant("dtype", call.policy))
        if call.off_cpu and _is_accelerator(devices.get("backend")):
            args, kwargs = _cast_floats((args, kwargs), constant("dtype", call.off_cpu))
            return resolve(call.op)(*args, **kwargs).float()
        result = resolve(call.op)(*args, **kwargs)
        if call.vmap and torch.compiler.is_compiling():
            return tree_map_only(torch.Tensor, lambda t: vmap_levels.beneath(t, call.vmap), result)
    if call.vmap:
        return tree_map_only(torch.Tensor, lambda tensor: vmap_levels.unwrap(tensor)[0], result)
    return result


def _is_accelerator(device: Any) -> bool:
    """Libraries give Apple's GPUs the CPU's branch."""
    return device is not None and torch.device(device).type not in ("cpu", "meta", "mps")


def _cast_floats(values: Any, dtype: torch.dtype) -> Any:
    def cast(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(dtype) if tensor.is_floating_point() and tensor.itemsize < 8 else tensor

    return tree_map_only(torch.Tensor, cast, values)


def as_function(call: Call, run: Callable[[dict[int, Any]], Any]) -> gradients.Function:
    """The call as a function from its inputs, in order, to what gets a cotangent."""

    def function(*tensors: torch.Tensor) -> list[torch.Tensor]:
        with torch.set_grad_enabled(call.grad == "on"):
            returned = run(dict(zip(call.inputs, tensors, strict=True)))
        return gradients.differentiated(call, tensors_in(returned), tensors[0])

    return function


def run_on_cpu(
    call: Call,
    slots: MutableMapping[int, Any],
    seed: int = 0,
    log: contextlib.AbstractContextManager[Any] | None = None,
) -> Any:
    """Make the call repeatably on the CPU, and put its outputs in their slots."""
    torch.default_generator.manual_seed(seed)

    def run(given: Mapping[int, Any]) -> Any:
        with cpu_autocast(call), log or OpLog():
            return invoke(call, given, {}, seed)

    if call.vjp:
        tensors, wrt = [slots[slot] for slot in call.inputs], list(map(call.inputs.index, call.wrt))
        cotangent = gradients.cotangent_for(call)
        return gradients.by_autograd(as_function(call, run), tensors, wrt, cotangent)
    with torch.no_grad():
        result = run(slots)
    store(call, tensors_in(result), slots)
    return result


def cpu_autocast(call: Call) -> contextlib.AbstractContextManager[Any]:
    if call.autocast is None or call.policy:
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
