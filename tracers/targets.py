"""What users name on the command line. Nothing here imports torch."""

import fnmatch
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from opcov.errors import OpcovError, suggestion
from opcov.records import Trace
from opcov.tracefile import read_trace

STARTER = "starter"
LIBRARIES = ("torchvision", "timm", "hf")
_STARTER_FOLDER = Path(__file__).parent / STARTER
_FUNCTION = re.compile(r"(.+):([^\W\d]\w*)", re.DOTALL)
_MODULE = re.compile(r"[^\W\d]\w*(\.[^\W\d]\w*)*")


@dataclass(frozen=True)
class Target:
    """A model that has yet to be traced."""

    name: str
    # `file`, `module`, `pt2`, `object`, or one of LIBRARIES.
    kind: str
    location: str = ""
    function: str = "build"


def name_of(model: Target | Trace) -> str:
    return model.name if isinstance(model, Target) else model.model


def starter_files() -> dict[str, Path]:
    return {f"{STARTER}:{path.stem}": path for path in sorted(_STARTER_FOLDER.glob("*.json"))}


def resolve(texts: Sequence[str]) -> list[Target | Trace]:
    """The models that the texts name, in order. No text at all means the starter set."""
    found: dict[str, tuple[str, Target | Trace]] = {}
    for text in dict.fromkeys(texts or [f"{STARTER}:*"]):
        for model in _resolve_one(text):
            name = name_of(model)
            if name in found and found[name][1] != model:
                raise OpcovError(
                    f"{found[name][0]} and {text} both give a model named {name!r}. "
                    "Rename one, or check them in separate runs."
                )
            found[name] = (text, model)
    return [model for _, model in found.values()]


def _resolve_one(text: str) -> Sequence[Target | Trace]:
    prefix, colon, rest = text.partition(":")
    if colon and prefix == STARTER:
        files = starter_files()
        names = fnmatch.filter(files, text)
        if not names:
            hint = suggestion(text, files)
            raise OpcovError(f"No bundled trace matches {text!r}.{hint} See `opcov models`.")
        return [read_trace(files[name]) for name in names]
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


def _read_folder(folder: Path) -> list[Trace]:
    paths = sorted(path for path in folder.iterdir() if path.suffix.lower() == ".json")
    if not paths:
        raise OpcovError(
            f"{folder} holds no traces. Write some with `opcov trace`, or name the model files."
        )
    return [read_trace(path) for path in paths]


def unknown_target(text: str) -> str:
    _, colon, rest = text.partition(":")
    spelled = [f"{kind}:{rest}" for kind in (*LIBRARIES, STARTER)] if colon else starter_files()
    return f"Unknown target {text!r}.{suggestion(text, spelled)} See `opcov models` for the forms."
