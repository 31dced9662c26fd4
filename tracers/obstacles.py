"""Why a model of a suite has no trace, for its ledger. Nothing here imports torch."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from opcov.records.traces import Obstacle, Trace

# A cause, a pattern for the errors that have it, and the way out.
Cause = tuple[Any, str, str]
_COMMON: tuple[Cause, ...] = (
    ("time", "gave no answer in", "Raise --trace-timeout."),
    (
        "memory",
        "memory limit|want of memory|MemoryError|allocate memory",
        "Raise --memory, or pass --workers 1.",
    ),
    (
        "missing package",
        "ModuleNotFoundError|ImportError|PackageNotFoundError|DistributionNotFound",
        "Install the model's requirements for the interpreter that traces it.",
    ),
)
_OTHER: Cause = ("other", "", "Build the model in a file of your own, and give that as the target.")


def with_obstacle(trace: Trace, group: str, causes: Sequence[Cause] = ()) -> Trace:
    """The first cause whose pattern is in the error counts. No local path is kept."""
    modes = {
        mode: replace(found, error=found.error and _without_paths(found.error))
        for mode, found in trace.modes.items()
    }
    errors = [recording.error for recording in modes.values() if recording.error]
    obstacle = None
    if len(errors) == len(modes):
        rows: tuple[Cause, ...] = (*_COMMON, *causes, _OTHER)
        cause, _, way_out = next(row for row in rows if re.search(row[1], errors[0]))
        obstacle = Obstacle(cause, errors[0], way_out)
    return replace(trace, modes=modes, group=group, obstacle=obstacle)


def _without_paths(text: str) -> str:
    text = re.sub(r"(?<![\w:/])/[^\s'\"]*/(?=torchbenchmark/)", "", text)
    text = re.sub(r"(?<![\w:/])/[^\s'\"]*/site-packages/", "", text)
    return re.sub(r"(?<![\w:/.])/(?:[^\s'\"/]+/)+", "", text)
