"""The commands that read a stored run. None of them needs a backend."""

import sys
from pathlib import Path

from rich.console import Console
from rich.markdown import Markdown

from opcov.backends.xla_source import XlaSource
from opcov.cli import output_files
from opcov.errors import OpcovError, printable, suggestion
from opcov.formats.runfile import read_run
from opcov.formats.weights import read_weights
from opcov.records.run import RunRecord, by_view
from opcov.reports.terminal import print_next_steps, print_summary
from opcov.results import merging, what_ifs
from opcov.results.run_diff import differences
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


def report(location: Path, weights: Path | None, xla_checkout: Path | None, verbose: bool) -> None:
    run = read_run(location)
    if weights:
        models = [trace.model for trace in run.traces]
        run = what_ifs.with_rankings(run, read_weights(weights, models))
    if xla_checkout:
        run = what_ifs.with_sources(run, XlaSource(xla_checkout).locate)
    folder = location if location.is_dir() else location.parent
    _save(run, folder, verbose)
    if location.name == output_files.PREVIOUS:
        location.unlink()


def merge(shards: list[Path], out: Path) -> None:
    _save(merging.merge({str(shard): read_run(shard) for shard in shards}), out)


def _save(run: RunRecord, folder: Path, verbose: bool = False) -> None:
    output_files.refuse_foreign(
        output_files.of_check(folder, (trace.model for trace in run.traces))
    )
    Run(run).save(folder)
    print_summary(run, verbose)
    print_next_steps(run, folder)


def what_if(ops: list[str], folder: Path) -> None:
    patterns = [pattern for text in ops for pattern in text.replace(",", " ").split()]
    for (backend, mode), rows in by_view(what_ifs.what_if(read_run(folder), patterns)).items():
        ready = sum(row.status == "ready" for row in rows)
        print(printable(f"{backend} {mode}: {ready} of {len(rows)} blocked models would be ready"))
        for row in sorted(rows, key=lambda row: len(row.blockers)):
            needs = f" by {', '.join(b.op for b in row.blockers)}" if row.blockers else ""
            print(printable(f"  {row.model}: {row.status}{needs}"))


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
        rows = list(differences(before, pair[0], after, pair[1]))
        for row in rows:
            changes = [
                f"{words}: {', '.join(getattr(row, key))}"
                for key, words in _CHANGES.items()
                if getattr(row, key)
            ]
            line = f"  {row.model} ({row.mode}): {row.before} -> {row.after}"
            print(printable("; ".join((line, *changes))))
        if not rows:
            print("  no model changed")


def _side(text: str) -> tuple[RunRecord, list[str]]:
    """A run and the backends meant. Both a folder and a backend's name may hold colons."""
    cuts = [at for at, char in enumerate(text) if char == ":" and Path(text[:at]).exists()]
    if Path(text).exists() or not cuts:
        run = read_run(Path(text))
        return run, [info.name for info in run.backends]
    run, name = read_run(Path(text[: cuts[-1]])), text[cuts[-1] + 1 :]
    names = [info.name for info in run.backends]
    if name not in names:
        raise OpcovError(
            f"That run has no backend {name!r}.{suggestion(name, names)} It has {', '.join(names)}."
        )
    return run, [name]


def _version(run: RunRecord, backend: str) -> str:
    info = run.backend(backend)
    return " ".join(filter(None, (backend, info.version, info.commit)))
