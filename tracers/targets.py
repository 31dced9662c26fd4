"""What users name on the command line. Nothing here imports torch."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from opcov.errors import OpcovError, suggestion
from opcov.formats.tracefile import read_trace
from opcov.records.options import Sources
from opcov.records.traces import Trace
from opcov.tracers.messages import Target
from opcov.tracers.target_kinds import (
    KINDS,
    PREFIXED,
    PythonFile,
    PythonModule,
    SavedProgram,
    Starter,
    TorchBench,
    Unreadable,
    unknown_target,
)

_BUILD = "build"
_FUNCTION = re.compile(r"(.+):([^\W\d]\w*)", re.DOTALL)
_MODULE = re.compile(r"[^\W\d]\w*(\.[^\W\d]\w*)*")


def name_of(model: Target | Trace) -> str:
    return model.name if isinstance(model, Target) else model.model


def resolve(texts: Sequence[str], sources: Sources | None = None) -> list[Target | Trace]:
    """The models that the texts name, in order. No text at all means the starter set."""
    sources = sources or Sources()
    everything = f"{(TorchBench if sources.torchbench else Starter).name}:*"
    given = [
        (text, model)
        for text in dict.fromkeys(texts or [everything])
        for model in _resolve_one(text, sources)
    ]
    renamed = _told_apart(model for _, model in given if isinstance(model, Target))
    found: dict[str, tuple[str, Target | Trace]] = {}
    for text, model in given:
        model = renamed.get(model, model) if isinstance(model, Target) else model
        name = name_of(model)
        if name in found and found[name][1] != model:
            raise OpcovError(
                f"{found[name][0]} and {text} both give a model named {name!r}. "
                "Rename one, or check them in separate runs."
            )
        found[name] = (text, model)
    models = [model for _, model in found.values()]
    refused = [m for m in models if isinstance(m, Target) and m.kind == Unreadable.name]
    if len(refused) == len(models):
        raise OpcovError(refused[0].if_absent)
    return models


def _told_apart(targets: Iterable[Target]) -> dict[Target, Target]:
    """Longer names for the user's targets that share one. Baselines hold names, so others stay."""
    namesakes = defaultdict(list)
    for target in dict.fromkeys(targets):
        if target.kind in (PythonFile.name, PythonModule.name, SavedProgram.name):
            namesakes[target.name].append(target)
    return {
        target: replace(target, name=_longer_name(target, group))
        for group in namesakes.values()
        if len(group) > 1
        for target in group
    }


def _longer_name(target: Target, group: Sequence[Target]) -> str:
    """With as many folders as tell the files apart, and the function if its file has others."""
    paths = {each.location: _parts(each) for each in group}
    depths = range(1, max(map(len, paths.values())) + 1)
    depth = next((n for n in depths if len({p[-n:] for p in paths.values()}) == len(paths)), None)
    if depth is None:
        # They differ only in kind, as a file and the program that was exported from it do.
        name = Path(target.location).name
    else:
        name = "/".join(paths[target.location][-depth:])
    has_others = sum(each.location == target.location for each in group) > 1
    return f"{name}:{target.function}" if has_others and target.function != _BUILD else name


def _parts(target: Target) -> tuple[str, ...]:
    if target.kind == PythonModule.name:
        return tuple(target.location.split("."))
    return (*Path(target.location).parent.parts[1:], target.name)


def _resolve_one(text: str, sources: Sources) -> Sequence[Target | Trace]:
    prefix, colon, rest = text.partition(":")
    if rest and prefix in PREFIXED:
        return PREFIXED[prefix].find(text, sources)

    with_function = None if Path(text).exists() else _FUNCTION.fullmatch(text)
    location, function = with_function.groups() if with_function else (text, _BUILD)
    path = Path(location).expanduser()
    suffix = path.suffix.lower()
    if path.is_dir() and not with_function:
        return _read_folder(path)
    if path.is_file():
        if suffix in KINDS:
            return [Target(path.stem, suffix, str(path.resolve()), function)]
        return [_read(path)]
    if suffix in (*KINDS, ".json") or not _MODULE.fullmatch(location):
        if colon and _MODULE.fullmatch(prefix) and not prefix.endswith(".py"):
            raise OpcovError(unknown_target(text))
        siblings = [str(other) for other in path.parent.glob("*")]
        raise OpcovError(f"{location} does not exist.{suggestion(str(path), siblings)}")
    return [
        Target(
            location.rpartition(".")[2],
            PythonModule.name,
            location,
            function,
            (),
            unknown_target(text),
        )
    ]


def _read(path: Path) -> Target | Trace:
    try:
        return read_trace(path)
    except OpcovError as error:
        return Target(str(path), Unreadable.name, if_absent=str(error))


def _read_folder(folder: Path) -> list[Target | Trace]:
    paths = sorted(
        path for path in folder.iterdir() if path.name.lower().endswith((".json", ".json.xz"))
    )
    if not paths:
        raise OpcovError(
            f"{folder} holds no traces. Write some with `opcov trace`, or name the model files."
        )
    return list(map(_read, paths))
