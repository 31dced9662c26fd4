"""Trace the zoo from the installed libraries, bundle it, and list the ops that are new.

Each trace is kept as soon as it is made, so the same command goes on where it was cut off. Models
that the globs leave out stay in the bundle as they are, and so do the modes that --mode does.
"""

import argparse
import fnmatch
import importlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from opcov.checking.tracing import each_traced
from opcov.formats.bundle import write_bundle
from opcov.formats.files import cache_folder, scratch_folder, write_atomically
from opcov.formats.tracefile import read_trace, write_trace
from opcov.records.options import Scope, Sources
from opcov.records.traces import Trace
from opcov.reports import ledger
from opcov.results.summary import trace_row
from opcov.runtime.resources import Resources
from opcov.tracers.bundles import SUFFIX
from opcov.tracers.target_kinds import bundled_files
from opcov.tracers.zoo import suite
from opcov.tracers.zoo.shared_cases import SharedCases


def listed(work: Path) -> Iterator[tuple[str, Path]]:
    """Each model of the installed libraries, and where its trace is kept."""
    for library in filter(suite.installed_version, suite.LIBRARIES):
        folder = work / f"{library}-{suite.installed_version(library)}"
        folder.mkdir(parents=True, exist_ok=True)
        if not (listing := folder / "names").exists():
            names = importlib.import_module(suite.builder_of(library)).names()
            write_atomically(listing, json.dumps(names).encode())
        for name in json.loads(listing.read_text()):
            yield f"{suite.NAME}:{library}.{name}", folder / f"{name}.json"


def trace(paths: dict[str, Path], modes: tuple[str, ...], resources: Resources) -> None:
    scope, bundled = Scope(modes, whole_model=False), suite.bundled_files()
    with scratch_folder() as scratch:
        for library in suite.LIBRARIES:
            targets = [suite.target_of(name) for name in paths if suite.library_of(name) == library]
            for traced in each_traced(targets, scope, Sources(), resources, scratch):
                found = traced.trace
                if modes != suite.MODES:
                    old = read_trace(bundled[found.model])
                    found = replace(old, modes=old.modes | found.modes)
                write_trace(found, paths[found.model])
                counts = [each.error or len(each.uses) for each in found.modes.values()]
                print(found.model, found.obstacle.error if found.obstacle else counts, flush=True)


def ops_of(traces: Iterable[Trace]) -> dict[str, str]:
    """Each op, with the first model that uses it."""
    found: dict[str, str] = {}
    for each in traces:
        for use in (use for recording in each.modes.values() for use in recording.uses):
            for op in use.ops:
                found.setdefault(op, each.model)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("globs", nargs="*", default=["*"], help="such as 'timm.*'")
    parser.add_argument("--work", type=Path, default=cache_folder() / suite.NAME)
    parser.add_argument("--out", type=Path, default=suite.BUNDLE)
    parser.add_argument("--workers", type=int)
    parser.add_argument("--mode", choices=suite.MODES, help="only this, for the bundled models")
    arguments = parser.parse_args()
    every = dict(listed(arguments.work))
    wanted = {
        name: every[name]
        for glob in arguments.globs
        for name in fnmatch.filter(every, f"{suite.NAME}:{glob}")
    }
    modes = (arguments.mode,) if arguments.mode else suite.MODES
    if arguments.mode:
        bundled = suite.bundled_files()
        wanted = {
            n: p for n, p in wanted.items() if n in bundled and not read_trace(bundled[n]).obstacle
        }
    resources = Resources(arguments.workers, trace_timeout=60, memory=4)
    trace({name: path for name, path in wanted.items() if not path.exists()}, modes, resources)

    known = ops_of(map(read_trace, bundled_files().values()))
    # A model that its library no longer has leaves the bundle.
    libraries = set(map(suite.library_of, every))
    paths = {
        name: path
        for name, path in suite.bundled_files(arguments.out).items()
        if name in every or suite.library_of(name) not in libraries
    }
    cases = SharedCases()
    traces = [cases.share(read_trace(path)) for _, path in sorted((paths | wanted).items())]
    write_bundle({t.model.partition(":")[2] + SUFFIX: t for t in traces}, arguments.out)
    print(*ledger.totals(list(map(trace_row, traces))), sep="\n")
    new = {op: model for op, model in sorted(ops_of(traces).items()) if op not in known}
    print(f"New ops: {len(new)}", *(f"  {op}, in {model}" for op, model in new.items()), sep="\n")


if __name__ == "__main__":
    main()
