"""The job of checking one whole model in one mode, and what a worker says while it does."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from opcov.records.guidance import Cure
from opcov.records.modes import DEFAULT_MODES, MODES, Mode

# The route by which a script runs, where it could not be taken.
WHOLE_SCRIPT = "the script itself"


@dataclass(frozen=True)
class Rerun:
    """What it takes to run a script again as it ran when it was recorded."""

    path: Path
    arguments: tuple[str, ...]
    # The file that holds what it read from standard input.
    stdin: Path
    # By a loop's place and which time it ran, the rounds after which it was ended.
    cuts: tuple[tuple[tuple[str, int], int], ...]
    # The folders that it makes, and that are there already.
    folders: tuple[str, ...]
    takes_gradients: bool


@dataclass(frozen=True)
class ModelSource:
    """How a backend's interpreter builds a target for itself."""

    # The tracing job, which names the loader.
    job: Any
    # A library's model is copied. The user's may hold closures, and so is built anew each time.
    is_users_code: bool
    # The libraries that it was traced with.
    versions: tuple[tuple[str, str], ...] = ()
    # It is one module of a larger program, whose other calls it says nothing about.
    is_part: bool = False
    # If that program is a script: how to run all of it, or why only the module can be.
    script: Rerun | str = ""


@dataclass(frozen=True)
class GraphJob:
    handler = "opcov.worker.model.job:check_model"

    # None when the calls could not be recorded, though the model may still run.
    path: Path | None
    # Cases and steps that fail or are unchecked, and so run on the CPU.
    bad_cases: frozenset[str]
    bad_steps: frozenset[int] = frozenset()
    mode: Mode = MODES[DEFAULT_MODES[0]]
    # The cases that fail. Some of them raise or misplace their result, which a run that passes
    # disproves, some give a wrong one, and some take the worker down.
    failing: frozenset[str] = frozenset()
    loud: frozenset[str] = frozenset()
    silent: frozenset[str] = frozenset()
    fatal: frozenset[str] = frozenset()
    # Some of its calls are right only at the highest matmul precision, so it runs at that.
    is_precise: bool = False
    # Or why there is to be no live run.
    model_source: ModelSource | str = "there is only its graph"
    # Its values are the user's, and no message may quote them.
    is_private: bool = False
    # An earlier try took its worker down, so this one only looks for a call that does so alone.
    after_crash: bool = False

    @property
    def spoils_worker(self) -> bool:
        """The user's code may change anything, which later verdicts must not depend on."""
        return isinstance(self.model_source, ModelSource) and self.model_source.is_users_code


@dataclass(frozen=True)
class Need:
    """A blocker of one model, as the search for a way round it sees it."""

    name: str
    # The model's lines that meet it.
    sources: frozenset[str]
    cure: Cure | None
    # Only a change to the model or to a setting of the backend cures it.
    is_in_model: bool


@dataclass(frozen=True)
class WayOutJob:
    handler = "opcov.worker.model.ways_out:find_way_out"
    # It changes the backend, and may run the user's code.
    spoils_worker = True

    # The model's name and its mode.
    view: tuple[str, str]
    model: GraphJob
    needs: tuple[Need, ...]


@dataclass(frozen=True)
class Phase:
    """A model check's sign of life."""

    route: str = ""
    # While the backend runs, where the model has got to. None while the CPU does.
    site: str | None = None
    # How long the next sign may take, where that is not the time for one call.
    patience: float | None = None
