"""workaround.py, which makes blocked models give right results today."""

from importlib.resources import files

from opcov.backends.descriptors import describe
from opcov.errors import printable
from opcov.records.guidance import Remedy
from opcov.records.modes import MODES
from opcov.reports.layout import Layout

_TAIL = """
for kind, name in CURES:
    register({backend}, kind, name)
if NOT_CURED:
    warnings.warn("this workaround does not cure " + "; ".join(NOT_CURED), stacklevel=2)
"""


def workaround(layout: Layout) -> str | None:
    """The file's text, for the first backend in the run that has stand-ins."""
    backend = next((b.name for b in layout.run.backends if describe(b.name).stand_ins), None)
    if backend is None:
        return None
    cures, not_cured = dict[str, tuple[str, str]](), {}
    # A converter does not go through what it registers.
    rows = (row for row in layout.run.ranking if not MODES[row.mode].exports)
    for row in (row for row in rows if row.backend == backend):
        if cure := layout.guidance.get((backend, row.id), Remedy()).cure:
            cures |= {op: (cure.kind, op) for op in cure.ops}
        else:
            not_cured[row.id] = printable(f"{row.op}: {row.advice or row.detail}")
    tables = [
        f"{name} = [\n" + "".join(f"    {entry!r},\n" for entry in entries) + "]\n"
        for name, entries in (("CURES", cures.values()), ("NOT_CURED", not_cured.values()))
    ]
    descriptor = describe(backend)
    helpers = files("opcov.backends").joinpath(descriptor.stand_ins).read_text(encoding="utf-8")
    # A backend may register its nms only if torchvision came first, and the cure needs the op too.
    needs_vision = any(op.startswith("torchvision.") for op in cures)
    modules = ("warnings", *["torchvision"] * needs_vision, descriptor.name)
    imports = "".join(f"import {module}\n" for module in modules)
    return "\n".join((helpers, imports, *tables)) + _TAIL.format(backend=descriptor.name)
