"""Telling the files that opcov wrote from the user's, so that it replaces and removes only its own.

A file is known by how it begins. That holds for the files of earlier versions too, and wherever a
file has been copied to.
"""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

import msgspec

from opcov.errors import OpcovError
from opcov.formats import runfile
from opcov.formats.files import file_stem, prepare_folder, short_hash
from opcov.reports.gate_output import Places

# Where a check that has begun keeps the last one's results, until it has its own.
PREVIOUS = "run.previous.json"
_HEAD_BYTES = 1 << 14

TRACE = rb'\{\s*"format":\s*\d+,\s*"(model|trace)":'
_JUNIT = rb'.*<testsuite name="opcov gate"'
_MARKDOWN = rb"(> [^\n]*\n\n)*\*\*(The gate (passes|fails|is inconclusive)|Good news): "
_RUN = rb'\{\s*"format":\s*\d+,\s*"opcov":'
_GUIDE = rb"# `[^\n]*`\n.*\n## Status\n"
_TABLE = rb"(model,)?backend,mode,"

# By name in the output folder.
_MADE_FROM_RUN = {
    "report.html": rb".*<title>opcov report</title>",
    **{f"{name}.csv": _TABLE for name in ("models", "ops", "fallbacks", "cases", "latent")},
    "hazards.csv": _TABLE,
}
LEDGER = {"ledger.csv": rb"model,group,traced,"}
COVERAGE = {"coverage.csv": rb"backend,op,core,", "unreached.csv": rb"backend,op,source\b"}
_GATE = {
    "gate.json": rb'\{\s*"format":\s*\d+,\s*"passed":',
    "gate.md": _MARKDOWN,
    "gate.xml": _JUNIT,
}
_CHECK = {
    runfile.NAME: _RUN,
    PREVIOUS: _RUN,
    "workaround.py": rb'"""Stand-ins for broken lowerings\.',
    **_MADE_FROM_RUN,
    **LEDGER,
}

# For each path, the pattern of what opcov writes there.
Files = Mapping[Path, bytes]


def in_folder(folder: Path, patterns: Mapping[str, bytes]) -> Files:
    return {folder / name: pattern for name, pattern in patterns.items()}


def of_check(folder: Path, models: Iterable[str]) -> Files:
    """Repros are left out, since a hash makes each one's name opcov's alone."""
    return in_folder(folder, _CHECK | _guides(models))


def of_gate(folder: Path | None, markdown: Path | None, junit: Path | None) -> Files:
    named = {path: pattern for path, pattern in ((markdown, _MARKDOWN), (junit, _JUNIT)) if path}
    return {**(in_folder(folder, _GATE) if folder else {}), **named}


def prepare_for_gate(places: Places) -> None:
    refuse_foreign(of_gate(places.out, places.markdown, places.junit))
    prepare_folder(places.out)
    for file in filter(None, (places.markdown, places.junit)):
        prepare_folder(file.parent, "Choose another file.")


def refuse_foreign(files: Files) -> None:
    """An empty file has nothing to lose, and is what `mktemp` and CI systems hand out."""
    for path, pattern in files.items():
        if os.path.lexists(path) and not (_is_own(path, pattern) or _head(path) in (b"", b"\n")):
            raise OpcovError(
                f"{path} is in the way, and opcov did not write it. Move it, or write elsewhere."
            )


def remove_own(files: Files) -> None:
    for path, pattern in files.items():
        if _is_own(path, pattern):
            try:
                path.unlink(missing_ok=True)
            except OSError as error:
                raise OpcovError(
                    f"Cannot remove the earlier {path}: {error.strerror}. Write elsewhere."
                ) from None


class _Model(msgspec.Struct):
    model: str


class _Counts(msgspec.Struct):
    total: int = 0


class _Outline(msgspec.Struct):
    traces: tuple[_Model, ...] = ()
    cases: _Counts = msgspec.field(default_factory=_Counts)
    interrupted: bool = False


def set_run_aside(folder: Path) -> None:
    """Leave no report of the last check, but keep the file from which all of them can be made."""
    if not _is_own(run := folder / runfile.NAME, _RUN):
        return
    try:
        outline = msgspec.json.decode(run.read_bytes(), type=_Outline)
    except msgspec.DecodeError:
        outline = _Outline()
    remove_own(in_folder(folder, _MADE_FROM_RUN | _guides(row.model for row in outline.traces)))
    # A run that checked nothing, or was cut short, is not worth the one before it.
    if (outline.cases.total and not outline.interrupted) or not (folder / PREVIOUS).exists():
        run.replace(folder / PREVIOUS)
    else:
        run.unlink()


def _guides(models: Iterable[str]) -> dict[str, bytes]:
    """A guide's name gets a hash when it would be another's but for case."""
    stems = (file_stem(m) + more for m in models for more in ("", f"-{short_hash(m)}"))
    return {f"guides/{stem}.md": _GUIDE for stem in stems}


def _is_own(path: Path, pattern: bytes) -> bool:
    head = _head(path)
    return head is not None and re.match(pattern, head, re.DOTALL) is not None


def _head(path: Path) -> bytes | None:
    """With the line endings that opcov wrote, whatever git has made of them."""
    if not os.path.isfile(path):
        return None
    try:
        with path.open("rb") as file:
            return file.read(_HEAD_BYTES).replace(b"\r\n", b"\n")
    except OSError:
        return None
