"""What every gate leaves behind: its files, its text or JSON, and annotations on GitHub."""

import contextlib
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from opcov.errors import printable
from opcov.formats.files import prepare_folder, write_atomically

# GitHub drops a job's summary whole if it is over 1 MiB.
_MARKDOWN_BYTES = 1_000_000
# It shows no more of a step's annotations than this.
_MARKS = 10
_CUT = b"\n\nThe rest is in the log.\n"


@dataclass(frozen=True)
class Mark:
    """An annotation on a pull request's diff."""

    source: str | None
    title: str
    text: str
    is_error: bool = True
    last: int | None = None


@dataclass(frozen=True)
class Output:
    text: str
    markdown: str
    json: str
    junit: bytes
    # By their paths in the output folder.
    scripts: Mapping[str, str]
    marks: tuple[Mark, ...]


@dataclass(frozen=True)
class Places:
    out: Path
    markdown: Path | None = None
    junit: Path | None = None
    prints_json: bool = False


def deliver(output: Output, places: Places) -> None:
    """The files come first, and a reader who has gone away changes nothing."""
    markdown = _within_limit(output.markdown.encode())
    files = {
        "gate.json": f"{output.json}\n".encode(),
        "gate.md": markdown,
        "gate.xml": output.junit,
    }
    files |= {name: script.encode() for name, script in output.scripts.items()}
    prepare_folder(places.out / "repro")
    for name, content in files.items():
        write_atomically(places.out / name, content)
    for path, content in ((places.markdown, markdown), (places.junit, output.junit)):
        if path:
            write_atomically(path, content)
    say(output.json if places.prints_json else output.text)
    if os.environ.get("GITHUB_ACTIONS") == "true":
        # The runner reads both streams, and the JSON must stand alone on its own.
        stream = sys.stderr if places.prints_json else sys.stdout
        # The command line's streams escape workflow commands, and these are meant as such.
        say("\n".join(map(_annotation, _shown(output.marks))), getattr(stream, "unguarded", stream))


def say(text: str, stream: TextIO | None = None) -> None:
    stream = stream or sys.stdout
    try:
        print(text, file=stream, end="\n" * bool(text), flush=True)
    except BrokenPipeError:
        # Or Python would try again as it exits.
        with contextlib.suppress(OSError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _shown(marks: tuple[Mark, ...]) -> tuple[Mark, ...]:
    if len(marks) <= _MARKS:
        return marks
    rest = marks[_MARKS - 1 :]
    lines = (f"{mark.title} ({mark.source})" if mark.source else mark.title for mark in rest)
    return (
        *marks[: _MARKS - 1],
        Mark(None, f"{len(rest)} more", "\n".join(lines), rest[0].is_error),
    )


def _within_limit(markdown: bytes) -> bytes:
    if len(markdown) <= _MARKDOWN_BYTES:
        return markdown
    kept = markdown[:_MARKDOWN_BYTES]
    # Between two sections, so that no code block is left open.
    return (kept.rpartition(b"\n\n### ")[0] or kept.rpartition(b"\n")[0]) + _CUT


def _annotation(mark: Mark) -> str:
    def escaped(text: str, more: str = "") -> str:
        text = "\n".join(map(printable, text.split("\n")))
        return "".join(f"%{ord(char):02X}" if char in f"%\n{more}" else char for char in text)

    file, _, line = (mark.source or "").rpartition(":")
    place = (
        {"file": file, "line": line, "endLine": str(mark.last or line)} if line.isdigit() else {}
    )
    properties = ",".join(
        f"{k}={escaped(v, ':,')}" for k, v in {**place, "title": mark.title}.items()
    )
    return f"::{'error' if mark.is_error else 'warning'} {properties}::{escaped(mark.text)}"
