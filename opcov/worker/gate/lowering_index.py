"""What each of a backend's lowerings leads to, found from its tables if its adapter cannot say."""

import inspect
from dataclasses import replace
from typing import Any

import torch

from opcov.backends.reachable_code import Reach
from opcov.calls import operations
from opcov.records.gate import Entry, Outline, OutlineJob
from opcov.records.op_names import without_overload
from opcov.worker.backend import Backend
from opcov.worker.gate.examine import root_of


def run_outline(backend: Backend, job: OutlineJob) -> Outline:
    job = replace(job, root=job.root or root_of(backend))
    return backend.adapter.outline(job.root, job.modules) or _from_tables(job)


def _from_tables(job: OutlineJob) -> Outline:
    """A table is a dict in one of its modules or classes, from aten ops or their names to code."""
    values = [
        value
        for module in Reach(job.root, job.modules, ()).loaded()
        for name, value in sorted(vars(module).items())
        if not name.startswith("__")
    ]
    members = [member for each in values if _is_own(each, job) for member in vars(each).values()]
    tables = list({id(each): each for each in (*values, *members) if _is_table(each)}.values())
    reach, found = Reach(job.root, job.modules, tables), dict[str, list[Any]]()
    for key, lowering in (pair for table in tables for pair in table.items()):
        found.setdefault(_name(key), []).append(lowering)
    entries = {}
    for key, lowerings in found.items():
        digest, lines, names = reach.of(lowerings)
        source = "{}:{}".format(*lines[0]) if lines else None
        entries[key] = Entry(without_overload(key), source, digest, lines, names)
    # Functions that no class or constant leads to are the lowerings' own, or are for users.
    digest, lines, _ = reach.of(
        [each for each in values if _is_own(each, job) or not callable(each)]
    )
    return Outline(entries, Entry("", None, digest, lines), reach.files())


def _is_own(value: object, job: OutlineJob) -> bool:
    return inspect.isclass(value) and value.__module__.partition(".")[0] in job.modules


def _is_table(value: object) -> bool:
    return isinstance(value, dict) and bool(value) and all(map(_name, value))


def _name(key: object) -> str:
    if isinstance(key, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return operations.name_of(key)
    is_named = isinstance(key, str) and key.startswith(("aten.", "aten::"))
    return str(key).replace("::", ".") if is_named else ""
