"""The commands that list backends and models."""

import fnmatch
import re
import textwrap

from opcov.backends.registry import default_modes, installed
from opcov.checking.started_backends import start_backends
from opcov.errors import OpcovError, printable, suggestion
from opcov.formats.tracefile import read_trace
from opcov.records.modes import in_order
from opcov.records.options import Scope
from opcov.reports import ledger
from opcov.results.summary import trace_row
from opcov.runtime.environments import resolve_backend
from opcov.runtime.resources import Resources
from opcov.tracers.target_kinds import KINDS, bundled_files, matching
from opcov.tracers.zoo import suite as zoo

_WIDTH = 96


def list_backends() -> None:
    for name in installed():
        print(printable(f"{name:<12} {_state(name)}"))
    print(f"{'device:NAME':<12} any torch device; device:cpu is the control that must always pass")
    print(f"{'convert:FILE':<12} any converter of exported programs, as a function in that file")


def _state(name: str) -> str:
    try:
        with start_backends(
            [resolve_backend(name)], Scope(default_modes([name])), Resources(workers=1)
        ) as started:
            info = started.checkers[0].describe()
    except OpcovError as error:
        return str(error)
    return f"{info.python} ({info.version} on {info.platform})"


def list_matching(glob: str) -> None:
    """A glob with no suite may leave out the library too."""
    files = bundled_files()
    short = {name: re.sub(r"^zoo:\w+\.|^\w+:", "", name) for name in files}
    found = [n for n in files if fnmatch.fnmatch(short[n].lower(), glob.lower())]
    found = found or [n for n in files if fnmatch.fnmatch(n.partition(":")[2], glob)]
    if not (found or ":" in glob):
        raise OpcovError(f"No bundled model matches {glob!r}.{suggestion(glob, short.values())}")
    print(*found or matching(glob, files, "bundled model"), sep="\n")


def list_models() -> None:
    for kind in (kind for kind in KINDS.values() if kind.bundled()):
        traces = [read_trace(path, with_shared=False) for path in kind.bundled().values()]
        modes = in_order({m for t in traces for m, found in t.modes.items() if not found.error})
        print(f"{kind.name}:*  {len(traces):,} models, recorded in {', '.join(modes)}")
        totals = [*ledger.totals(list(map(trace_row, traces))), *zoo.other_versions(traces)]
        for line in totals or textwrap.wrap(" ".join(kind.bundled()), _WIDTH):
            print(f"  {line}")
    print("`opcov models GLOB` lists names.")
    print("\nOther targets:")
    usages = (kind.usage for kind in KINDS.values() if kind.usage)
    for usage in (*usages, "trace.json, folder/|traces written by `opcov trace`"):
        print("  {:<27} {}".format(*usage.split("|")))
