"""Calls and tensors as Python source. Text from a trace enters only through `repr`."""

import keyword
import math
from typing import Any

import torch

from opcov.calls import input_values, operations
from opcov.calls.arguments import Unsupported, constant
from opcov.records.cases import Call
from opcov.records.op_names import base_name

_SHORT, _MAX_LITERAL = 8, 20_000
# Stateless values that are short to write: the source of each, and what it evaluates to.
PATTERNS = {
    "torch.arange({start}, {stop}).sin()": lambda steps: steps.sin(),
    "torch.arange({start}, {stop}).sin().add(1.5)": lambda steps: steps.sin().add(1.5),
}


# The same for integers and booleans.
WHOLE_PATTERNS = {
    "torch.arange({start}, {stop}).remainder(3)": lambda steps: steps.remainder(3),
    "torch.arange({start}, {stop}).mul(0)": lambda steps: steps.mul(0),
}


def patterned(pattern: str, slot: int, like: torch.Tensor) -> tuple[torch.Tensor, str]:
    """A tensor of the same shape and dtype that follows a pattern, and its source."""
    start, stop = 10 * slot, 10 * slot + like.numel()
    tensor = (
        (PATTERNS | WHOLE_PATTERNS)[pattern](torch.arange(start, stop))
        .reshape(like.shape)
        .to(like.dtype)
    )
    cast = "" if like.dtype == torch.float32 else f".to({like.dtype})"
    return tensor, f"{pattern.format(start=start, stop=stop)}.reshape({list(like.shape)}){cast}"


def literal(tensor: torch.Tensor) -> str:
    if tensor.numel() > _SHORT and (tensor == (first := tensor.flatten()[0])).all():
        return f"torch.full({list(tensor.shape)}, {_number(first.item())}, dtype={tensor.dtype})"
    if tensor.numel() > _MAX_LITERAL:
        raise Unsupported(f"it needs {tensor.numel():,} exact input values")
    if tensor.numel() == 0:
        return f"torch.zeros({list(tensor.shape)}, dtype={tensor.dtype})"
    if tensor.dim() > 1 and input_values.is_dense(tensor) and not tensor.is_contiguous():
        order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
        back = [order.index(axis) for axis in range(tensor.dim())]
        return f"{literal(tensor.permute(order))}.permute({back})"
    # NumPy prints the fewest digits that give the same float32.
    values = tensor.flatten()
    is_single = tensor.dtype == torch.float32
    numbers = [float(str(v)) for v in values.numpy()] if is_single else values.tolist()
    is_default = tensor.dtype in (torch.float32, torch.int64, torch.bool)
    dtype = "" if is_default else f", dtype={tensor.dtype}"
    shape = "" if tensor.dim() == 1 else f".reshape({list(tensor.shape)})"
    return f"torch.tensor([{', '.join(map(_number, numbers))}]{dtype}){shape}"


def _number(value: Any) -> str:
    if isinstance(value, complex):
        return f"complex({_number(value.real)}, {_number(value.imag)})"
    if isinstance(value, float) and not math.isfinite(value):
        return repr(value).replace("inf", "torch.inf").replace("nan", "torch.nan")
    return repr(value)


def variable(slot: int) -> str:
    return f"x{int(slot)}"


def argument(encoded: Any) -> str:
    if isinstance(encoded, list):
        return f"[{', '.join(map(argument, encoded))}]"
    if not isinstance(encoded, dict):
        return repr(encoded)
    ((tag, content),) = encoded.items()
    match tag:
        case "tensor":
            return variable(content)
        case "numpy":
            return f"{variable(content)}.numpy()"
        case "tuple":
            return f"({', '.join(map(argument, content))}{',' * (len(content) == 1)})"
        case "size":
            return f"torch.Size({argument(content)})"
        case "slice" | "complex":
            return f"{tag}({', '.join(map(argument, content))})"
        case "float":
            return _number(float(content))
        case "dtype" | "layout" | "memory_format":
            return str(constant(tag, content))
        case "device":
            return "torch.device(device)" if content == "backend" else "'cpu'"
        case "generator":
            return "torch.Generator()"
        case "type" if content in ("bool", "int", "float", "complex"):
            return content
        case "ellipsis":
            return "..."
    raise Unsupported("it is made under vmap")


def expression(call: Call) -> str:
    """The call as an expression."""
    operations.resolve(call.op)
    if call.vmap:
        raise Unsupported("it is made under vmap")
    if not all(key.isidentifier() and not keyword.iskeyword(key) for key in call.kwargs):
        raise Unsupported("one of its keywords is not a Python name")
    parts = [*map(argument, call.args), *(f"{k}={argument(v)}" for k, v in call.kwargs.items())]
    if call.op == operations.GET_ITEM:
        return f"{parts[0]}[{parts[1]}]"
    if call.op == operations.SET_DATA:
        return f"setattr({parts[0]}, 'data', {parts[1]})"
    if call.op.startswith("torch.Tensor."):
        name = base_name(call.op)
        is_method = callable(getattr(torch.Tensor, name))
        return f"{parts[0]}.{name}" + (f"({', '.join(parts[1:])})" if is_method else "")
    return f"{'' if call.op.startswith('torch.') else 'torch.ops.'}{call.op}({', '.join(parts)})"
