"""workaround.py, which makes blocked models give right results today."""

from collections.abc import Iterator
from importlib.resources import files

from opcov.backends import lowering_library
from opcov.backends.registry import describe
from opcov.errors import printable
from opcov.records.guidance import JAX_GRADIENTS, Cure
from opcov.records.modes import MODES
from opcov.records.run import Ranked
from opcov.reports.run_layout import Layout

_TAIL = """
for kind, name in CURES:
    register({backend}, kind, name)
{backward}if NOT_CURED:
    warnings.warn("this workaround does not cure " + "; ".join(NOT_CURED), stacklevel=2)
"""


def backend_of(layout: Layout) -> str | None:
    """The first in the run that has stand-ins."""
    return next((b.name for b in layout.run.backends if describe(b.name).stand_ins), None)


def _blockers(layout: Layout) -> Iterator[tuple[Ranked, Cure | None]]:
    """Each with its cure. Not all that the workaround registers reaches a converter."""
    backend = backend_of(layout)
    for row in layout.run.ranking:
        if row.backend == backend and not MODES[row.mode].exports:
            remedy = layout.guidance.get((row.backend, row.id))
            yield row, describe(row.backend).cure_of(remedy, row.source)


def cures_of(layout: Layout) -> tuple[Cure, ...]:
    """Those of the run's blockers, and any that it was checked with."""
    backend, run = backend_of(layout), layout.run
    found = (cure for _, cure in _blockers(layout))
    trains = any(
        MODES[row.mode].differentiates or (row.way_out and "backward" in row.way_out.workaround)
        for row in run.models
        if row.backend == backend and row.evidence == "live"
    )
    every = (*run.options.settings.cures, *filter(None, found), *[JAX_GRADIENTS] * trains)
    return tuple(dict.fromkeys(Cure(cure.kind, cure.ops) for cure in every))


def workaround(layout: Layout) -> str | None:
    """The file's text."""
    if (backend := backend_of(layout)) is None:
        return None
    cures, descriptor = cures_of(layout), describe(backend)
    shipped = {op for cure in cures if cure.kind == "lowering" for op in cure.ops}
    entries = {op: (cure.kind, op) for cure in cures for op in cure.ops if op not in shipped}
    not_cured = {
        row.id: printable(f"{row.op}: {row.advice or row.detail}")
        for row, cure in _blockers(layout)
        if not cure
    }
    tables = [
        f"{name} = [\n" + "".join(f"    {entry!r},\n" for entry in listed) + "]\n"
        for name, listed in (("CURES", entries.values()), ("NOT_CURED", not_cured.values()))
    ]
    trains = JAX_GRADIENTS in cures
    helpers = (
        files("opcov.backends").joinpath(file).read_text(encoding="utf-8")
        for file in (descriptor.stand_ins, *["jax_autograd.py"] * trains)
    )
    lowerings = [lowering_library.as_module(shipped)] if shipped else []
    # A backend may register its nms only if torchvision came first, and the cure needs the op too.
    needs_vision = any(op.startswith("torchvision.") for op in entries)
    modules = ("warnings", *["torchvision"] * needs_vision, descriptor.name)
    imports = "".join(f"import {module}\n" for module in modules)
    backward = f"enable_backward({descriptor.name})\n" * trains
    tail = _TAIL.format(backend=descriptor.name, backward=backward)
    return "\n".join((*helpers, imports, *lowerings, *tables)) + tail
