"""Which models a checkout holds, and why one of them has no trace. Nothing here imports torch."""

import importlib.util
import re
import subprocess
from dataclasses import replace
from pathlib import Path
from typing import Any

from opcov.errors import OpcovError
from opcov.records.traces import Obstacle, Trace
from opcov.tracers.messages import Target

NAME = "torchbench"
PACKAGE = "torchbenchmark"
GROUPS = ("models", "canary_models")
_BUNDLE = Path(__file__).with_name("traces")
_SUFFIX = ".json.xz"
# The first row whose pattern is in the error gives its cause and way out.
_CAUSES: tuple[tuple[Any, str, str], ...] = (
    ("time", "gave no answer in", "Raise --trace-timeout."),
    (
        "memory",
        "memory limit|want of memory|MemoryError|allocate memory",
        "Raise --memory, or pass --workers 1.",
    ),
    (
        "missing package",
        "ModuleNotFoundError|ImportError|PackageNotFoundError|DistributionNotFound",
        "Install the model's requirements for the interpreter that traces it.",
    ),
    (
        "data",
        "huggingface|Hugging ?Face|from the Hub",
        "Put the model's config.json in the Hugging Face cache.",
    ),
    (
        "data",
        "FileNotFound|No such file|does(n't| not) exist|install\\.py|[Dd]ownload|no network|ataset",
        "Run the model's install.py in the checkout, to fetch its data.",
    ),
    ("CUDA", "(?i)cuda|nvidia|nccl|gpu", "It needs a real GPU. Build it in a model file instead."),
    ("other", "", "Build the model in a file of your own, and give that as the target."),
)


def bundled_files() -> dict[str, Path]:
    paths = sorted(_BUNDLE.glob(f"*{_SUFFIX}"))
    return {f"{NAME}:{path.name.removesuffix(_SUFFIX)}": path for path in paths}


def find_checkout(given: Path | None) -> Path | None:
    """The checkout to trace from: the one given, else an importable one, else none."""
    if given is None:
        spec = importlib.util.find_spec(PACKAGE)
        root = Path(spec.origin).parent.parent if spec and spec.origin else None
        # Packages of this name on PyPI are not TorchBench, and have no models.
        return root if root and entries(root) else None
    given = given.expanduser().resolve()
    for root in (given, given.parent):
        if root / PACKAGE in (given, given / PACKAGE) and entries(root):
            return root
    raise OpcovError(
        f"{given} is not a TorchBench checkout: it has no {PACKAGE}/models. "
        "Give the folder of a clone of pytorch/benchmark."
    )


def entries(root: Path) -> dict[str, Target]:
    """Every folder of a model, whether or not it would load."""
    found: dict[str, Target] = {}
    for group in GROUPS:
        for folder in sorted((root / PACKAGE / group).glob("*/")):
            if folder.is_dir() and not folder.name.startswith((".", "__")):
                name = f"{NAME}:{folder.name}"
                name += "_canary" * (name in found)
                found[name] = Target(name, NAME, str(folder))
    return found


def commit_of(root: Path) -> str:
    command = ["git", "--git-dir", str(root / ".git"), "rev-parse", "HEAD"]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return "unknown"


def with_ledger_entry(trace: Trace, target: Target) -> Trace:
    """Add where a model came from and, if it has no recording, why. No local path is kept."""
    folder = Path(target.location)
    modes = {
        mode: replace(found, error=found.error and _without_paths(found.error))
        for mode, found in trace.modes.items()
    }
    errors = [recording.error for recording in modes.values() if recording.error]
    obstacle = None
    if len(errors) == len(modes):
        cause, _, way_out = next(row for row in _CAUSES if re.search(row[1], errors[0]))
        obstacle = Obstacle(cause, errors[0], way_out)
    versions = {NAME: commit_of(folder.parents[2]), **trace.versions}
    return replace(
        trace, modes=modes, versions=versions, group=folder.parent.name, obstacle=obstacle
    )


def _without_paths(text: str) -> str:
    text = re.sub(rf"(?<![\w:/])/[^\s'\"]*/(?={PACKAGE}/)", "", text)
    text = re.sub(r"(?<![\w:/])/[^\s'\"]*/site-packages/", "", text)
    return re.sub(r"(?<![\w:/.])/(?:[^\s'\"/]+/)+", "", text)
