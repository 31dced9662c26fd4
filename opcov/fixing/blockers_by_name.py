"""The defect that a user means by an op's name, and the cases by which to judge its fix."""

import difflib
from collections.abc import Iterator

from opcov.backends.registry import describe
from opcov.checking.checker import cases_of
from opcov.checking.repros_and_fixes import spread
from opcov.checking.selection import as_checked, matches
from opcov.errors import OpcovError, suggestion
from opcov.formats.tracefile import read_trace
from opcov.gate.group_findings import size_of
from opcov.records.cases import Case
from opcov.records.op_names import base_name, without_overload
from opcov.reports.run_layout import Defect, Layout
from opcov.tracers.target_kinds import bundled_files

_NEAREST = 3
_MODELS = 8


def _require_backend(layout: Layout, backend: str | None) -> None:
    backends = [info.name for info in layout.run.backends]
    if backend is not None and backend not in backends:
        hint = suggestion(backend, backends)
        raise OpcovError(
            f"This run has no backend {backend!r}.{hint} It has {', '.join(backends)}."
        )


def backend_to_patch(layout: Layout, backend: str | None) -> str:
    """The one that was named, or else the run's first for which opcov writes fixes."""
    _require_backend(layout, backend)
    names = (info.name for info in layout.run.backends)
    return backend or min(names, key=lambda name: not describe(name).patcher)


def require_patchable(defect: Defect) -> None:
    fault = defect.first
    if not defect.is_patchable:
        place = f" at {fault.source}" if fault.kind == "program" and fault.source else ""
        raise OpcovError(
            f"No patch to the backend can fix {fault.op}. Change the model{place}: "
            f"{fault.advice or fault.detail}"
        )


def defects_named(layout: Layout, name: str, backend: str | None) -> list[Defect]:
    """Those that go by this name, with the one to fix first."""
    _require_backend(layout, backend)
    defects = [each for each in layout.defects.values() if backend in (None, each.backend)]
    defects.sort(key=lambda defect: not defect.is_patchable)
    name = name.strip().removeprefix("torch.ops.")
    op = without_overload(name) if name.startswith("aten") else name
    bare = base_name(name) if name.startswith("torch.") else op
    for found in (
        [each for each in defects if name == each.id or matches(each.first.op, (op,))],
        [each for each in defects if any(matches(n, (op,)) for n in _other_names(layout, each))],
        [each for each in defects if matches(each.first.op, (bare,))],
    ):
        if found:
            return found
    ops = {each.first.op for each in defects}
    if not ops:
        raise OpcovError(f"{name!r} is not a blocker, since this run has none.")
    spellings = {spelling: each for each in ops for spelling in (each, base_name(each))}
    close = difflib.get_close_matches(op, spellings, 2 * _NEAREST, cutoff=0)
    nearest = ", ".join([*dict.fromkeys(map(spellings.__getitem__, close))][:_NEAREST])
    raise OpcovError(f"{name!r} is not a blocker in this run. The nearest: {nearest}. See ops.csv.")


def _other_names(layout: Layout, defect: Defect) -> Iterator[str]:
    """The functions that models call, and the ops that the blamed code is registered for."""
    yield from (op for piece in defect.remedy.pieces for op in piece.ops)
    for row in layout.run.verdicts:
        if row.backend == defect.backend and defect.id in row.blockers:
            yield row.op


def failing_cases(layout: Layout, defect: Defect) -> tuple[Case, ...]:
    """The run holds them, unless it was made without guides. Then a bundled trace may."""
    if defect.remedy.cases:
        return defect.remedy.cases
    if defect.private_repro:
        raise OpcovError(
            f"Only your model's own values show the fault in {defect.first.op}, and a patch must "
            f"not hold those. Work from {defect.private_repro} in the output folder."
        )
    if not (wanted := failing_ids(layout, defect)):
        raise OpcovError(
            f"Only the whole model shows the fault in {defect.first.op}, so there is no call to "
            "test a patch on. See the model's guide."
        )
    found: dict[str, Case] = {}
    # Models from all along the list, since neighbours by name tend to fail alike.
    files, step = bundled_files(), max(len(defect.models) // _MODELS, 1)
    for model in (name for name in defect.models[::step] if name in files):
        found |= cases_of([as_checked(read_trace(files[model]), layout.run.options)])
    if not wanted & found.keys():
        raise OpcovError(
            f"This run does not hold the failing calls of {defect.first.op}. "
            "Check the model again, without --no-guides."
        )
    return spread(sorted((c for c in found.values() if c.id in wanted), key=size_of))


def failing_ids(layout: Layout, defect: Defect) -> set[str]:
    """There are none for a fault that only a whole model shows."""
    rows = (row for (name, _), row in layout.verdicts.items() if name == defect.backend)
    return {row.case for row in rows if defect.id in row.blockers}
