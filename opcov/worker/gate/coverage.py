"""Noting which of some lines, functions and expressions of a build are executed."""

import contextlib
import functools
import inspect
import os
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

from opcov.records.gate import Span, entering, whole_line


@dataclass(frozen=True)
class _Marks:
    """The watched spans that entering some code executes, and those of each line and offset."""

    entry: list[Span]
    lines: dict[int, list[Span]]
    offsets: dict[int, list[Span]]


@contextlib.contextmanager
def watching(root: str, watched: frozenset[Span]) -> Iterator[set[Span]]:
    files, seen = _files(root, watched), set[Span]()

    def on_call(frame: FrameType, *_: Any) -> Any:
        file = files.get(frame.f_code.co_filename)
        if file is None or (marks := _marks(frame.f_code, file, watched)) is None:
            return None
        seen.update(marks.entry)
        frame.f_trace_opcodes = bool(marks.offsets)

        def on_step(frame: FrameType, event: str, _: Any) -> Any:
            if event == "line":
                seen.update(marks.lines.get(frame.f_lineno, ()))
            elif event == "opcode":
                seen.update(marks.offsets.get(frame.f_lasti, ()))
            return on_step

        return on_step

    before = sys.gettrace()
    # Python 3.12 reports opcodes only if some frame has asked for them before tracing begins.
    sys._getframe().f_trace_opcodes = bool(files)
    sys.settrace(on_call if files else before)
    threading.settrace(on_call if files else before)
    try:
        yield seen
    finally:
        sys.settrace(before)
        threading.settrace(before)


def spans_in(function: Any, root: str, watched: frozenset[Span]) -> set[Span]:
    """For a function that is compiled from its source, and so is used whole or not at all."""
    file = _files(root, watched).get(function.__code__.co_filename)
    if file is None:
        return set()
    lines, first = inspect.getsourcelines(function)
    return {span for span in watched if span[0] == file and first <= span[1] < first + len(lines)}


@functools.lru_cache(1)
def _files(root: str, watched: frozenset[Span]) -> dict[str, str]:
    return {os.path.join(root, file): file for file in {span[0] for span in watched}}


@functools.lru_cache(4096)
def _marks(code: CodeType, file: str, watched: frozenset[Span]) -> _Marks | None:
    numbers = {line for _, _, line in code.co_lines() if line}
    lines = {n: [span] for n in numbers if (span := whole_line(file, n)) in watched}
    offsets: dict[int, list[Span]] = {}
    for span in (s for s in watched if s[0] == file and s[3] and s[1] in numbers):
        if not hasattr(code, "co_positions"):
            # Before Python 3.11, code does not know its columns.
            lines.setdefault(span[1], []).append(span)
        for at, (first, last, start, end) in enumerate(getattr(code, "co_positions", tuple)()):
            if start is not None and span[1:3] <= (first, start) < (last, end) <= span[3:]:
                offsets.setdefault(2 * at, []).append(span)
    is_function = not code.co_name.startswith("<")
    entry = [s for s in [entering(file, code.co_firstlineno)] if is_function and s in watched]
    return _Marks(entry, lines, offsets) if entry or lines or offsets else None
