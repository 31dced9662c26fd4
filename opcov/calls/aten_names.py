"""The aten name under which a call is reported."""

import functools
from collections.abc import Sequence

import torch

from opcov.calls.dispatch_log import UNINITIALISED, Dispatch
from opcov.records.op_names import base_name, without_overload

_PREFIXED = ("linalg", "fft", "special")
# A call that dispatches to more distinct ops than this is not any one of them.
_FEW = 2
# Ops that wrap data on its way into or out of torch, and say nothing about the call.
_INCIDENTAL = ("detach", "lift_fresh")


@functools.cache
def _aten_names() -> frozenset[str]:
    names = (name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::"))
    return frozenset(name.removeprefix("aten::").partition(".")[0] for name in names)


def label(op: str, dispatches: Sequence[Dispatch] = ()) -> str:
    """The aten op of the call's own name, else the one it dispatches to, else the call's name."""
    if not op.startswith("torch."):
        return without_overload(op)
    namespace, base = op.split(".")[1], base_name(op)
    name = f"{namespace}_{base}" if namespace in _PREFIXED else base
    if any(dispatch.name == f"{name}_" for dispatch in dispatches):
        return f"aten.{name}_"
    if name in _aten_names() and name != "data":
        return f"aten.{name}"
    if base == "__getitem__":
        # An index or a bound that is a tensor is read first.
        dispatches = [d for d in dispatches if d.name != "_local_scalar_dense"]
    working = [d for d in dispatches if not d.is_view and d.name not in UNINITIALISED]
    if not working and all(dispatch.name in _INCIDENTAL for dispatch in dispatches):
        return op
    if len({dispatch.name for dispatch in working}) <= _FEW:
        return without_overload(str((working or dispatches)[-1].op))
    return op
