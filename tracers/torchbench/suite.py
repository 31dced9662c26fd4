"""Which models a checkout holds, and why one of them has no trace. Nothing here imports torch."""

import importlib.util
import subprocess
from dataclasses import replace
from pathlib import Path

from opcov.errors import OpcovError
from opcov.records.traces import Trace
from opcov.tracers import bundles
from opcov.tracers.messages import Target
from opcov.tracers.obstacles import Cause, with_obstacle

NAME = "torchbench"
PACKAGE = "torchbenchmark"
GROUPS = ("models", "canary_models")
_BUNDLE = Path(__file__).with_name("traces")
_CAUSES: tuple[Cause, ...] = (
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
)


def bundled_files() -> dict[str, Path]:
    return bundles.files_in(_BUNDLE, NAME)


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
    """Add where a model came from and, if it has no recording, why."""
    folder = Path(target.location)
    versions = {NAME: commit_of(folder.parents[2]), **trace.versions}
    return with_obstacle(replace(trace, versions=versions), folder.parent.name, _CAUSES)
