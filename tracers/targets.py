"""What users name on the command line. Nothing here imports torch."""

import fnmatch
import functools
import re
import subprocess
import sys
from collections.abc import Collection, Sequence
from pathlib import Path

from opcov.errors import OpcovError, suggestion
from opcov.formats.tracefile import read_trace
from opcov.records.traces import Trace
from opcov.tracers.messages import (
    LIBRARIES,
    OPINFO,
    STARTER,
    STARTER_FOLDER,
    TORCHBENCH,
    Target,
    unknown_target,
)
from opcov.tracers.torchbench import suite

_FUNCTION = re.compile(r"(.+):([^\W\d]\w*)", re.DOTALL)
_MODULE = re.compile(r"[^\W\d]\w*(\.[^\W\d]\w*)*")


def name_of(model: Target | Trace) -> str:
    return model.name if isinstance(model, Target) else model.model


def starter_files() -> dict[str, Path]:
    return {f"{STARTER}:{path.stem}": path for path in sorted(STARTER_FOLDER.glob("*.json"))}


def bundled_files() -> dict[str, Path]:
    return starter_files() | suite.bundled_files()


def resolve(texts: Sequence[str], torchbench: Path | None = None) -> list[Target | Trace]:
    """The models that the texts name, in order. No text at all means the starter set."""
    found: dict[str, tuple[str, Target | Trace]] = {}
    everything = f"{TORCHBENCH if torchbench else STARTER}:*"
    for text in dict.fromkeys(texts or [everything]):
        for model in _resolve_one(text, torchbench):
            name = name_of(model)
            if name in found and found[name][1] != model:
                raise OpcovError(
                    f"{found[name][0]} and {text} both give a model named {name!r}. "
                    "Rename one, or check them in separate runs."
                )
            found[name] = (text, model)
    return [model for _, model in found.values()]


def _resolve_one(text: str, torchbench: Path | None) -> Sequence[Target | Trace]:
    prefix, colon, rest = text.partition(":")
    if colon and prefix == TORCHBENCH and (checkout := suite.find_checkout(torchbench)):
        entries = suite.entries(checkout)
        return [entries[name] for name in _matching(text, entries, f"model in {checkout}")]
    if colon and prefix in (STARTER, TORCHBENCH):
        files = bundled_files()
        return [read_trace(files[name]) for name in _matching(text, files, "bundled trace")]
    if colon and prefix == OPINFO:
        names = _matching(text, _opinfo_names(), "OpInfo entry")
        return [Target(name, OPINFO, name.partition(":")[2]) for name in names]
    if rest and prefix in LIBRARIES:
        return [Target(text, prefix, rest)]

    with_function = None if Path(text).exists() else _FUNCTION.fullmatch(text)
    location, function = with_function.groups() if with_function else (text, "build")
    path = Path(location).expanduser()
    suffix = path.suffix.lower()
    if path.is_dir() and not with_function:
        return _read_folder(path)
    if path.is_file():
        if suffix == ".py":
            return [Target(path.stem, "file", str(path.resolve()), function)]
        if suffix == ".pt2":
            return [Target(path.stem, "pt2", str(path.resolve()))]
        return [read_trace(path)]
    if suffix in (".py", ".pt2", ".json") or not _MODULE.fullmatch(location):
        if colon and _MODULE.fullmatch(prefix) and not prefix.endswith(".py"):
            raise OpcovError(unknown_target(text))
        siblings = [str(other) for other in path.parent.glob("*")]
        raise OpcovError(f"{location} does not exist.{suggestion(str(path), siblings)}")
    return [Target(location.rpartition(".")[2], "module", location, function)]


def _matching(pattern: str, names: Collection[str], what: str) -> list[str]:
    found = fnmatch.filter(names, pattern)
    found = found or [name for name in names if fnmatch.fnmatch(name.lower(), pattern.lower())]
    if not found:
        hint = suggestion(pattern, names)
        raise OpcovError(f"No {what} matches {pattern!r}.{hint} See `opcov models`.")
    return found


@functools.cache
def _opinfo_names() -> list[str]:
    command = [sys.executable, "-m", "opcov.tracers.loading.opinfo"]
    listing = subprocess.run(command, capture_output=True, text=True)
    if listing.returncode:
        raise OpcovError(
            f"PyTorch's OpInfo does not load ({listing.stderr.strip().splitlines()[-1]}). "
            "Run `pip install expecttest setuptools`."
        )
    return [f"{OPINFO}:{name}" for name in listing.stdout.split()]


def _read_folder(folder: Path) -> list[Trace]:
    paths = sorted(
        path for path in folder.iterdir() if path.name.lower().endswith((".json", ".json.xz"))
    )
    if not paths:
        raise OpcovError(
            f"{folder} holds no traces. Write some with `opcov trace`, or name the model files."
        )
    return [read_trace(path) for path in paths]
