"""Watching which aten ops a call dispatches to, and what they write."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from opcov.calls.arguments import tensors_in

UNINITIALISED = frozenset(
    ("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided")
)


def storage_of(tensor: torch.Tensor) -> int:
    """A number that views of one tensor share, for as long as any of them lives."""
    return tensor.untyped_storage()._cdata if torch._C._has_storage(tensor) else id(tensor)


def bind(op: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """An aten call's arguments by name, with the schema's defaults."""
    bound = {}
    for position, parameter in enumerate(op._schema.arguments):
        if position < len(args) and not parameter.kwarg_only:
            bound[parameter.name] = args[position]
        else:
            bound[parameter.name] = kwargs.get(parameter.name, parameter.default_value)
    return bound


@dataclass(frozen=True)
class Dispatch:
    op: Any
    arguments: dict[str, Any]

    @property
    def name(self) -> str:
        return self.op.overloadpacket.__name__

    @property
    def family(self) -> str:
        """The name that in-place and out-of-place forms share."""
        return self.name if self.name.endswith("__") else self.name.removesuffix("_")

    @property
    def is_view(self) -> bool:
        return self.op.is_view or torch.Tag.inplace_view in self.op.tags

    @property
    def depends_on_data(self) -> bool:
        """Whether values decide the result's shape, or come back as Python numbers."""
        if self.name == "index":
            return any(t.dtype == torch.bool for t in tensors_in(self.arguments["indices"]))
        return bool(
            {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & {*self.op.tags}
        )

    @property
    def written(self) -> list[tuple[str, torch.Tensor]]:
        names = [
            p.name for p in self.op._schema.arguments if p.alias_info and p.alias_info.is_write
        ]
        # Batch norm updates its statistics although its schema declares no write.
        if self.arguments.get("training") or self.arguments.get("use_input_stats"):
            names += ["running_mean", "running_var"]
        return [(name, t) for name in names for t in tensors_in(self.arguments.get(name))]


class OpLog(TorchDispatchMode):
    """Lists the dispatches made under it.

    It also zeroes what PyTorch leaves undefined, so that runs repeat and garbage from one call
    does not become the input of the next.
    """

    def __init__(self) -> None:
        super().__init__()
        self.dispatches: list[Dispatch] = []
        # Where the last cast to integers met NaN, infinity or a value out of range.
        self.undefined: torch.Tensor | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        dispatch = Dispatch(func, bind(func, args, kwargs or {}))
        self.dispatches.append(dispatch)
        result = func(*args, **(kwargs or {}))
        if dispatch.name in UNINITIALISED and result.device.type == "cpu":
            result.zero_()
        elif dispatch.name == "_to_copy" and _is_cast_to_integers(args[0], result):
            whole, limits = args[0].double().trunc(), torch.iinfo(result.dtype)
            fits = (whole >= float(limits.min)) & (whole < float(limits.max + 1))
            if not fits.all():
                self.undefined = ~fits
                result.masked_fill_(self.undefined, 0)
        return result


def _is_cast_to_integers(source: torch.Tensor, result: torch.Tensor) -> bool:
    integers = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
    is_plain = result.device.type == "cpu" and result.layout == torch.strided
    return is_plain and source.is_floating_point() and result.dtype in integers
