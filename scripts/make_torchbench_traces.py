"""Write the bundled TorchBench traces.

Recordings in other modes stay as they are, since users' baselines pin their cases.
"""

import argparse
from dataclasses import replace
from pathlib import Path

from opcov.checking.tracing import each_traced
from opcov.formats.files import scratch_folder
from opcov.formats.tracefile import read_trace, write_trace
from opcov.records.modes import parse_modes
from opcov.records.options import Scope, Sources
from opcov.records.traces import Trace
from opcov.runtime.resources import Resources
from opcov.tracers import targets

BUNDLE = Path(__file__).parent.parent / "tracers" / "torchbench" / "traces"


def merged(old: Trace, new: Trace) -> Trace:
    if old.modes.keys() <= new.modes.keys():
        return new
    return replace(
        old,
        modes=old.modes | new.modes,
        notes=tuple(dict.fromkeys(old.notes + new.notes)),
        approximate=old.approximate or new.approximate,
        obstacle=new.obstacle and old.obstacle,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("python", help="an interpreter with the models' requirements")
    parser.add_argument("globs", nargs="*", default=["*"])
    parser.add_argument("--mode", default="eager,export,train")
    parser.add_argument("--workers", type=int)
    arguments = parser.parse_args()
    scope = Scope(parse_modes([arguments.mode]), whole_model=False)
    sources = Sources(arguments.checkout, arguments.python)
    resources = Resources(arguments.workers, trace_timeout=400, memory=8)
    models = targets.resolve([f"torchbench:{glob}" for glob in arguments.globs], sources)
    with scratch_folder() as scratch:
        for traced in each_traced(models, scope, sources, resources, scratch):
            trace = traced.trace
            path = BUNDLE / f"{trace.model.partition(':')[2]}.json.xz"
            write_trace(merged(read_trace(path), trace) if path.exists() else trace, path)
            counts = [
                found.error or (len(found.uses), *found.gaps) for found in trace.modes.values()
            ]
            print(trace.model, *counts, flush=True)


if __name__ == "__main__":
    main()
