"""One torch call as data, with all that is needed to run it again."""

import hashlib
import json
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

# Values that models do meet, NaN and infinities, and those at the edge of a dtype's range.
# With `tied`, only PyTorch's own choice is right among ties and subgradients.
Hostility = Literal["mild", "special", "extreme", "tied"]


@dataclass(frozen=True)
class TensorSpec:
    """A case's input tensor: its layout, and the recipe for its values."""

    shape: tuple[int, ...]
    dtype: str
    # None when contiguous, so that equivalent calls share one id.
    strides: tuple[int, ...] | None = None
    # The model keeps this tensor on the CPU even after `model.to(device)`.
    host: bool = False
    requires_grad: bool = False
    # Exact values, broadcast from `data_shape`. Beside a sketch, its non-zero entries are the
    # mask values and non-finite values to lay over the drawn ones.
    data: str | None = None
    data_shape: tuple[int, ...] = ()
    # Quantiles to draw from, with `seed`. `whole` rounds the draws to whole numbers.
    sketch: str | None = None
    seed: int = 0
    whole: bool = False


@dataclass(frozen=True)
class Call:
    """One torch call. Its tensors are numbered slots; see `opcov.calls.arguments`."""

    op: str
    args: list[Any] = field(default_factory=list)
    kwargs: dict[str, Any] = field(default_factory=dict)
    # A slot for each tensor returned, or None for one that belongs on the CPU.
    outputs: tuple[int | None, ...] = ()
    # Outputs and arguments that the model never reads after this call.
    unread: tuple[int, ...] = ()
    # The model reads the result by field name, as in `.values`.
    named: bool = False
    grad: Literal["off", "on", "inference"] = "off"
    autocast: str | None = None
    # The batch size and randomness of each vmap around the call.
    vmap: tuple[tuple[int, str], ...] = ()
    # The backend runs the call compiled.
    jit: bool = False
    # A backend that has a converter gets the call as an exported program.
    exported: bool = False
    # The inputs that a training step differentiates this call by.
    wrt: tuple[int, ...] = ()
    # Set only while checking: the call returns those gradients in place of its result.
    vjp: bool = False
    # Set only while checking: the dtype that a backend's autocast gave the call's inputs.
    policy: str | None = None
    # Set only while checking: the dtype that the model gives the call's floats on an accelerator.
    off_cpu: str | None = None

    @property
    def inputs(self) -> list[int]:
        """The slots among the arguments, in order and without repeats."""
        return list(dict.fromkeys(_slots([self.args, list(self.kwargs.values())])))


def _slots(encoded: Any) -> Iterator[int]:
    if isinstance(encoded, list):
        for item in encoded:
            yield from _slots(item)
    elif isinstance(encoded, dict):
        for tag, content in encoded.items():
            if tag in ("tensor", "numpy"):
                yield content
            else:
                yield from _slots(content)


@dataclass(frozen=True)
class Case:
    """One distinct call with all that is needed to run it. `tensors` fill the first slots."""

    call: Call
    tensors: tuple[TensorSpec, ...] = ()
    # The view calls that lead from `tensors` to the call's arguments.
    views: tuple[Call, ...] = ()
    # For a write that the model reads through another view: the views taken after the write,
    # and the slot that must show it.
    later_views: tuple[Call, ...] = ()
    reader: int | None = None
    # Why the tracer could not make this call repeatable.
    unchecked: str | None = None
    # The dtype that takes the place of float32, for a case that was traced in float32.
    cast: str | None = None
    # For a neighbour of a call that a model makes, what was changed.
    probe: str | None = None
    # Set when that was its values. Each element of the result is then judged by its own size.
    hostile: Hostility | None = None

    @cached_property
    def id(self) -> str:
        # Leaving defaults out keeps ids stable when a later release adds a field.
        text = json.dumps(self, default=_without_defaults, sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    @cached_property
    def baseline_id(self) -> str:
        """A baseline gives the mode beside it, and so knows an exported call by its plain id."""
        if not (self.call.exported or self.call.off_cpu):
            return self.id
        return replace(self, call=replace(self.call, exported=False, off_cpu=None)).id

    @property
    def summary(self) -> str:
        dtypes = {"float32": self.cast or "float32"}
        shapes = ", ".join(f"{dtypes.get(t.dtype, t.dtype)}{list(t.shape)}" for t in self.tensors)
        shapes += f", as {self.call.off_cpu} on an accelerator" if self.call.off_cpu else ""
        return " > ".join(call.op for call in (*self.views, self.call)) + f"({shapes})"

    @property
    def arguments(self) -> str:
        """All that the call is given, with each tensor as its dtype and shape."""

        def text(value: Any) -> str:
            match value:
                case {"tensor": int(slot)} if 0 <= slot < len(self.tensors):
                    return f"{self.tensors[slot].dtype}{list(self.tensors[slot].shape)}"
                case {"tensor": _}:
                    return "a view"
                case {"tuple": list(items)} | list(items):
                    return f"[{', '.join(map(text, items))}]"
                case dict():
                    return "".join(f"{tag}({text(content)})" for tag, content in value.items())
            return repr(value)

        keywords = (f"{name}={text(value)}" for name, value in self.call.kwargs.items())
        return f"{', '.join((*map(text, self.call.args), *keywords)):.400}"


def signature(case: Case) -> Hashable:
    """A call less its sizes, its ranks and its numbers. Calls with one tend to fare alike."""

    def plain(value: Any) -> Any:
        if isinstance(value, dict):
            return tuple((tag, plain(content)) for tag, content in value.items())
        if isinstance(value, list):
            return tuple(dict.fromkeys(map(plain, value)))
        return type(value) if type(value) in (int, float) else value

    call = case.call
    tensors = frozenset((t.dtype, t.host, 0 in t.shape, not t.shape) for t in case.tensors)
    how = (call.op, bool(call.wrt), call.autocast, bool(call.vmap), case.reader is None)
    last_view = [view.op for view in case.views[-1:]]
    return plain(call.args), plain(call.kwargs), tensors, how, case.unchecked, *last_view


def _without_defaults(record: Any) -> dict[str, Any]:
    return {
        name: value
        for name in record.__dataclass_fields__
        if (value := getattr(record, name)) or (value is not False and value in (0, ""))
    }
