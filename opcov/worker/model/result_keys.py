"""What a run of a program leaves, and the name that each value has on both sides."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch

from opcov.calls.call_keys import op_of

# A `layer` is a submodule's output, and a `result` that of one call. Of a call that is steered,
# `given` is an input and `chosen` its own result. `redrawn` is where a reseeded draw differs.
# A `passing` value is one that a script has between its modules. It may be all rounding error, as
# a difference of two results is, and so counts only if it is wrong.
Role = Literal[
    "output", "state", "gradient", "layer", "result", "given", "chosen", "redrawn", "passing"
]


@dataclass(frozen=True)
class Key:
    role: Role
    # A path in the result or the module, or a call's signature.
    name: str
    # Which time the layer or call ran, and which of its tensors this is.
    turn: int = 0
    position: int = 0
    # Which time the whole program ran.
    run: int = 0

    @property
    def is_inner(self) -> bool:
        """The program does not hand it out, so another right way through it may lack it."""
        return self.role not in ("output", "state", "gradient")

    def __str__(self) -> str:
        op = op_of(self.name)
        text = {
            "output": self.name,
            "passing": self.name,
            "state": f"`{self.name}` afterwards",
            "gradient": f"the gradient of `{self.name}`",
            "layer": f"the output of `{self.name}`",
            "given": f"the input of {op}",
        }.get(self.role, f"the result of {op}")
        call = "the second call" if self.run == 1 else f"call {self.run + 1}"
        return f"in {call}, {text}" if self.run else text


Values = dict[Key, torch.Tensor]


def named_values(
    value: Any, name: str, seen: frozenset[int] = frozenset()
) -> Iterator[tuple[str, Any]]:
    """The tensors and numbers in a result. Of an object's attributes, only tensors count."""
    if isinstance(value, torch.Tensor | np.ndarray | np.number | int | float):
        if not isinstance(value, np.ndarray) or value.dtype.kind in "biufc":
            yield name, value
    elif id(value) not in seen and not callable(value) and not isinstance(value, type(torch)):
        seen |= {id(value)}
        if isinstance(value, Mapping | tuple | list):
            for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
                yield from named_values(item, f"{name}[{key!r}]", seen)
            return
        slots = {key: getattr(value, key, None) for key in getattr(type(value), "__slots__", ())}
        for key, item in (getattr(value, "__dict__", {}) | slots).items():
            inner = named_values(item, f"{name}.{key}", seen)
            yield from (pair for pair in inner if isinstance(pair[1], torch.Tensor))


def state_of(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Tied tensors stand under each of their names. A lazy layer that never ran has no values."""
    buffers = module.named_buffers(remove_duplicate=False)
    parameters = module.named_parameters(remove_duplicate=False)
    return {n: t for n, t in (*buffers, *parameters) if not torch.nn.parameter.is_lazy(t)}


def registered_tensors(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Its parameters and then its buffers, with those that have no values yet."""
    parameters = module.named_parameters(remove_duplicate=False)
    return dict((*parameters, *module.named_buffers(remove_duplicate=False)))


def are_identical(first: torch.Tensor, second: torch.Tensor) -> bool:
    if first is second:
        return True
    if first.dtype != second.dtype or first.shape != second.shape:
        return False
    # PyTorch has next to no kernels for the 8-bit floats.
    is_tiny = first.is_floating_point() and first.element_size() == 1
    return first.float().equal(second.float()) if is_tiny else first.equal(second)
