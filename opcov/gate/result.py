"""What a gate found, as its reports need it."""

from dataclasses import dataclass, field
from typing import Literal

from opcov.gate.policy import Change
from opcov.records.cases import Case

Answer = Literal["passed", "failed", "inconclusive"]
EXIT_STATUS: dict[Answer, int] = {"passed": 0, "failed": 1, "inconclusive": 3}


@dataclass(frozen=True)
class Difference:
    """The cases of one op that differ from what was expected in one way."""

    backend: str
    op: str
    change: Change
    # A verdict, or else the change.
    kind: str
    # `file:line`, from the top of the repository if there is one.
    source: str | None = None
    # The smallest call that shows it, how that was run, and what was expected of it.
    call: str = ""
    how: Literal["eager", "compiled", "gradient"] = "eager"
    before: str = "absent"
    detail: str = ""
    cases: int = 1
    # The models whose own calls are among the cases, and all that call the op.
    models: tuple[str, ...] = ()
    users: tuple[str, ...] = ()
    # The model and mode of each of the cases.
    uses: frozenset[tuple[str, str]] = frozenset()
    # A script that shows it: its path in the output folder, its text, and who can run it.
    repro: str | None = None
    script: str | None = None
    python: str = ""


@dataclass(frozen=True)
class Gap:
    """Something that the gate was to test, and did not."""

    # A statement that never ran, an op that no case could judge, cases that the budget left out,
    # cases that could not be made or run, or a file that only a new build would show.
    kind: Literal["statement", "op", "budget", "unmade", "unrun", "unbuilt"]
    # The op, the model or the file.
    subject: str = ""
    # A statement's first and last line.
    lines: tuple[int, int] | None = None
    cases: int = 0
    detail: str = ""

    @property
    def source(self) -> str | None:
        return f"{self.subject}:{self.lines[0]}" if self.lines else None


@dataclass(frozen=True)
class Tested:
    """What one backend was compared with, and on what."""

    backend: str
    expected: str
    # The ops that a diff can affect, or the models that were named.
    ops: tuple[str, ...] = ()
    models: tuple[tuple[str, str], ...] = ()
    cases: int = 0
    # Those of them that the head had to run, and those that it had in the cache.
    run: int = 0
    cached: int = 0
    modules: int = 0


@dataclass
class GateResult:
    regressions: list[Difference] = field(default_factory=list)
    fixes: list[Difference] = field(default_factory=list)
    # What a baseline has otherwise, although it is not worse. Until it is updated, these fail.
    outdated: list[Difference] = field(default_factory=list)
    flaky: list[Difference] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)
    unblocked: list[str] = field(default_factory=list)
    tested: list[Tested] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # The git ref, and the command that brings the baseline up to date.
    base: str | None = None
    refresh: str | None = None
    untested_fails: bool = False
    # By op, the plainest case of each regression, for the next gate to try first.
    failing: dict[str, list[Case]] = field(default_factory=dict)

    @property
    def answer(self) -> Answer:
        is_untested = any(gap.kind in ("statement", "op") for gap in self.gaps)
        if self.regressions or self.outdated or (self.untested_fails and is_untested):
            return "failed"
        return "inconclusive" if self.gaps else "passed"
