"""How many bundled models run right on torchax, before and after each fix, by plain scripts.

    python benchmarks/zoo_patch.py FOLDER [PATCH] [--shard I/N]

It draws 100 architectures and 50 generation loops, and checks their stored traces to get opcov's
ranking. Then it runs each model as `plain_script.py` does: on torchax as it is, and with PATCH.
One that only the patch cures is run with the ranking's first fixes, to find which unblocks it.
Results are kept in FOLDER, so a run that was cut off goes on where it was.
"""

import argparse
import contextlib
import copy
import functools
import importlib.util
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import warnings
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import plain_script
import torch
from measuring import opcov

from opcov.backends import lowering_library
from opcov.backends.jax_patches.draft import Draft
from opcov.backends.jax_patches.shipped import with_shipped
from opcov.formats.runfile import NAME, read_run
from opcov.records.run import RunRecord
from opcov.tracers import targets

ARCHITECTURES, LOOPS, FIXES, SEED, _SECONDS = 100, 50, 10, 27, 150
INSTALLED = Path(importlib.util.find_spec("torchax").origin).parent


def checked(
    folder: Path, backend: str = "torchax", architectures: int = ARCHITECTURES, loops: int = LOOPS
) -> RunRecord:
    if not (folder / "run" / NAME).exists():
        names = [trace.model for trace in targets.resolve(["zoo:*"]) if not trace.obstacle]
        generating = [name for name in names if name.endswith(".generate")]
        draw = random.Random(SEED).sample
        drawn = draw([name for name in names if name not in generating], architectures)
        drawn += draw(generating, loops)
        # A glob takes the stored trace, where a plain name would build the model.
        globs = [f"{name[:-1]}[{name[-1]}]" for name in drawn]
        options = ("--backend", backend, "--mode", "eager", "--no-guides")
        opcov("check", *globs, *options, "--out", folder / "run")
    return read_run(folder / "run")


def copy_of_torchax(folder: Path) -> Path:
    shutil.copytree(INSTALLED, folder / "torchax")
    return folder


def build_with(patch: Path, folder: Path) -> Path:
    if not folder.exists():
        subprocess.run(["git", "init", "-q", copy_of_torchax(folder)], check=True)
        subprocess.run(["git", "apply", patch.absolute()], cwd=folder, check=True)
    return folder


def builds_by_rank(run: RunRecord, folder: Path) -> list[Path]:
    """The Nth has opcov's lowerings for the ranking's first N blockers."""
    ranking, draft = run.ranking[:FIXES], Draft(INSTALLED)
    builds = [folder / f"fixes-{row.rank}" for row in ranking]
    for row, build in zip(ranking, builds, strict=True) if not builds[-1].exists() else ():
        calls = {case.op for case in run.verdicts if row.id in case.blockers}
        draft = with_shipped(draft, next(lowering_library.candidates(row.op, calls), ()))
        copy_of_torchax(build)
        for file, text in draft.texts.items():
            (build / "torchax" / file).write_text(text)
    return builds


def in_a_fork(function: Callable[[], Any]) -> Any:
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        try:
            os.write(writing, json.dumps(function()).encode())
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading, "rb") as pipe:
        answer = pipe.read()
    os.waitpid(child, 0)
    return json.loads(answer) if answer else None


def result_on(build: Path, name: str, reference: plain_script.Reference) -> list[str]:
    def judged() -> tuple[str, str]:
        signal.alarm(_SECONDS)
        sys.path.insert(0, str(build))
        importlib.import_module("torchax")
        return plain_script.compared(
            reference, lambda: plain_script.run(name, "eager", "jax", torch.float32), 1
        )

    return in_a_fork(judged) or ["dies", ""]


def results_of(name: str, patched: Path | None, by_rank: list[Path]) -> dict[str, Any]:
    model = plain_script.build(name, 0)

    def rebuilt(_: str, seed: int) -> Any:
        torch.manual_seed(seed)
        return copy.deepcopy(model)

    plain_script.build = rebuilt
    reference = plain_script.reference_of(
        functools.partial(plain_script.run, name, "eager", "cpu", torch.float32)
    )
    found: dict[str, Any] = {"before": result_on(INSTALLED.parent, name, reference)}
    if patched:
        found["after"] = result_on(patched, name, reference)
        if found["before"][0] != "right" == found["after"][0]:
            is_right = lambda build: result_on(build, name, reference)[0] == "right"  # noqa: E731
            found["unblocked by"] = 1 + bisect_left(by_rank, True, key=is_right)
    return found


def summarise(run: RunRecord, results: dict[str, dict[str, Any]]) -> None:
    for is_loop, title in ((False, "architectures"), (True, "generation loops")):
        own = [row for name, row in results.items() if name.endswith(".generate") == is_loop]
        for side in ("before", "after"):
            tally = Counter(row.get(side, ["not run"])[0] for row in own)
            print(f"{len(own)} {title}, {side} the patch: {dict(tally)}")
    real = Counter(row.get("unblocked by") for row in results.values())
    for row in run.ranking[:FIXES]:
        print(f"{row.rank:>2} {row.op}: predicted {row.models_unblocked}, real {real[row.rank]}")
    ranks = {row.id: row.rank for row in run.ranking}
    for row in (row for row in run.models if row.model in results):
        found, rank = results[row.model], max((ranks[b.id] for b in row.blockers), default=None)
        is_right = {side: found.get(side, [""])[0] == "right" for side in ("before", "after")}
        is_predicted = found.get("unblocked by") == (rank and min(rank, FIXES + 1))
        if is_right["before"] == bool(rank) or not (is_right["after"] and is_predicted):
            print(f"{row.model} is {row.status} (rank {rank}), and live: {found}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("patch", type=Path, nargs="?")
    parser.add_argument("--shard", default="1/1", help="for running several at once")
    options = parser.parse_args()
    folder, (index, count) = options.folder.absolute(), map(int, options.shard.split("/"))
    (folder / "results").mkdir(parents=True, exist_ok=True)
    run = checked(folder)
    patched = options.patch and build_with(options.patch, folder / "patched")
    by_rank = builds_by_rank(run, folder)
    # Most of what a model compiles is the same on every build.
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder / "programs")
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    for module in ("jax", "flax", "optax", "timm", "opcov.tracers.zoo.transformers_models"):
        with contextlib.suppress(ImportError):
            importlib.import_module(module)
    importlib.import_module("transformers.models.llama.modeling_llama")
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.backends.mha.set_fastpath_enabled(False)
    files = {
        row.model: folder / "results" / f"{row.model.partition(':')[2]}.json" for row in run.models
    }
    for name, file in list(files.items())[index - 1 :: count]:
        if not file.exists():
            found = in_a_fork(functools.partial(results_of, name, patched, by_rank))
            file.write_text(json.dumps(found or {"before": ["no reference", ""]}))
    summarise(run, {n: json.loads(file.read_text()) for n, file in files.items() if file.exists()})


if __name__ == "__main__":
    main()
