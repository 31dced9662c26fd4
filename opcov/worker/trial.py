"""A call with real tensors, ready to run anywhere, and what running it leaves."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from opcov.calls import input_values
from opcov.calls.arguments import constant, leaves, short_name, tensors_in
from opcov.calls.execute import run_on_cpu, with_arguments
from opcov.records.cases import Call, Case

HALVES = (torch.float16, torch.bfloat16)
TO_SINGLE = dict.fromkeys(HALVES, torch.float32)
TO_DOUBLE = dict.fromkeys((*HALVES, torch.float32), torch.float64) | {
    torch.complex64: torch.complex128
}


@dataclass(frozen=True)
class Trial:
    call: Call
    tensors: Mapping[int, torch.Tensor]
    views: tuple[Call, ...] = ()
    host: frozenset[int] = frozenset()
    requires_grad: frozenset[int] = frozenset()
    # Whether each element of the result is judged by its own size as well.
    own_scale: bool = False
    # Whether a tie or a kink must come out as it does on the CPU.
    same_choice: bool = False

    @classmethod
    def of(cls, case: Case) -> "Trial":
        specs = dict(enumerate(case.tensors))
        trial = cls(
            case.call,
            {slot: input_values.build(spec) for slot, spec in specs.items()},
            case.views,
            frozenset(slot for slot, spec in specs.items() if spec.host),
            frozenset(slot for slot, spec in specs.items() if spec.requires_grad),
            case.hostile is not None,
            case.hostile == "tied",
        )
        if case.cast is None:
            return trial
        dtype = constant("dtype", case.cast)
        return trial.with_floats(
            lambda _, t: converted(t, dtype) if t.dtype == torch.float32 else t
        )

    def on_cpu(self) -> dict[int, torch.Tensor]:
        """Slots that the call may write to: copies of the tensors, and the views of those."""
        slots = {slot: _copy(tensor) for slot, tensor in self.tensors.items()}
        for view in self.views:
            run_on_cpu(view, slots)
        return slots

    def run(self) -> Any:
        """What the call returns on the CPU."""
        return run_on_cpu(self.call, self.on_cpu())

    def making(self, call: Call) -> "Trial":
        """With another call, which goes through a converter if this one does."""
        return replace(self, call=replace(call, exported=self.call.exported))

    def without_views(self) -> "Trial":
        slots = self.on_cpu()
        return replace(self, tensors={slot: slots[slot] for slot in self.call.inputs}, views=())

    def cast(self, dtypes: Mapping[torch.dtype, torch.dtype]) -> "Trial":
        def recast(name: str) -> str:
            dtype = constant("dtype", name)
            return short_name(dtypes.get(dtype, dtype))

        # Views may reinterpret bits, so they are taken before the cast.
        flat = self.without_views() if self.views else self
        tensors = {slot: t.to(dtypes.get(t.dtype, t.dtype)) for slot, t in flat.tensors.items()}
        call = replace(with_arguments(self.call, dtype=recast), autocast=None, policy=None)
        return replace(flat, call=call, tensors=tensors)

    def with_floats(self, change: Any) -> "Trial":
        """The trial with `change(slot, tensor)` in place of each floating-point tensor."""
        tensors = {
            slot: change(slot, tensor) if is_inexact(tensor) else tensor
            for slot, tensor in self.tensors.items()
        }
        return replace(self, tensors=tensors)


def converted(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Values in another dtype that are as telling as the floats were."""
    if dtype == torch.bool:
        return tensor > 0
    if not dtype.is_floating_point:
        # Most values lie near 1, and would all be cut to 0.
        return (3 * tensor).nan_to_num(0).clamp(-1000, 1000).round().to(dtype)
    # A model in that dtype would use its lowest value for masks.
    limits = torch.finfo(dtype)
    return tensor.where(tensor.isinf(), tensor.clamp(limits.min, limits.max)).to(dtype)


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    if input_values.is_dense(tensor) and tensor.storage_offset() == 0:
        return tensor.clone()
    # `as_strided` and `view` depend on where a tensor lies in its storage.
    tensor = tensor.resolve_conj().resolve_neg()
    storage = tensor.untyped_storage().clone()
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


@dataclass
class Result:
    """A call's outputs, and its arguments as they are afterwards, all on the CPU."""

    outputs: list[Any]
    arguments: dict[int, torch.Tensor]
    # Whether the outputs came in a tuple or list, and whether that has field names.
    is_sequence: bool = False
    has_fields: bool = False
    # The device of each output, by position, that the backend returned but does not hold.
    misplaced: dict[int, str] = field(default_factory=dict)

    @property
    def float_dtypes(self) -> list[torch.dtype]:
        """Those of the outputs, with float64 as float32, which a backend may narrow it to."""
        floats = (t.dtype for t in tensors_in(self.outputs) if t.is_floating_point())
        return [dtype if dtype in HALVES else torch.float32 for dtype in floats]

    @classmethod
    def of(cls, returned: Any, arguments: dict[int, torch.Tensor]) -> "Result":
        if not tensors_in(returned):
            return cls([] if returned is None else [returned], arguments)
        has_fields = hasattr(returned, "n_fields") or hasattr(returned, "_fields")
        outputs = list(leaves(returned))
        return cls(outputs, arguments, isinstance(returned, tuple | list), has_fields)


def densified(value: Any) -> Any:
    """Sparse and quantized tensors as ordinary ones, so that they can be compared."""
    if not isinstance(value, torch.Tensor):
        return value
    dense = value.dequantize() if value.is_quantized else value.to_dense()
    return dense.detach().resolve_conj().resolve_neg()
