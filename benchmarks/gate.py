"""The gate's benchmarks, on scratch copies of the installed torchax.

python benchmarks/gate.py edits              cached against uncached, after each of many edits
python benchmarks/gate.py steady             twenty uncached gates, every other one under CPU load
python benchmarks/gate.py speed [BACKEND]    the bundled TorchBench traces: cold, warm and edited
python benchmarks/gate.py history            torchax 0.0.7 against a baseline from this one
"""

import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import uv
from edits import EDITS, prepend, scale, scratch_copy
from measuring import measured, opcov

MODEL = Path(__file__).with_name("gate_model.py")
_CACHED = re.compile(r"([\d,]+) came from the cache")
# That count, and the addresses of objects in error messages.
_INCIDENTAL = re.compile(rf"{_CACHED.pattern}|0x[0-9a-f]+")


def gate(folder: Path, *arguments: object, cache: Path | None = None) -> Any:
    path = os.pathsep.join(filter(None, (str(folder), os.environ.get("PYTHONPATH"))))
    files = ("--baseline", folder / "baseline", "--out", folder / "out")
    return opcov(
        "gate", *arguments, *files, PYTHONPATH=path, OPCOV_CACHE_DIR=cache or folder / "cache"
    )


def edits(folder: Path) -> None:
    scratch_copy(folder, with_additions=True)
    gate(folder, MODEL, "--mode", "eager", "--update")
    same = 0
    for name, edit in EDITS.items():
        edit(scratch_copy(folder, with_additions=True))
        with ThreadPoolExecutor() as pool:
            flags = ("--cache", "--no-cache")
            runs = list(
                pool.map(lambda flag: gate(folder, flag, "--no-guides", "--workers", 1), flags)
            )
        # The whole report must match, down to the line numbers of the causes.
        agree = len({(run.returncode, _INCIDENTAL.sub("", run.stdout)) for run in runs}) == 1
        same += agree
        reused = _CACHED.findall(runs[0].stdout)[0]
        answer = "same" if agree else "DIFFERENT"
        print(
            f"{name}: exit {runs[0].returncode}, {reused} cached, {answer}",
            flush=True,
        )
    print(f"{same} of {len(EDITS)} edits give the same answer with the cache as without")


def _spin() -> None:
    while True:
        pass


def steady(folder: Path) -> None:
    gate(folder, MODEL, "--mode", "eager", "--update")
    passed = 0
    for number in range(20):
        load = [
            multiprocessing.Process(target=_spin) for _ in range(number % 2 * (os.cpu_count() or 1))
        ]
        for process in load:
            process.start()
        try:
            passed += gate(folder, "--no-cache").returncode == 0
        finally:
            for process in load:
                process.kill()
    print(f"{passed} of 20 gates pass")


def speed(folder: Path, backend: str = "torchax", cache: str | None = None) -> None:
    """Given the `cache` that a check of the suite left, the first step is not a cold one."""

    def timed(title: str, *arguments: object) -> None:
        with measured() as cost:
            done = gate(folder, *arguments, cache=Path(cache) if cache else None)
        lines = done.stdout.splitlines()
        print(f"{title}: {cost}, exit {done.returncode}\n  {lines[0]}\n  {lines[-1]}", flush=True)

    package = scratch_copy(folder) if backend == "torchax" else None
    timed("recording", "torchbench:*", "--backend", backend, "--update")
    timed("unchanged")
    if package:
        prepend("_aten_gelu", "unused = 0")(package)
        timed("gelu edited")
        scale("_aten_gelu")(package)
        timed("gelu broken")
    else:
        timed("an empty cache, with --op gelu", "--op", "gelu", "--no-cache")


def history(folder: Path, *targets: str) -> None:
    gate(folder, *targets, "--mode", "eager", "--update")
    install = [
        uv.find_uv_bin(),
        "pip",
        "install",
        "--quiet",
        "--python",
        sys.executable,
        "--no-deps",
    ]
    subprocess.run([*install, "--target", folder, "torchax==0.0.7"], check=True)
    done = gate(folder, "--no-guides")
    print(*(line for line in done.stdout.splitlines() if line[:1].strip()), sep="\n")
    print(f"exit {done.returncode}")


if __name__ == "__main__":
    benchmarks: dict[str, Any] = {each.__name__: each for each in (edits, steady, speed, history)}
    if len(sys.argv) < 2 or sys.argv[1] not in benchmarks:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as name:
        benchmarks[sys.argv[1]](Path(name), *sys.argv[2:])
