"""What is known about reproducing and fixing a blocker."""

from dataclasses import dataclass
from typing import Literal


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
