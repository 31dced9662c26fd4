"""Plant faults in the torchax lowerings that the starter set uses, and count who notices.

    python benchmarks/call_faults/run.py [--op GLOB]... [--model GLOB] [--rounding]

Three judges see the same runs: opcov, `torch.testing.assert_close`, and the tolerance of torchax's
own op tests. The last two get opcov's inputs, and compare mutated arguments too.
"""

import argparse
import contextlib
import fnmatch
import math
import os
import sys
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path

from planting import JUDGES, Planting, Tally

from opcov.formats.files import scratch_folder
from opcov.formats.tracefile import read_trace
from opcov.records.cases import Case
from opcov.records.modes import DEFAULT_MODES
from opcov.runtime.progress import progress
from opcov.runtime.resources import Resources
from opcov.runtime.worker_pool import Limits, Lost, Pool, Server
from opcov.tracers.target_kinds import Starter

CASES_PER_LOWERING = 10
_SECONDS = 600


def spread(cases: list[Case]) -> list[Case]:
    """A few of a lowering's cases: small ones, with as many different arguments as possible."""
    seen = Counter[str]()
    ranked = []
    for case in sorted(cases, key=lambda c: sum(math.prod(spec.shape) for spec in c.tensors)):
        arguments = repr((case.call.op, case.call.args, case.call.kwargs))
        ranked.append((seen[arguments], len(ranked), case))
        seen[arguments] += 1
    return [case for *_, case in sorted(ranked)[:CASES_PER_LOWERING]]


def report(alarms: list[set[str]], tallies: list[Tally]) -> None:
    def row(title: str, found: list[set[str]]) -> None:
        counts = (sum(judge in each for each in found) for judge in JUDGES)
        cells = (f"{count} ({count / max(len(found), 1):.1%})" for count in counts)
        print(f"| {title} | {len(found)} | {' | '.join(cells)} |")

    faults = [tally for tally in tallies if tally.kind != "rewrite"]
    effective = [tally for tally in faults if tally.changed]
    print(f"{len(faults)} faults planted, of which {len(effective)} change a result.\n")
    print(f"| | Count | {' | '.join(JUDGES)} |\n|---|---|---|---|---|")
    for kind in sorted({tally.kind for tally in effective}):
        row(f"Caught: {kind}", [tally.caught_by for tally in effective if tally.kind == kind])
    row("Caught: all", [tally.caught_by for tally in effective])
    row("False alarms: healthy cases", alarms)
    row("False alarms: right rewrites", [t.caught_by for t in tallies if t.kind == "rewrite"])
    caught = [tally for tally in effective if "opcov" in tally.caught_by]
    print(
        f"\nopcov blamed the planted lowering in {sum(t.blamed for t in caught)} of {len(caught)}."
    )
    for tally in tallies:
        if tally.kind == "rewrite" and "opcov" in tally.caught_by:
            print(f"false alarm: {tally.name}")
        elif tally.kind != "rewrite" and tally.changed and not tally.blamed:
            print(f"{'misblamed' if 'opcov' in tally.caught_by else 'missed'}: {tally.name}")


def survey(pool: Pool, cases: list[Case], ops: list[str]) -> tuple[list[set[str]], list[Planting]]:
    """Who raises an alarm on each healthy case, and the lowerings that those cases reach."""
    results = {}
    with progress("unchanged torchax", len(cases)) as advance:
        for done in pool.run(cases[start : start + 32] for start in range(0, len(cases), 32)):
            results[done.job.id] = done.result
            advance()
    healthy, reaching, lowerings = [], defaultdict(dict), {}
    for case in cases:
        verdict, alarms, is_broken = results[case.id]
        if is_broken:
            continue
        healthy.append(alarms)
        for lowering in verdict.lowerings:
            # Methods of torchax's tensor class are not in its tables.
            is_wanted = any(fnmatch.fnmatch(lowering.op, glob) for glob in ops)
            if is_wanted and not lowering.id.startswith("torchax/tensor"):
                lowerings.setdefault(lowering.id, lowering)
                reaching[lowering.id][case.id] = case
    work = [
        Planting(lowerings[key], spread(list(found.values()))) for key, found in reaching.items()
    ]
    return healthy, work


def plant_all(pool: Pool, work: list[Planting]) -> list[Tally]:
    """A fault that kills its worker counts as missed by every judge."""
    tallies: dict[str, Tally] = {}
    with progress("lowerings", len(work)) as advance:
        while work:
            batches, work = [[job] for job in work], []
            for done in pool.run(batches):
                found = {tally.name: tally for tally in done.notes}
                tallies |= found
                if isinstance(done.result, Lost):
                    print(f"the worker {done.result.detail} at {done.notes[-1].name}")
                    work.append(replace(done.job, start=done.job.start + len(found)))
                else:
                    advance()
    return [tallies[name] for name in sorted(tallies)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--op", action="append", help="plant only in lowerings of these aten ops")
    parser.add_argument("--model", default="*", help="use only these starter traces")
    parser.add_argument("--rounding", action="store_true", help="multiply in bfloat16")
    arguments = parser.parse_args()
    files = Starter().bundled()
    traces = [read_trace(files[name]) for name in fnmatch.filter(files, f"*:{arguments.model}")]
    # The faults and rewrites are of forward passes, and some cannot be differentiated.
    uses = (use for trace in traces for mode in DEFAULT_MODES for use in trace.modes[mode].uses)
    by_id = {use.case.id: use.case for use in uses if not use.case.unchecked}
    cases = sorted(
        (case for case in by_id.values() if case.reader is None),
        key=lambda case: sorted(spec.shape for spec in case.tensors),
    )
    options = Resources()
    limits = Limits(options.worker_count(), _SECONDS, options.memory_bytes(options.worker_count()))
    with scratch_folder() as scratch, contextlib.closing(Server(scratch)) as server:
        folders = (Path(__file__).parent, Path(__file__).parents[2] / "tests" / "plugin")
        search_path = os.pathsep.join([*map(str, folders), os.environ.get("PYTHONPATH", "")])
        imports = ["rounding_matmuls"] * arguments.rounding
        server.execute(sys.executable, {"PYTHONPATH": search_path}, "planting:Handler", *imports)
        pool = Pool(server, limits)
        healthy, work = survey(pool, cases, arguments.op or ["*"])
        tallies = plant_all(pool, work)
    print(f"{len(cases)} cases, {len(cases) - len(healthy)} of them failing with no fault planted.")
    print(f"{len(work)} lowerings, each checked on up to {CASES_PER_LOWERING} of its cases.")
    report(healthy, tallies)


if __name__ == "__main__":
    main()
