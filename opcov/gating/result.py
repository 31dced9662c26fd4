"""What a gate found, as its reports need it."""

from dataclasses import dataclass, field

from opcov.gating.changes import REGRESSIONS, Change
from opcov.records.backends import BackendInfo
from opcov.records.guidance import Explanation


@dataclass
class Result:
    backends: list[BackendInfo] = field(default_factory=list)
    # What to say before anything else, such as versions that differ from the baseline's.
    notices: list[str] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)
    # For each backend, mode and model: whether it had a failure before, and has one now.
    blocked: dict[tuple[str, str, str], tuple[bool, bool]] = field(default_factory=dict)
    # By backend and the op of a cause: the script's file name and its explanation.
    repros: dict[tuple[str, str], tuple[str, Explanation]] = field(default_factory=dict)
    # By the same, where the cause is in the backend.
    sources: dict[tuple[str, str], str] = field(default_factory=dict)
    total: int = 0
    cached: int = 0
    # Why none did.
    cache_notes: list[str] = field(default_factory=list)
    failing: int = 0
    unchecked: int = 0
    untraced: list[str] = field(default_factory=list)
    stale_fails: bool = True
    # The command that brings the baseline up to date.
    refresh: str | None = None

    def fails(self, change: Change) -> bool:
        return change.kind in REGRESSIONS or (change.kind == "stale" and self.stale_fails)

    @property
    def failed(self) -> bool:
        return any(map(self.fails, self.changes))
