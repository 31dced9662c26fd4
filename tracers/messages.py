"""What the main process and a tracing process say to each other."""

from dataclasses import dataclass, field
from pathlib import Path

from opcov.records import Recording
from opcov.tracers.targets import Target


@dataclass(frozen=True)
class Job:
    target: Target
    modes: tuple[str, ...]
    pretrained: bool = False
    # Where to store Graphs for the whole-model check.
    graphs: Path | None = None


@dataclass(frozen=True)
class Progress:
    """Sent once the model is built and after each mode, so that a later crash loses neither."""

    mode: str | None = None
    recording: Recording | None = None
    graph: Path | None = None
    versions: dict[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    # Without a mode, why there is no model. With one, why there is no graph.
    error: str | None = None
    bad_input: bool = False
