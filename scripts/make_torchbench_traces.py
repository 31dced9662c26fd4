"""Write the bundled TorchBench traces: make_torchbench_traces.py CHECKOUT PYTHON [GLOB...]"""

import sys
from pathlib import Path

from opcov.checking.tracing import each_traced
from opcov.formats.files import scratch_folder
from opcov.formats.tracefile import write_trace
from opcov.records.options import Scope, Sources
from opcov.runtime.resources import Resources
from opcov.tracers import targets

BUNDLE = Path(__file__).parent.parent / "tracers" / "torchbench" / "traces"


def main(checkout: str, python: str, *globs: str) -> None:
    scope, sources = Scope(whole_model=False), Sources(Path(checkout), python)
    models = targets.resolve([f"torchbench:{glob}" for glob in globs], sources)
    with scratch_folder() as scratch:
        for traced in each_traced(models, scope, sources, Resources(trace_timeout=400), scratch):
            trace = traced.trace
            write_trace(trace, BUNDLE / f"{trace.model.partition(':')[2]}.json.xz")
            counts = [found.error or len(found.uses) for found in trace.modes.values()]
            print(trace.model, trace.obstacle or counts, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
