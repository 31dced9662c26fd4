"""Compare opcov's statuses with plain scripts that run each model on the backend.

    python benchmarks/agreement.py FOLDER [--only GLOB] [--seconds N]

The plain side is `plain_script.py`, which uses no opcov. Results are kept in FOLDER, so a run that
`--seconds` cut off goes on where it was. `--only` matches names such as
`torchax-train-float32-idioms`.
"""

import argparse
import fnmatch
import functools
import json
import os
import subprocess
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import small_programs
from measuring import opcov

from opcov.runtime.environments import BackendSpec, resolve_backend

ROOT = Path(__file__).parent.parent
BACKENDS = ("torchax", "torch_xla")
LIBRARY_MODELS = {
    "eager": "torchvision:squeezenet1_1 torchvision:shufflenet_v2_x0_5 timm:test_efficientnet "
    "timm:test_convnext timm:test_nfnet hf:electra hf:segformer",
    "export": "timm:test_resnet timm:test_vit2",
    "jit": "timm:test_byobnet timm:test_vit3",
    "train": "timm:test_vit timm:test_convnext2 timm:test_efficientnet_ln timm:test_resnet",
}
_AT_ONCE = 24
_IN_HALVES = ("programs", "libraries")


def groups(folder: Path) -> Iterator[tuple[str, str, str, list[str]]]:
    """Each backend, mode and source with its targets."""
    for backend in BACKENDS:
        for mode, models in LIBRARY_MODELS.items():
            if mode == "export":
                continue
            own = small_programs.IDIOMS.get(mode, {})
            yield (
                backend,
                mode,
                "idioms",
                [str(small_programs.write(*pair, folder)) for pair in own.items()],
            )
            for source, listing in (("programs", "truth.json"), ("cases", "expected.json")):
                entries = json.loads((ROOT / "tests" / source / listing).read_text())
                files = (e["file"] for e in entries if (e["backend"], e["mode"]) == (backend, mode))
                yield backend, mode, source, [str(ROOT / "tests" / source / file) for file in files]
            # The interpreter that opcov builds for torch_xla has torchvision alone.
            has_all = backend == BACKENDS[0]
            names = [name for name in models.split() if has_all or name.startswith("torchvision")]
            yield backend, mode, "libraries", names


def converter_groups(folder: Path) -> Iterator[tuple[str, str, str, list[str]]]:
    """The same programs, of which those that PyTorch exports count."""
    own = small_programs.IDIOMS["eager"] | small_programs.IDIOMS["export"]
    files = [str(small_programs.write(*pair, folder)) for pair in own.items()]
    for backend in (*BACKENDS, "onnx"):
        yield backend, "export", "idioms", files
        yield backend, "export", "cases", sorted(map(str, (ROOT / "tests" / "cases").glob("*.py")))
        if backend != "torch_xla":
            yield backend, "export", "libraries", LIBRARY_MODELS["export"].split()


def run_live(backend: BackendSpec, mode: str, dtype: str, targets: list[str]) -> list[list[str]]:
    # The live side may need the model libraries, which only this interpreter has.
    search_path = [*map(_site_packages, (backend.python, sys.executable)), str(ROOT)]
    done = subprocess.run(
        [
            backend.python,
            Path(__file__).with_name("plain_script.py"),
            backend.name,
            mode,
            dtype,
            *targets,
        ],
        env={**os.environ, **backend.environment(), "PYTHONPATH": os.pathsep.join(search_path)},
        capture_output=True,
        text=True,
        check=True,
    )
    return [json.loads(line) for line in done.stdout.splitlines()]


@functools.cache
def _site_packages(python: str) -> str:
    script = "import sysconfig; print(sysconfig.get_path('purelib'))"
    return subprocess.check_output([python, "-c", script], text=True).strip()


def kept(path: Path, measure: Callable[[], list]) -> list:
    if not path.exists():
        path.write_text(json.dumps(measure()))
    return json.loads(path.read_text())


def run_opcov(backend: str, mode: str, dtype: str, targets: list[str], folder: Path) -> list[dict]:
    options = ("--backend", backend, "--mode", mode, "--no-guides", "--out", folder / "out")
    options += ("--dtype", dtype) * (dtype != "float32")
    return json.loads(opcov("check", *targets, *options, "--json").stdout)["models"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", default="*")
    parser.add_argument("--seconds", type=float, default=float("inf"))
    arguments = parser.parse_args()
    folder, deadline = arguments.folder.absolute(), time.monotonic() + arguments.seconds
    folder.mkdir(parents=True, exist_ok=True)
    tallies, models, failing = defaultdict(Counter), set(), set()
    sets = [("float32", *group) for group in groups(folder)]
    sets += [("bfloat16", *group) for _, *group in sets if group[2] in _IN_HALVES]
    sets += [("float32", *group) for group in converter_groups(folder)]
    for dtype, backend, mode, source, every in sets:
        name = f"{backend}-{mode}-{dtype}-{source}"
        for start in (
            range(0, len(every), _AT_ONCE) if fnmatch.fnmatch(name, arguments.only) else ()
        ):
            targets, stem = every[start : start + _AT_ONCE], f"{name}-{start}"
            if time.monotonic() > deadline and not (folder / f"{stem}.json").exists():
                print(f"not run: {stem}")
                continue
            plain = functools.partial(run_live, resolve_backend(backend), mode, dtype, targets)
            checked = functools.partial(run_opcov, backend, mode, dtype, targets, folder)
            with ThreadPoolExecutor(1) as beside:
                running = beside.submit(kept, folder / f"{stem}.plain.json", plain)
                rows, lives = kept(folder / f"{stem}.json", checked), running.result()
            for (_, result, detail), row in zip(lives, rows, strict=True):
                wanted = "ready" if result == "right" else "blocked"
                verdict = "agree" if row["status"] == wanted else f"false {row['status']}"
                verdict = verdict if row["status"] in ("ready", "blocked") else "no answer"
                if result != "no reference":
                    tallies[backend, mode, dtype].update(
                        ["results", verdict, *["fail"] * (result != "right")]
                    )
                    models.add(row["model"])
                    failing.update([row["model"]] * (result != "right"))
                if verdict != "agree" or result == "no reference":
                    why = [f"{b['op']}: {b['detail']}" for b in row["blockers"]] or row["reason"]
                    print(
                        f"{verdict}: {row['model']}, {backend}, {mode}: {result} {detail!r}; {why}"
                    )
    columns = ("results", "fail", "agree", "false ready", "false blocked", "no answer")
    print(f"\n| Backend | Mode | dtype | {' | '.join(columns)} |\n{'|---' * 9}|")
    for key, tally in (*tallies.items(), (("all", "", ""), sum(tallies.values(), Counter()))):
        print(f"| {' | '.join(map(str, (*key, *map(tally.__getitem__, columns))))} |")
    print(f"\n{len(models)} models and programs, of which {len(failing)} fail somewhere.")


if __name__ == "__main__":
    main()
