"""Write the bundled TorchBench traces: make_torchbench_traces.py CHECKOUT PYTHON [GLOB...]"""

import sys
from pathlib import Path

from opcov.files import scratch_folder
from opcov.options import Options
from opcov.tracefile import write_trace
from opcov.tracers import targets
from opcov.tracing import each_traced

BUNDLE = Path(__file__).parent.parent / "tracers" / "torchbench" / "traces"


def main(checkout: str, python: str, *globs: str) -> None:
    options = Options(whole_model=False, torchbench_python=python, trace_timeout=400)
    models = targets.resolve([f"torchbench:{glob}" for glob in globs], Path(checkout))
    with scratch_folder() as scratch:
        for traced in each_traced(models, options, scratch):
            trace = traced.trace
            write_trace(trace, BUNDLE / f"{trace.model.partition(':')[2]}.json.xz")
            counts = [found.error or len(found.uses) for found in trace.modes.values()]
            print(trace.model, trace.obstacle or counts, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
