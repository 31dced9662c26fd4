"""What the judge says of a case or a whole model, and whom it blames."""

from dataclasses import dataclass, replace
from typing import Literal

from opcov.records.traces import Site

Outcome = Literal[
    "ok", "fallback", "imprecise", "unchecked", "missing", "error", "wrong", "crash", "timeout"
]
FAILURES: tuple[Outcome, ...] = ("missing", "error", "wrong", "crash", "timeout")
# What a status rests on: the real module, a replay of its calls in order, or each call alone.
Basis = Literal["live", "replay", "calls"]
# With `inconclusive` it ran or began to, and was shown neither right nor wrong.
Result = Literal["passed", "failed", "inconclusive", "not_run"]
Kind = Literal["lowering", "override", "aliasing", "placement", "subgraph", "program"]
# Why a failing call does not block a model.
Excuse = Literal["not_made", "not_met", "cast_away", "unused", "other_width"]
TokenCause = Literal["near tie", "fault", "undecided"]
# The id of the one blocker behind every failure that 64-bit types would cure.
NARROWING = "narrowing"
KINK = "a different subgradient at a kink"
OTHER_WIDTH = "its integers are right, in another dtype"
AT_HIGHEST = "it is right at the highest matmul precision"


@dataclass(frozen=True)
class Lowering:
    """A piece of the backend that implements a call."""

    id: str
    op: str
    source: str | None = None
    kind: Kind = "lowering"


@dataclass(frozen=True)
class Cause:
    """The piece of the backend behind a failure. Equal ids are one blocker."""

    lowering: Lowering
    verdict: Outcome
    detail: str
    # What to change instead, when no lowering can fix this.
    advice: str | None = None


@dataclass(frozen=True)
class Slowness:
    """A lowering that is right, and slow by its make."""

    kind: Literal["host_compute", "unrolled"]
    lowering: Lowering


@dataclass(frozen=True, order=True)
class State:
    """What a gate compares of a verdict. Causes go by op, which a refactoring keeps."""

    outcome: Outcome = "ok"
    causes: tuple[str, ...] = ()


_KIND_MARKS = {"aliasing": "(aliasing)", "placement": "(placement)"}


@dataclass(frozen=True)
class Verdict:
    outcome: Outcome
    detail: str = ""
    causes: tuple[Cause, ...] = ()
    lowerings: tuple[Lowering, ...] = ()
    fallbacks: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    rule: str | None = None
    # The largest error as a share of its tolerance.
    margin: float | None = None
    seconds: float = 0
    # The elements of the case's inputs and outputs, where they were counted.
    size: int = 0
    # The shapes that were run, when the case was over the size budget.
    reduced: str | None = None
    # What the backend looked for in its table of lowerings, whether or not it was there.
    asked: tuple[str, ...] = ()
    # False when this says more about the moment than about the case, as a crash may.
    repeatable: bool = True
    slow: tuple[Slowness, ...] = ()
    # For a failure that the case's stand-in values do not show, the id of the original that does.
    shown_by: str | None = None
    # It passes on the model's own values, and fails on others that were tried to sharpen the check.
    on_other_values: bool = False
    # The op or overload that has no lowering.
    missing: str | None = None

    @property
    def state(self) -> State:
        names = {c.lowering.op + _KIND_MARKS.get(c.lowering.kind, "") for c in self.causes}
        return State(self.outcome, tuple(sorted(names)))


@dataclass(frozen=True)
class Finding:
    """A failure that showed only when the whole model ran."""

    cause: Cause
    op: str
    site: Site


@dataclass(frozen=True)
class RouteResult:
    """How the real module fared by one of the ways in which users reach the backend."""

    route: str
    result: Result
    reason: str | None = None


@dataclass(frozen=True)
class Hazard:
    """Something that makes a model slow on the backend. It blocks nothing."""

    kind: Literal["recompile", "host_read", "host_compute", "unrolled"]
    count: int
    # The user's `file:line`, or the lowering's.
    site: str
    advice: str = ""
    # Set when a lowering is the cause, and not the model.
    op: str | None = None


@dataclass(frozen=True)
class LayerError:
    """The relative error of one layer's output, and how much of it rounding on the CPU makes."""

    module: str
    error: float
    rounding: float
    # It is where a wrong model's error starts to grow.
    is_onset: bool = False


@dataclass(frozen=True)
class Tokens:
    """How a generation on the backend compares with the CPU's, step by step."""

    steps: int
    # Sampled tokens are the backend's own affair, so only their odds are compared.
    are_sampled: bool = False
    # The first step, from 1, at which the backend chooses another token, and for which row.
    step: int | None = None
    row: int = 0
    cause: TokenCause | None = None
    # How far apart the CPU has the scores of the two tokens.
    gap: float = 0


@dataclass(frozen=True)
class WayOut:
    """The least that made a blocked model run right, live."""

    # What to change in the model, as Markdown.
    changes: tuple[str, ...] = ()
    # The kinds of cure that it needs of the workaround.
    workaround: tuple[str, ...] = ()


@dataclass(frozen=True)
class Repro:
    """A script that shows a `subgraph` blocker."""

    blocker: str
    script: str
    # It holds the user's own values.
    is_private: bool = False


@dataclass(frozen=True)
class WholeModel:
    result: Result
    reason: str | None = None
    findings: tuple[Finding, ...] = ()
    evidence: Basis = "calls"
    routes: tuple[RouteResult, ...] = ()
    hazards: tuple[Hazard, ...] = ()
    # Failing cases that block nothing, since their fault cannot reach the model's results.
    excused: tuple[tuple[str, Excuse], ...] = ()
    # The real program's results were shown right, which covers the calls that could not be.
    covers_gaps: bool = False
    # But for the cases that took the CPU's results in that run, and for these gaps.
    steered: frozenset[str] = frozenset()
    gaps: tuple[str, ...] = ()
    # The paths of the submodules with weights that the inputs never reach.
    unreached: tuple[str, ...] = ()
    layers: tuple[LayerError, ...] = ()
    repros: tuple[Repro, ...] = ()
    tokens: Tokens | None = None
    way_out: WayOut | None = None
    # The check began and did not end.
    stopped: bool = False
    # As for a Verdict.
    asked: tuple[str, ...] = ()

    def cut_short(self, reason: str) -> "WholeModel":
        """What is left of a check that did not end. The faults that it had found stand."""
        result: Result = "failed" if self.findings else "inconclusive"
        return replace(self, result=result, reason=reason, stopped=True)


def severity_of(outcome: Outcome) -> str:
    """How a user meets a failure. A wrong value is the worst, since nothing says that it is one."""
    return {"wrong": "silently wrong", "timeout": "crash"}.get(outcome, outcome)
