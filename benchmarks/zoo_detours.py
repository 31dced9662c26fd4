"""Whether the ranking for torch_xla predicts what plain scripts show.

    python benchmarks/zoo_detours.py FOLDER

opcov has no patch for torch_xla, so running an op on the CPU stands for fixing it. This checks the
stored traces of a sample, and then runs as plain scripts all of it that is not `ready`, and some
that is. Those that fail are run again with the ranking's first op on the CPU, its first two, and
so on. Each round is kept in FOLDER.
"""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from agreement import kept, run_live
from zoo_patch import checked

from opcov.runtime.environments import resolve_backend

BACKEND, ARCHITECTURES, LOOPS, FIXES, READY = "torch_xla", 40, 20, 5, 8


def results(models: list[str], on_cpu: list[str]) -> list[list[str]]:
    os.environ["OPS_ON_CPU"] = " ".join(on_cpu)
    script = partial(run_live, resolve_backend(BACKEND), "eager", "float32")
    with ThreadPoolExecutor(2) as pool:
        halves = filter(None, (models[::2], models[1::2]))
        return [row for rows in pool.map(script, halves) for row in rows]


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    run = checked(folder, BACKEND, ARCHITECTURES, LOOPS)
    statuses, ranking = {row.model: row.status for row in run.models}, run.ranking[:FIXES]
    ready = [model for model, status in statuses.items() if status == "ready"]
    failing = [model for model in statuses if model not in ready[READY:]]
    for count in range(len(ranking) + 1):
        on_cpu = [row.op for row in ranking[:count]]
        found = kept(folder / f"round-{count}.json", partial(results, failing, on_cpu))
        right = [model for model, result, _ in found if result == "right"]
        failing = [model for model in failing if model not in right]
        if count:
            row = ranking[count - 1]
            print(f"{count} {row.op}: predicted {row.models_unblocked}, real {len(right)}")
        else:
            print(f"Of {len(found)}, right as they are:", {m: statuses[m] for m in right})
    print("Still failing:", {model: statuses[model] for model in failing})


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
