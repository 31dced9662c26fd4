"""How a backend provides each op, beside what running it has shown."""

from dataclasses import dataclass

from opcov.records.run import Place


@dataclass(frozen=True)
class OpCoverage:
    op: str
    core: bool
    called: bool
    support: str
    seen: str
    cases_right: int
    cases_failing: int


@dataclass(frozen=True)
class Coverage:
    backend: str
    ops: list[OpCoverage]
    lowerings: int
    unreached: list[Place]
