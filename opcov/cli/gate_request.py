"""What `opcov gate` was asked to do."""

from dataclasses import dataclass
from pathlib import Path

from opcov.records.options import Scope, Sources
from opcov.reports.gate_output import Places
from opcov.runtime.resources import Resources


@dataclass(frozen=True)
class Request:
    # Where the expected verdicts come from.
    base: str | None
    baseline: Path | None
    against: str | None
    targets: list[str]
    backends: list[str]
    # The modes that were named, which may be none.
    modes: tuple[str, ...]
    scope: Scope
    resources: Resources
    sources: Sources
    shard: tuple[int, int] | None
    # The output of the user's last check, if one was named.
    run: Path | None
    # The time of day after which no case is begun.
    deadline: float
    places: Places
    guides: bool
    update: bool
    allow_stale: bool
    fail_untested: bool
