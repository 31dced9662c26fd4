"""Whether the programs that opcov spares XLA give the bits that XLA's own would.

    python benchmarks/shared_programs.py [--seconds 120] [--seed 0]

It checks cases on torchax, in turn from the bundled models and from OpInfo, the latter in a random
dtype and with hostile values too. Each program that is not compiled is then compiled after all.
"""

import argparse
import itertools
import random
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np

from opcov.gate.by_diff import bundled_calls
from opcov.records.backends import Settings
from opcov.records.cases import Case
from opcov.records.gate import ExamineJob, SampleJob, VaryJob
from opcov.tracers.loading import opinfo
from opcov.worker.gate.seeds import run_samples
from opcov.worker.jobs import Checker
from opcov.worker.vary.cases import run_vary

DTYPES = ("float32", "float32", "bfloat16", "float16", "complex64", "int64", "uint8", "bool")


def cases(generator: random.Random) -> Iterator[Case]:
    rows, entries = bundled_calls.load(is_cached=True).rows, sorted(opinfo.entries())
    while True:
        yield msgspec.msgpack.decode(generator.choice(rows), type=bundled_calls.Row).case
        job = SampleJob(generator.choice(entries), generator.choice(DTYPES), (), 0, 3)
        if samples := run_samples(job).cases:
            yield (sample := generator.choice(samples))
            yield from run_vary(VaryJob(sample, "values")).cases


def bits(array: Any) -> tuple[object, ...]:
    """Which NaN it is does not count."""
    values = np.asarray(array)
    numbers = np.where(values != values, np.zeros_like(values), values)
    return array.aval, array.committed, (values != values).tobytes(), numbers.tobytes()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    checker = Checker("opcov.backends.torchax:Torchax", "torchax", Settings())
    checker.start()
    from jax._src import pjit

    shared, counts, is_same = pjit._pjit_call_impl_python, Counter[str](), dict[Any, bool]()

    def compared(*arguments: Any, **params: Any) -> Any:
        found, jaxpr = shared(*arguments, **params), params["jaxpr"]
        if found[1] is None:
            compiled = shared.__wrapped__(*arguments, **params)
            agrees = list(map(bits, found[0])) == list(map(bits, compiled[0]))
            if not agrees and is_same.get(jaxpr, True):
                print(f"This differs:\n{jaxpr}", flush=True)
            counts["calls"] += 1
            is_same[jaxpr] = agrees and is_same.get(jaxpr, True)
        return found

    pjit._pjit_call_impl_python = compared
    end = time.monotonic() + options.seconds
    for case in itertools.takewhile(
        lambda _: time.monotonic() < end, cases(random.Random(options.seed))
    ):
        checker.run(ExamineJob(case, "glance"), lambda _: None)
        counts["cases"] += 1
    differing = list(is_same.values()).count(False)
    print(f"{differing} of {len(is_same):,} programs differ, in", dict(counts))


if __name__ == "__main__":
    main()
