"""Whether ten times the cases take ten times as long, in the same memory and open files.

    python benchmarks/scaling.py [BACKEND] [CASES]

Every case has a shape of its own, so each one is compiled.
"""

import sys
import tempfile
from pathlib import Path

import torch
from measuring import measured, opcov

from opcov.calls import input_values
from opcov.formats.tracefile import write_trace
from opcov.records.cases import Call, Case
from opcov.records.traces import Recording, Trace, Use

_OPS = ("torch.tanh", "torch.sum", "torch.nn.functional.relu", "torch.exp")


def trace_of(count: int) -> Trace:
    uses = []
    for number in range(count):
        values = torch.randn(2 + number % 97, 2 + number // 97)
        spec = input_values.with_values(
            input_values.layout_of(values, host=False, requires_grad=False), values
        )
        uses.append(
            Use(Case(Call(_OPS[number % len(_OPS)], [{"tensor": 0}], outputs=(1,)), (spec,)))
        )
    return Trace("many_shapes", {"eager": Recording(tuple(uses))})


def main(backend: str = "torchax", cases: str = "500") -> None:
    with tempfile.TemporaryDirectory() as folder:
        path, seconds = Path(folder, "trace.json"), []
        for count in (int(cases), 10 * int(cases)):
            write_trace(trace_of(count), path)
            with measured() as cost:
                opcov(
                    "check",
                    path,
                    "--backend",
                    backend,
                    "--mode",
                    "eager",
                    "--no-cache",
                    "--out",
                    folder,
                )
            largest = f"{cost.process_gib:.2f} GiB and {cost.open_files} open files"
            print(f"{count} cases: {cost}; no process had over {largest}")
            seconds.append(cost.seconds)
    print(f"{seconds[1] / seconds[0]:.1f} times as long")


if __name__ == "__main__":
    main(*sys.argv[1:])
