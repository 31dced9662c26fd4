"""The commands that read a stored run. None of them needs a backend."""

import sys
from pathlib import Path

from rich.console import Console
from rich.markdown import Markdown

from opcov.backends.xla_source import XlaSource
from opcov.errors import OpcovError, printable, suggestion
from opcov.formats.runfile import Row, by_view, read_run
from opcov.formats.weights import read_weights
from opcov.reports.terminal import print_next_steps, print_summary
from opcov.results import merging, planning
from opcov.run import Run

_CHANGES = {
    "fixed": "fixed",
    "broken": "broken",
    "unchecked": "no longer checked",
    "new": "fails, and was not checked before",
}


def guide(model: str, folder: Path) -> None:
    text = Run.load(folder).guide(model)
    if sys.stdout.isatty():
        Console().print(Markdown(text, hyperlinks=False, code_theme="ansi_dark"))
    else:
        print(text, end="")


def report(location: Path, weights: Path | None, xla_checkout: Path | None) -> None:
    document = read_run(location)
    if weights:
        models = [trace["model"] for trace in document["traces"]]
        document = planning.with_rankings(document, read_weights(weights, models))
    if xla_checkout:
        XlaSource(xla_checkout).annotate(document)
    folder = location if location.is_dir() else location.parent
    Run(document).save(folder)
    print_summary(document)
    print_next_steps(document, folder)


def merge(shards: list[Path], out: Path) -> None:
    document = merging.merge({str(shard): read_run(shard) for shard in shards})
    Run(document).save(out)
    print_summary(document)
    print_next_steps(document, out)


def what_if(ops: list[str], folder: Path) -> None:
    patterns = [pattern for text in ops for pattern in text.replace(",", " ").split()]
    for (backend, mode), rows in by_view(planning.what_if(read_run(folder), patterns)).items():
        ready = sum(row["status"] == "ready" for row in rows)
        print(printable(f"{backend} {mode}: {ready} of {len(rows)} blocked models would be ready"))
        for row in sorted(rows, key=lambda row: len(row["blockers"])):
            needs = f" by {', '.join(row['blockers'])}" if row["blockers"] else ""
            print(printable(f"  {row['model']}: {row['status']}{needs}"))


def diff(first: str, second: str) -> None:
    (before, old), (after, new) = _side(first), _side(second)
    pairs = [(name, name) for name in old if name in new]
    if len(old) == len(new) == 1:
        pairs = [(old[0], new[0])]
    if not pairs:
        raise OpcovError("The runs share no backend. Name one on each side, as FOLDER:BACKEND.")
    for pair in pairs:
        versions = (_version(before, pair[0]), _version(after, pair[1]))
        print(printable(" -> ".join(versions)))
        rows = planning.differences(before, pair[0], after, pair[1])
        for row in rows:
            changes = [
                f"{words}: {', '.join(row[key])}" for key, words in _CHANGES.items() if row[key]
            ]
            line = f"  {row['model']} ({row['mode']}): {row['before']} -> {row['after']}"
            print(printable("; ".join((line, *changes))))
        if not rows:
            print("  no model changed")


def _side(text: str) -> tuple[Row, list[str]]:
    """A run and the backends meant. Both a folder and a backend's name may hold colons."""
    cuts = [at for at, char in enumerate(text) if char == ":" and Path(text[:at]).exists()]
    if Path(text).exists() or not cuts:
        document = read_run(Path(text))
        return document, [info["name"] for info in document["backends"]]
    document, name = read_run(Path(text[: cuts[-1]])), text[cuts[-1] + 1 :]
    names = [info["name"] for info in document["backends"]]
    if name not in names:
        raise OpcovError(
            f"That run has no backend {name!r}.{suggestion(name, names)} It has {', '.join(names)}."
        )
    return document, [name]


def _version(document: Row, backend: str) -> str:
    info = next(info for info in document["backends"] if info["name"] == backend)
    return " ".join(filter(None, (backend, info["version"], info["commit"])))
