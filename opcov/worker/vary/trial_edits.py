"""Neighbours of a trial: smaller, or with one thing changed. The CPU decides which are valid."""

import contextlib
import inspect
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from opcov.calls import operations
from opcov.calls.arguments import Unsupported, encode
from opcov.records.cases import Call
from opcov.worker.trial import Trial

ABSENT = inspect.Parameter.empty


def resized(trial: Trial, axes: list[tuple[int, int]], size: int) -> Trial:
    """The trial with some (slot, axis) pairs cut, or repeated, to a size."""
    tensors = dict(trial.tensors)
    for slot, axis in axes:
        tensor = tensors[slot]
        if tensor.shape[axis] == 0:
            tensors[slot] = tensor.new_ones((*tensor.shape[:axis], size, *tensor.shape[axis + 1 :]))
        else:
            # Unlike indexing, these take every dtype.
            shape = [*tensor.shape[:axis], -(-size // tensor.shape[axis]), *tensor.shape[axis:]]
            longer = tensor.unsqueeze(axis).expand(shape).flatten(axis, axis + 1)
            tensors[slot] = longer.narrow(axis, 0, size).clone(
                memory_format=torch.contiguous_format
            )
    for slot, (other, axis) in _offsets(trial):
        ends, total = tensors[slot], tensors[other].shape[axis]
        if total != trial.tensors[other].shape[axis] or ends is not trial.tensors[slot]:
            tensors[slot] = (torch.arange(1, len(ends) + 1) * total // len(ends)).to(ends.dtype)
    return replace(trial, tensors=tensors)


def shrunk(trial: Trial, axes: list[tuple[int, int]], size: int) -> Trial:
    """As `resized`, with any lengths and indices into those axes cut to fit.

    Not every CPU kernel refuses those that are out of range, though a right lowering may.
    """
    smaller, offsets = resized(trial, axes, size), dict(_offsets(trial))
    old, tensors = (
        max(trial.tensors[slot].shape[axis] for slot, axis in axes),
        dict(smaller.tensors),
    )
    for slot, tensor in tensors.items():
        is_index = tensor.dtype in (torch.int32, torch.int64) and tensor.numel() > 0
        if is_index and slot not in offsets and any(other != slot for other, _ in axes):
            highest = int(trial.tensors[slot].max())
            if highest <= old:
                tensors[slot] = tensor.clamp(-size, size if highest == old else size - 1)
    return replace(smaller, tensors=tensors)


def _offsets(trial: Trial) -> Iterator[tuple[int, tuple[int, int]]]:
    """Each tensor of integers that rise to the size of an axis, and so cut it into groups."""
    for slot, ends in trial.tensors.items():
        is_list = ends.dtype in (torch.int32, torch.int64) and ends.dim() == 1 and len(ends) > 1
        if is_list and ends[0] >= 0 and (ends.diff() >= 0).all():
            for other, axis in axes_of(trial):
                if other != slot and trial.tensors[other].shape[axis] == ends[-1] > 0:
                    yield slot, (other, axis)
                    break


def axes_of(trial: Trial) -> list[tuple[int, int]]:
    return [(slot, axis) for slot, tensor in trial.tensors.items() for axis in range(tensor.dim())]


def axis_groups(trial: Trial) -> Iterator[list[tuple[int, int]]]:
    """Axes to resize together: all of one size, since they are often tied, then each alone."""
    axes = axes_of(trial)
    sizes = {pair: trial.tensors[pair[0]].shape[pair[1]] for pair in axes}
    for size in sorted(set(sizes.values()), reverse=True):
        group = [pair for pair in axes if sizes[pair] == size]
        yield group
        if 1 < len(group) <= 6:
            yield from ([pair] for pair in group)


def with_argument(call: Call, key: int | str, value: Any) -> Call:
    if isinstance(key, str):
        return replace(call, kwargs={**call.kwargs, key: value})
    return replace(call, args=[*call.args[:key], value, *call.args[key + 1 :]])


def other_arguments(trial: Trial, label: str) -> Iterator[tuple[str, Any, list[tuple[Any, Call]]]]:
    """For each plain argument: its name, its value, and calls with other values in its place."""
    call = trial.call
    defaults = parameters(call, label)
    names = list(defaults)
    rank = next((tensor.dim() for tensor in trial.tensors.values()), 1)
    given: list[tuple[int | str, Any]] = [*enumerate(call.args), *call.kwargs.items()]
    for key, value in given:
        if Call("", [value]).inputs:
            continue
        name = (
            key if isinstance(key, str) else names[key] if key < len(names) else f"argument {key}"
        )
        others = _other_values(value, rank if "dim" in name else 0)
        default = defaults.get(name, ABSENT)
        if default is not ABSENT:
            with contextlib.suppress(Unsupported):
                others.insert(0, encode(default, id))
        distinct = {repr(other): other for other in others if repr(other) != repr(value)}
        calls = [(other, with_argument(call, key, other)) for other in distinct.values()]
        if isinstance(key, str):
            kwargs = {other: kept for other, kept in call.kwargs.items() if other != key}
            calls.append((ABSENT, replace(call, kwargs=kwargs)))
        yield name, value, calls


def unused_flags(call: Call, label: str) -> dict[str, bool]:
    """The boolean parameters that the call leaves at their defaults."""
    rest = list(parameters(call, label).items())[len(call.args) :]
    wanted = {name: default for name, default in rest if isinstance(default, bool)}
    return {name: wanted[name] for name in wanted if name not in (*call.kwargs, "requires_grad")}


def _other_values(value: Any, rank: int) -> list[Any]:
    match value:
        case bool():
            return [not value]
        case int() if rank:
            return [value + rank if value < 0 else value - rank]
        case int():
            return [other for other in (1, 0) if other != value][:1]
        case float():
            return [float(round(value) or 1), 2.0][: 1 + (value == 1)]
        case [_, *_] if all(isinstance(item, int) for item in value):
            return [[item % rank for item in value]] if rank else [[item + 1 for item in value]]
        case {"tuple": [int(), *_] as items}:
            return [{"tuple": other} for other in _other_values(items, rank)]
    return []


def parameters(call: Call, label: str) -> dict[str, Any]:
    """The call's parameter names in order, with their defaults."""
    function: Any = operations.resolve(call.op)
    if inspect.isfunction(function) and function.__module__.startswith("torch"):
        signature = inspect.signature(function).parameters
        if "args" not in signature:
            return {name: parameter.default for name, parameter in signature.items()}
    schemas = [function._schema] if hasattr(function, "_schema") else []
    if not schemas and not label.startswith("torch."):
        with contextlib.suppress(operations.UnknownOperation):
            packet: Any = operations.resolve(label)
            schemas = [getattr(packet, name)._schema for name in packet.overloads()]
    for schema in schemas:
        positional = [p for p in schema.arguments if not p.kwarg_only]
        if len(positional) >= len(call.args) and call.kwargs.keys() <= {
            p.name for p in schema.arguments
        }:
            return {
                p.name: p.default_value if p.has_default_value() else ABSENT
                for p in schema.arguments
            }
    return {}
