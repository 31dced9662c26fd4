"""A run, table by table, as run.json holds it. A field with a default is absent from old files."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeVar

from opcov.records.backends import BackendInfo
from opcov.records.guidance import Explanation, Remedy
from opcov.records.options import Scope
from opcov.records.traces import Obstacle, Site
from opcov.records.verdicts import (
    Basis,
    Hazard,
    Kind,
    LayerError,
    Outcome,
    Result,
    RouteResult,
    Tokens,
    WayOut,
    severity_of,
)

FORMAT = 1
Status = Literal["ready", "blocked", "incomplete", "untraced"]
# A backend and a mode.
View = tuple[str, str]


def status_of(is_traced: bool, blockers: Collection[object], unchecked: Collection[str]) -> Status:
    if not is_traced:
        return "untraced"
    return "blocked" if blockers else "incomplete" if unchecked else "ready"


@dataclass(frozen=True, kw_only=True)
class InView:
    backend: str
    mode: str

    @property
    def view(self) -> View:
        return self.backend, self.mode


Row = TypeVar("Row", bound=InView)


def by_view(rows: Iterable[Row]) -> dict[View, list[Row]]:
    groups: dict[View, list[Row]] = {}
    for row in rows:
        groups.setdefault(row.view, []).append(row)
    return groups


@dataclass(frozen=True)
class TraceRow:
    model: str
    versions: dict[str, str]
    notes: tuple[str, ...]
    approximate: bool = False
    group: str | None = None
    obstacle: Obstacle | None = None


@dataclass(frozen=True, kw_only=True)
class Fault:
    """One piece of the backend that fails, and how."""

    id: str
    op: str
    source: str | None
    kind: Kind
    verdict: Outcome
    detail: str
    # What to change instead, when no lowering can fix this.
    advice: str | None

    @property
    def severity(self) -> str:
        return severity_of(self.verdict)


@dataclass(frozen=True)
class Calls:
    """A model's calls of one function that a blocker stands in the way of."""

    op: str
    count: int
    # None at all when only the whole model shows the fault.
    cases: tuple[str, ...]
    sites: tuple[Site, ...]


@dataclass(frozen=True, kw_only=True)
class Blocker(Fault):
    calls: tuple[Calls, ...]

    @property
    def cases(self) -> list[str]:
        return [case for calls in self.calls for case in calls.cases]


@dataclass(frozen=True)
class Fallback:
    op: str
    count: int


@dataclass(frozen=True, kw_only=True)
class ModelRow(InView):
    model: str
    status: Status
    reason: str | None
    whole_model: Result
    whole_model_reason: str | None
    blockers: tuple[Blocker, ...]
    fallbacks: tuple[Fallback, ...]
    unchecked: tuple[str, ...]
    approximate: bool = False
    reduced: int = 0
    verdicts: dict[Outcome, int]
    evidence: Basis = "calls"
    # Distinct calls that the trace does not hold, since others like them stand for them.
    left_out: int = 0
    # The main route comes first.
    live: tuple[RouteResult, ...] = ()
    hazards: tuple[Hazard, ...] = ()
    # The paths of the submodules with weights that the inputs never reach.
    unreached: tuple[str, ...] = ()
    # Measured for a model that is wrong or computes in half floats.
    layers: tuple[LayerError, ...] = ()
    tokens: Tokens | None = None
    way_out: WayOut | None = None

    @property
    def grounds(self) -> str:
        """What the status rests on, in words."""
        route = f" through {self.live[0].route}" if self.live else ""
        basis = {"live": f"a live run{route}", "replay": "a replay", "calls": "its calls alone"}
        counts = {"left out": self.left_out, "run at a reduced size": self.reduced}
        parts = (f"{n:,} call{'s' * (n > 1)} {what}" for what, n in counts.items() if n)
        unreached = [f"{len(self.unreached)} of its parts never reached"] * bool(self.unreached)
        return ", ".join((basis[self.evidence], *parts, *unreached))

    def status_with(self, blockers: Collection[object]) -> Status:
        """What the status would be, were these the only blockers."""
        return status_of(self.status != "untraced", blockers, self.unchecked)


@dataclass(frozen=True, kw_only=True)
class Ranked(Fault, InView):
    rank: int
    models_blocked: int
    models_unblocked: int
    models: tuple[str, ...]
    families_blocked: int | None = None


@dataclass(frozen=True, kw_only=True)
class RankedFallback(InView):
    rank: int
    op: str
    calls: int
    models: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class RankedHazard(RankedFallback):
    kind: str
    site: str


@dataclass(frozen=True)
class Probe:
    case: str
    probe: str | None
    call: str


@dataclass(frozen=True, kw_only=True)
class Latent(Fault, InView):
    """A fault that blocks none of these models.

    Only a neighbour of a model's call meets it, or it cannot reach the model's results.
    """

    models: tuple[str, ...]
    probes: tuple[Probe, ...]

    @property
    def cases(self) -> list[str]:
        return [probe.case for probe in self.probes]


@dataclass(frozen=True)
class Place:
    op: str
    source: str | None


@dataclass(frozen=True, kw_only=True)
class CaseRow(InView):
    case: str
    op: str
    call: str
    arguments: str = ""
    verdict: Outcome
    detail: str
    rule: str | None
    margin: float | None
    lowerings: tuple[Place, ...]
    fallbacks: tuple[str, ...]
    blockers: tuple[str, ...]
    notes: tuple[str, ...]
    reduced: str | None = None
    probe: str | None = None
    cached: bool = False
    seconds: float
    models: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Explained(Explanation):
    case: str


@dataclass(frozen=True, kw_only=True)
class GuidanceRow(Remedy):
    backend: str
    id: str
    explanations: tuple[Explained, ...]
    # Where the repro lies, if only the user's own values show the fault.
    private_repro: str | None = None


@dataclass(frozen=True)
class Counts:
    total: int
    run: int
    cached: int

    @classmethod
    def of(cls, verdicts: Sequence[CaseRow]) -> "Counts":
        cached = sum(row.cached for row in verdicts)
        return cls(len(verdicts), len(verdicts) - cached, cached)


@dataclass(frozen=True)
class Shard:
    index: int
    count: int
    # Those of all the shards, in the order in which they were named.
    models: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class RunRecord:
    format: int
    opcov: str
    modes: tuple[str, ...]
    backends: tuple[BackendInfo, ...]
    traces: tuple[TraceRow, ...]
    models: tuple[ModelRow, ...]
    cases: Counts
    verdicts: tuple[CaseRow, ...]
    guidance: tuple[GuidanceRow, ...]
    latent: tuple[Latent, ...] = ()
    options: Scope = field(default_factory=Scope)
    shard: Shard | None = None
    # The user stopped it, and what it had not reached is unchecked.
    interrupted: bool = False
    weights: dict[str, float]
    ranking: tuple[Ranked, ...]
    fallback_ranking: tuple[RankedFallback, ...]
    hazard_ranking: tuple[RankedHazard, ...] = ()
    # By path, the scripts that hold the user's own values. run.json leaves them out.
    private: dict[str, str] = field(default_factory=dict)

    def backend(self, name: str) -> BackendInfo:
        return next(info for info in self.backends if info.name == name)
