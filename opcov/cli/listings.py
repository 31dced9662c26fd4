"""The commands that list backends and models."""

from opcov.backends.descriptors import installed
from opcov.checking.bench import bench
from opcov.errors import OpcovError, printable
from opcov.formats.tracefile import read_trace
from opcov.records.modes import DEFAULT_MODES
from opcov.records.options import Scope
from opcov.records.traces import Trace
from opcov.reports import ledger
from opcov.results.summary import trace_row
from opcov.runtime.environments import resolve_backend
from opcov.runtime.resources import Resources
from opcov.tracers.kinds import KINDS, bundled_files, matching


def list_backends() -> None:
    for name in installed():
        print(printable(f"{name:<12} {_state(name)}"))
    print(f"{'device:NAME':<12} any torch device; device:cpu is the control that must always pass")


def _state(name: str) -> str:
    try:
        with bench([resolve_backend(name)], Scope(), Resources(workers=1)) as started:
            info = started.checkers[0].describe()
    except OpcovError as error:
        return str(error)
    return f"{info.python} ({info.version} on {info.platform})"


def list_matching(glob: str) -> None:
    names = bundled_files()
    print(*matching(glob if ":" in glob else f"*:{glob}", names, "bundled model"), sep="\n")


def list_models() -> None:
    print(f"{'Bundled traces':<44} {'eager':>6} {'export':>6}  (distinct calls)")
    traces = list(map(read_trace, bundled_files().values()))
    for found in traces:
        eager, exported = (len(found.modes[mode].uses) or "-" for mode in DEFAULT_MODES)
        print(f"  {found.model:<42} {eager:>6} {exported:>6}  {_remark(found)}".rstrip())
    print("", *ledger.totals(list(map(trace_row, traces))), sep="\n")
    print("\nOther targets:")
    usages = (kind.usage for kind in KINDS.values() if kind.usage)
    for usage in (*usages, "trace.json, folder/|traces written by `opcov trace`"):
        print("  {:<27} {}".format(*usage.split("|")))


def _remark(trace: Trace) -> str:
    if trace.obstacle:
        return f"not traced ({trace.obstacle.cause}). {trace.obstacle.way_out}"
    if trace.group:
        return "approximate config" * trace.approximate
    return trace.notes[0]
