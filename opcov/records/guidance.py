"""What is known about reproducing and fixing a blocker."""

from dataclasses import dataclass
from typing import Literal

from opcov.records.cases import Case
from opcov.records.verdicts import Cause


@dataclass(frozen=True)
class Cure:
    """Something to register in place of an op's lowering."""

    # `twin` runs an in-place op's out-of-place form, and `detour` runs the op on the CPU.
    kind: Literal["decomposition", "twin", "detour"]
    # What it is registered for. Only a detour has more than one.
    ops: tuple[str, ...]
    # The ops that it comes down to on the backend.
    parts: tuple[str, ...] = ()


@dataclass(frozen=True)
class Remedy:
    """What is known about fixing one blocker."""

    schemas: tuple[str, ...] = ()
    registration: str | None = None
    # The first that made every failing case pass, and how many cases that was.
    cure: Cure | None = None
    verified_on: int = 0


@dataclass(frozen=True)
class Explanation:
    """One failing case, made small."""

    triggers: tuple[str, ...] = ()
    repro: str | None = None
    test: str | None = None
    test_file: str | None = None
    # Why there is no repro.
    obstacle: str | None = None


@dataclass(frozen=True)
class Tried:
    """One step of the search for a trigger: whether a variation fails. None if it tells nothing."""

    fails: bool | None


@dataclass(frozen=True)
class ExplainJob:
    handler = "opcov.worker.explain.search:explain"
    case: Case
    cause: Cause
    # The first steps of the search, from workers that did not live to finish it.
    known: tuple[Tried, ...] = ()
    search: bool = True


@dataclass(frozen=True)
class ReproJob:
    handler = "opcov.worker.explain.search:run_repro"
    script: str
    key: tuple[str, str]


@dataclass(frozen=True)
class RemedyJob:
    handler = "opcov.worker.explain.remedies:find_remedy"
    cause: Cause
    cases: tuple[Case, ...]
