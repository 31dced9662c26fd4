"""What the main process and a tracing process say to each other. Standard library only."""

from dataclasses import dataclass, field
from pathlib import Path

from opcov.errors import OpcovError, encodable
from opcov.records.modes import in_order, recording_of
from opcov.records.options import Scope
from opcov.records.traces import Recording, Trace
from opcov.records.whole_model_jobs import Rerun

OPINFO_MODULE = "torch.testing._internal.common_methods_invocations"


@dataclass(frozen=True)
class Target:
    """A model that has yet to be traced."""

    name: str
    # A key of the table in `kinds`.
    kind: str
    location: str = ""
    function: str = "build"
    # A script's command line.
    arguments: tuple[str, ...] = ()
    # What to say if there turns out to be nothing at the location.
    if_absent: str = field(default="", compare=False)
    # Nobody named it, so it is left out if there is no such model.
    is_optional: bool = field(default=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", encodable(self.name))


@dataclass(frozen=True)
class Job:
    target: Target
    scope: Scope
    # Where Graphs are stored for the whole-model check.
    scratch: Path
    # The time to build the model, to trace each mode, and for each live run.
    seconds: float
    # As the target's kind has them. That table needs more than a tracing process may have.
    loader: str
    tracer: str
    is_named_by_user: bool
    # Its weights and inputs are the user's, and must not reach a file that people share.
    is_private: bool = False
    # The bytes that a worker may use.
    memory: int | None = None

    @property
    def modes(self) -> tuple[str, ...]:
        return in_order({recording_of(self.target.name, mode) for mode in self.scope.modes})


@dataclass(frozen=True)
class Progress:
    """Sent once the model is built and after each mode, so that a later crash loses neither."""

    mode: str | None = None
    recording: Recording | None = None
    graph: Path | None = None
    # For a recording that holds stand-ins, the same with the user's own values.
    original: Recording | None = None
    # All of the trace but its recordings.
    head: Trace | None = None
    # Without a mode, why there is no model. With one, why there is no graph.
    error: str | None = None
    # There was to be a graph.
    is_lost: bool = False
    bad_input: bool = False
    is_left_out: bool = False
    # With the head: how to build the one module of a longer program that can run live.
    part: Job | None = None
    # And for a script, how to run all of it live, or why that cannot be.
    rerun: Rerun | str = ""


class NoSuchModel(OpcovError):
    """As opposed to one that fails to build."""
