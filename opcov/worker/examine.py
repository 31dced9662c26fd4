"""Tracing or running a case on one build, and noting which of its lines that took."""

import contextlib
import functools
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from types import FrameType
from typing import Any

from opcov.records.aiming import ExamineJob, Line, Outline, OutlineJob, Program, Seen, SettingJob
from opcov.records.cases import Case
from opcov.records.jobs import Code, Survey
from opcov.worker.backend import Backend
from opcov.worker.judge.differentiation import gradient_trial
from opcov.worker.judge.verdicts import check_case, check_without_blame
from opcov.worker.survey import survey
from opcov.worker.trial import Trial


def run_outline(backend: Backend, job: OutlineJob) -> Outline | None:
    return backend.adapter.outline()


def run_setting(backend: Backend, job: SettingJob) -> Survey | None:
    adapter = backend.adapter
    return survey(adapter, Code("", "") if job.has_folder else adapter.code())


def run_examine(backend: Backend, job: ExamineJob) -> Seen:
    adapter = backend.adapter
    adapter.take_lookups()
    root = Path(adapter.package.__file__ or "").parent.parent
    with _watching(root, job.watched) as lines:
        if job.how == "trace":
            seen = Seen(program=_program(backend, job.case))
        elif job.how == "blame":
            seen = Seen(verdict=check_case(backend, job.case))
        else:
            seen = Seen(verdict=check_without_blame(backend, job.case, job.how == "run"))
    asked = adapter.take_lookups() if adapter.shows_lookups else None
    return replace(seen, asked=asked, lines=tuple(sorted(lines & job.watched)))


def _program(backend: Backend, case: Case) -> Program | None:
    # What a view shares with its base is no part of a program.
    if case.reader is None and case.unchecked is None:
        with contextlib.suppress(Exception):
            trial = Trial.of(case)
            return backend.program(gradient_trial(trial) if trial.call.wrt else trial)
    return None


@contextlib.contextmanager
def _watching(root: Path, watched: frozenset[Line]) -> Iterator[set[Line]]:
    """The lines that run in the watched files. Entering a function counts as its first line."""
    files, seen = _files(root, watched), set[Line]()

    def on_line(frame: FrameType, event: str, _: Any) -> Any:
        seen.add((files[frame.f_code.co_filename], frame.f_lineno))
        return on_line

    def on_call(frame: FrameType, event: str, _: Any) -> Any:
        code = frame.f_code
        if code.co_filename not in files:
            return None
        seen.add((files[code.co_filename], code.co_firstlineno))
        return on_line

    before = sys.gettrace()
    sys.settrace(on_call if files else before)
    try:
        yield seen
    finally:
        sys.settrace(before)


@functools.lru_cache(1)
def _files(root: Path, watched: frozenset[Line]) -> dict[str, str]:
    return {str(root / file): file for file in {file for file, _ in watched}}
