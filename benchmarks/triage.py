"""A second opinion on failures drawn at random from stored runs.

    python benchmarks/triage.py TRACES FOLDER...

Each is run in a fresh worker with plain `.to(device)` and compared within 1e-3, without opcov's
judge. Those that this does not confirm are listed, to be read one by one.
"""

import contextlib
import random
import sys
import tempfile
from collections import Counter
from pathlib import Path

from opcov.checking.checker import cases_of
from opcov.formats.runfile import read_run
from opcov.records.backends import Settings
from opcov.runtime.environments import resolve_backend
from opcov.runtime.worker_pool import Limits, Lost, Pool, Server
from opcov.tracers.targets import resolve

DRAWN = 100


def main(traces: str, *folders: str) -> None:
    cases = cases_of(resolve([traces]))
    rows = [
        row for folder in folders for row in read_run(Path(folder))["verdicts"] if row["blockers"]
    ]
    drawn, opinions = random.Random(0).sample(rows, DRAWN), Counter()
    for name in sorted({row["backend"] for row in drawn}):
        backend, own = resolve_backend(name), [row for row in drawn if row["backend"] == name]
        by_case = {row["case"]: row for row in own}
        variables = backend.environment() | {"PYTHONPATH": str(Path(__file__).parent)}
        with (
            tempfile.TemporaryDirectory() as scratch,
            contextlib.closing(Server(Path(scratch))) as server,
        ):
            server.execute(
                backend.python, variables, "plainly:Plainly", backend.adapter, name, Settings()
            )
            jobs = [[cases[row["case"]]] for row in own]
            for done in Pool(server, Limits(2, 120, 8 << 30)).run(jobs, single_use=True):
                opinion = "dies" if isinstance(done.result, Lost) else done.result
                opinions[opinion] += 1
                if opinion in ("agrees", "random"):
                    row = by_case[done.job.id]
                    print(opinion, *(row[key] for key in ("backend", "mode", "call", "detail")))
    print(f"Of {DRAWN} drawn from {len(rows)} failures: {dict(opinions)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
