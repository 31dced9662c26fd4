"""What a tracer saw of a model: its distinct calls, and what it could not see."""

from dataclasses import dataclass, field
from typing import Literal

from opcov.records.cases import Case


# With slots, msgspec writes back a default that it filled in while reading.
@dataclass(frozen=True, slots=True)
class Site:
    """Where a model makes a call."""

    module: str = ""
    source: str = ""


@dataclass(frozen=True)
class Use:
    """A case as one model uses it."""

    case: Case
    count: int = 1
    sites: tuple[Site, ...] = ()
    # The call's aten name, and the aten ops that it dispatches to on the CPU.
    ops: tuple[str, ...] = ()


@dataclass(frozen=True)
class Recording:
    """What one tracer saw of a model."""

    uses: tuple[Use, ...] = ()
    # Parts of the model that the tracer could not see into.
    gaps: tuple[str, ...] = ()
    # Why there is no recording at all.
    error: str | None = None
    # What was left out on purpose.
    notes: tuple[str, ...] = ()
    # Distinct calls that others stand for.
    left_out: int = 0


@dataclass(frozen=True)
class Obstacle:
    """Why a model of a suite has no trace."""

    cause: Literal["missing package", "data", "CUDA", "memory", "time", "other"]
    error: str
    way_out: str


@dataclass(frozen=True)
class Trace:
    model: str
    modes: dict[str, Recording]
    versions: dict[str, str] = field(default_factory=dict)
    # How the traced model differs from the original, such as random weights.
    notes: tuple[str, ...] = ()
    # The dtype that the model was cast to before tracing.
    dtype: str | None = None
    # The model's config was not at hand, so its sizes may differ from the original's.
    approximate: bool = False
    # The part of its suite that the model is in.
    group: str | None = None
    obstacle: Obstacle | None = None
