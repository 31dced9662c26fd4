"""Plant faults that only a whole model shows, and see whether opcov finds and locates each.

    python benchmarks/model_faults/run.py FOLDER [--all] [--only GLOB] [--seconds N]

A setting is a model, a backend, a dtype and whether it samples. It is checked healthy and with a
fault, each from an empty cache on one core. By default each model and backend gets two settings
with one fault each, in rotation; `--all` tries every fault in every setting. Results are kept in
FOLDER, so a run that `--seconds` cut off goes on where it was.
"""

import argparse
import fnmatch
import itertools
import json
import os
import subprocess
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from planted_models import MODELS

HERE = Path(__file__).parent.absolute()
BACKENDS = ("torchax", "torch_xla")
DTYPES = ("float32", "bfloat16")
FAULTS = ("scaled_output", "dropped_residual", "wrong_fusion", "stale_buffer")
FEW_CALLS, COST = 5, 10


@dataclass(frozen=True)
class Check:
    model: str
    backend: str
    dtype: str
    samples: bool
    fault: str

    def __str__(self) -> str:
        way = "sampled" if self.samples else "plain"
        return f"{self.model}-{self.backend}-{self.dtype}-{way}-{self.fault or 'healthy'}"


def planted(every: bool) -> Iterator[Check]:
    """Each of two rounds has every model on both backends, so that half a run is a fair sample."""
    for turn, (m, model), (b, backend) in itertools.product(
        (0, 1), *map(enumerate, (MODELS, BACKENDS))
    ):
        dtype = DTYPES[(m + b + turn) % 2]
        due = (bool((m // 2 + turn) % 2), FAULTS[(m // 4 + m + 2 * b + turn) % 4])
        for samples, fault in itertools.product((False, True), FAULTS) if every else [due]:
            yield Check(model, backend, dtype, samples, fault)


def run(check: Check, folder: Path, deadline: float) -> None:
    place = folder / str(check)
    if (place / "seconds").exists() or time.monotonic() > deadline:
        return
    place.mkdir(exist_ok=True)
    (place / "target.py").write_text(
        "import planted_models, torch\n\ndef build():\n"
        f"    return planted_models.build({check.model!r}, torch.{check.dtype}, {check.samples})\n"
    )
    options = ("--backend", check.backend, "--mode", "eager", "--workers", "1", "--no-cache")
    command = ("check", place / "target.py", *options, "--import", "planted_fault", "--out", place)
    variables = {"PYTHONPATH": str(HERE), "PLANTED_FAULT": check.fault}
    start = time.monotonic()
    subprocess.run(
        [sys.executable, "-m", "opcov", *command],
        env=os.environ | variables | {"OPCOV_CACHE_DIR": str(place / "cache")},
        stdout=subprocess.DEVNULL,
        check=True,
    )
    (place / "seconds").write_text(str(time.monotonic() - start))


def outcome(check: Check, folder: Path) -> tuple[dict, float] | None:
    place = folder / str(check)
    if not (place / "seconds").exists():
        return None
    (row,) = json.loads((place / "run.json").read_text())["models"]
    return row, float((place / "seconds").read_text())


def report(checks: list[Check], folder: Path) -> None:
    tallies, twins, costs = defaultdict(Counter), set(), []
    for check in checks:
        twin = replace(check, fault="")
        faulty, healthy = outcome(check, folder), outcome(twin, folder)
        if not (faulty and healthy):
            continue
        tally, row, cost = tallies[check.backend, check.dtype], faulty[0], faulty[1] / healthy[1]
        known = {blocker["id"] for blocker in healthy[0]["blockers"]}
        new = [blocker for blocker in row["blockers"] if blocker["id"] not in known]
        calls = [each for blocker in new for each in blocker["calls"]]
        is_placed = all(blocker["source"] for blocker in new) and bool(new)
        is_located = is_placed and sum(each["count"] for each in calls) <= FEW_CALLS
        tally.update(["faults", row["status"], *["located"] * (is_located and cost <= COST)])
        scripts = ("repro/*.py", ".private/*.py")
        tally["with a repro"] += any(any((folder / str(check)).glob(each)) for each in scripts)
        costs.append(cost)
        print(f"{check}: {row['status']} in {cost:.1f}x, {[b['op'] for b in new] or row['reason']}")
        if twin not in twins:
            twins.add(twin)
            tally.update(["twins", f"twins {healthy[0]['status']}"])
            if healthy[0]["status"] != "ready":
                why = [b["op"] for b in healthy[0]["blockers"]] or healthy[0]["reason"]
                print(f"{twin}: {healthy[0]['status']}, {why}")
    columns = ("faults", "ready", "blocked", "located", "with a repro")
    columns += ("twins", "twins ready", "twins blocked")
    print(f"\n| Backend | dtype | {' | '.join(columns)} |\n{'|---' * (len(columns) + 2)}|")
    for key, tally in (*tallies.items(), (("All", ""), sum(tallies.values(), Counter()))):
        print(f"| {' | '.join(map(str, (*key, *map(tally.__getitem__, columns))))} |")
    costs.sort()
    if costs:
        print(f"\nCost: {costs[len(costs) // 2]:.1f}x at the median, and {costs[-1]:.1f}x at most.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--all", action="store_true")
    parser.add_argument("--only", default="*")
    parser.add_argument("--seconds", type=float, default=float("inf"))
    arguments = parser.parse_args()
    folder, deadline = arguments.folder.absolute(), time.monotonic() + arguments.seconds
    folder.mkdir(parents=True, exist_ok=True)
    checks = [c for c in planted(arguments.all) if fnmatch.fnmatch(str(c), arguments.only)]
    both = dict.fromkeys(each for check in checks for each in (replace(check, fault=""), check))
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda check: run(check, folder, deadline), both))
    report(checks, folder)


if __name__ == "__main__":
    main()
