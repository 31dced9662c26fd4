"""Calling a key of a backend's table directly, since torch's own functions do not reach them all.

An override may stand in front of a lowering, and only exported graphs call a composite op.
"""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from opcov.calls import operations
from opcov.calls.arguments import BACKEND, REFUSALS, Unsupported, decode, encode, tensors_in
from opcov.calls.dispatch_log import OpLog
from opcov.records.cases import Call
from opcov.worker.fatal_inputs import is_fatal
from opcov.worker.trial import Trial

_SHAPES = ((3, 4), (4, 4), (4,), (2, 4, 4), (2, 4, 4, 4), (1, 2, 4, 4, 4))
_VALUES: dict[str, list[Any]] = {
    "int": [1, 0, 2],
    "float": [0.5],
    "number": [2, 0.5],
    "bool": [False],
    "str": ["sum"],
    "List[int]": [[2, 2], [1], [2, 2, 2], [4, 3], [1, 0]],
}
_TRIES = 60


def overloads(key: str) -> list[Any]:
    """The overloads that a key stands for. A torch function has none."""
    with contextlib.suppress(operations.UnknownOperation):
        found: Any = operations.resolve(key)
        if isinstance(found, torch._ops.OpOverloadPacket):
            each = (getattr(found, name) for name in found.overloads())
            real = [op for op in each if torch._C._dispatch_has_kernel(op.name())]
            return [op for op in real if not any(p.is_out for p in op._schema.arguments)]
        return [found] if isinstance(found, torch._ops.OpOverload) else []
    return []


def respelled(trial: Trial, key: str) -> Iterator[Trial]:
    """Calls of the key on the trial's arguments, or on those that PyTorch hands on to it."""
    slots, call, ops = trial.on_cpu(), trial.call, overloads(key)
    args = decode(call.args, slots, {"backend": BACKEND}, 0)
    kwargs = {k: decode(v, slots, {"backend": BACKEND}, 0) for k, v in call.kwargs.items()}
    if not ops:
        with contextlib.suppress(Unsupported):
            yield _trial(key, args, kwargs)
        return
    for dispatch in _dispatches(trial, differentiate="backward" in key):
        if dispatch.op in ops:
            with contextlib.suppress(*REFUSALS, operations.UnknownOperation):
                yield _by_name(dispatch.op, dispatch.arguments)
            return
    for op in ops:
        with contextlib.suppress(*REFUSALS, operations.UnknownOperation):
            positional = [p.name for p in op._schema.arguments if not p.kwarg_only]
            if len(args) <= len(positional):
                yield _by_name(op, dict(zip(positional, args, strict=False)) | kwargs)


def _dispatches(trial: Trial, differentiate: bool) -> Sequence[Any]:
    slots, call, log = trial.on_cpu(), trial.call, OpLog()
    for tensor in slots.values() if differentiate else ():
        tensor.requires_grad_(tensor.is_floating_point() and tensor.is_leaf)
    with contextlib.suppress(*REFUSALS, operations.UnknownOperation), log:
        kwargs = {key: decode(value, slots, {}, 0) for key, value in call.kwargs.items()}
        result = operations.resolve(call.op)(*decode(call.args, slots, {}, 0), **kwargs)
        if differentiate:
            tensors_in(result)[0].sin().sum().backward()
    return log.dispatches


def invented(op: Any) -> Iterator[Trial]:
    """The first call that PyTorch takes, in each of three dtypes, of a few plain guesses."""
    required = [p for p in op._schema.arguments if not (p.has_default_value() or p.is_out)]
    for dtype in (torch.float32, torch.int64, torch.bool):
        guesses = (
            dict(zip((p.name for p in required), values, strict=True))
            for shape in _SHAPES
            for values in itertools.islice(
                itertools.product(*(_guesses(p, shape, dtype) for p in required)), _TRIES
            )
        )
        for arguments in guesses:
            with contextlib.suppress(*REFUSALS, operations.UnknownOperation):
                yield _by_name(op, arguments)
                break


def _guesses(parameter: Any, shape: tuple[int, ...], dtype: torch.dtype) -> list[Any]:
    def tensor(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        values = torch.randn(shape) * 2
        return (values > 0) if dtype == torch.bool else values.to(dtype)

    kind = str(parameter.type)
    if kind == "Tensor" and parameter.name in ("index", "indices"):
        return [torch.tensor([1, 0]), torch.randint(2, shape)]
    if kind == "Tensor":
        own = torch.bool if parameter.name in ("mask", "condition") else dtype
        full, row = tensor(shape, own), tensor(shape[1:2], own)
        return [full, row if own == torch.bool else row.abs()]
    if kind == "List[Optional[Tensor]]":
        return [[torch.tensor([1, 0])]]
    if kind == "List[Tensor]":
        return [[tensor(shape, dtype), tensor(shape, dtype)]]
    return [None] if kind.startswith("Optional") else _VALUES.get(kind, [])


def _by_name(op: Any, given: dict[str, Any]) -> Trial:
    """The call in the form that the dispatcher gives it. This raises if PyTorch refuses it."""
    parameters = op._schema.arguments
    if given.keys() - {p.name for p in parameters}:
        raise TypeError("an unknown keyword")
    if any(not (p.name in given or p.has_default_value() or p.is_out) for p in parameters):
        raise TypeError("an argument is missing")
    args, kwargs, kept = [], dict[str, Any](), 0
    for p in (p for p in parameters if not p.is_out):
        value = given[p.name] if p.name in given or not p.has_default_value() else p.default_value
        if "List[int]" in str(p.type) and value is not None:
            value = [value] * (p.N or 1) if isinstance(value, int) else list(value)
        is_default = p.has_default_value() and repr(value) == repr(p.default_value)
        if p.name == "device" and (value is not None or not tensors_in(given)):
            kwargs["device"] = BACKEND
        elif not p.kwarg_only:
            args.append(value)
            kept = kept if is_default else len(args)
        elif not is_default and p.name not in ("layout", "pin_memory"):
            kwargs[p.name] = value
    for p in (p for p in parameters if p.is_out):
        kwargs[p.name] = torch.zeros_like(tensors_in(op.overloadpacket(*args, **kwargs))[0])
    trial = _trial(str(op), args[:kept], kwargs)
    if is_fatal(trial.run):
        raise RuntimeError("PyTorch dies of it")
    trial.run()
    return trial


def _trial(op: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Trial:
    tensors: dict[int, torch.Tensor] = {}

    def slot_of(tensor: torch.Tensor) -> int:
        tensors[len(tensors)] = tensor.detach().clone(memory_format=torch.contiguous_format)
        return len(tensors) - 1

    encoded = encode(list(args), slot_of)
    return Trial(Call(op, encoded, {k: encode(v, slot_of) for k, v in kwargs.items()}), tensors)
