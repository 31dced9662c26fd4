"""What a call has in common on every device, by which a live run knows a recorded one."""

from collections.abc import Mapping
from typing import Any

import torch

from opcov.records.op_names import base_name


def signature(name: str, args: Any, kwargs: Mapping[str, Any]) -> str:
    """Without values, devices and the widths of dtypes, all of which a backend may change."""
    names_a_device = base_name(name) in ("to", "type")

    def text(value: Any) -> str:
        match value:
            case torch.Tensor():
                is_shaped = not (value.is_nested or torch.nn.parameter.is_lazy(value))
                return f"{text(value.dtype)}{list(value.shape) if is_shaped else ''}"
            case torch.dtype():
                return "float" if value.is_floating_point or value.is_complex else "int"
            case float():
                return f"{value:.3g}"
            case tuple() | list():
                return f"({','.join(map(text, value))})"
            case slice():
                return text((value.start, value.stop, value.step))
            case torch.device():
                return ""
            case str():
                return "" if names_a_device else value
        return repr(value) if value is None or isinstance(value, int) else type(value).__name__

    with torch._C.DisableTorchFunction():
        keywords = [f"{key}={text(value)}" for key, value in kwargs.items() if key != "device"]
        return " ".join((name, text(args), *keywords))


def op_of(signature: str) -> str:
    return signature.partition(" ")[0]
