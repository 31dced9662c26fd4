"""What a backend's table says of each op. That is evidence, never a verdict."""

import contextlib
from typing import Any

import torch

from opcov.calls import operations
from opcov.records.jobs import Table, TableJob
from opcov.records.op_names import without_overload
from opcov.worker.backend import Backend

_BEST_FIRST = ("lowered", "decomposed", "falling back", "absent", "unknown")


def run_table(backend: Backend, job: TableJob) -> Table:
    adapter = backend.adapter
    core: dict[str, list[Any]] = {}
    for name in torch._C._dispatch_get_all_op_names():
        namespace, _, rest = name.partition("::")
        base, _, overload = rest.partition(".")
        found = getattr(getattr(torch.ops.aten, base, None), overload or "default", None)
        if namespace == "aten" and found is not None and torch.Tag.core in found.tags:
            core.setdefault(without_overload(name), []).append(found)
    # Every core overload is needed, while a model needs only the one that it calls.
    support = {
        op: max(map(adapter.support, overloads), key=_BEST_FIRST.index)
        for op, overloads in core.items()
    }
    for op in set(job.ops).difference(core):
        support[op] = "unknown"
        if op.startswith("torch."):
            continue
        with contextlib.suppress(operations.UnknownOperation, ValueError):
            packet: Any = operations.resolve(op)
            overloads = [getattr(packet, name) for name in packet.overloads()]
            known = [each for each in overloads if torch._C._dispatch_has_kernel(each.name())]
            support[op] = min(map(adapter.support, known), key=_BEST_FIRST.index)
    return Table(tuple(sorted(core)), support, tuple(adapter.lowerings()))
