"""What the gate on a change asks of a build's workers, and what they answer."""

from dataclasses import dataclass, field
from typing import Any, Literal

from opcov.records.cases import Case
from opcov.records.verdicts import Verdict

# A file, from the folder that holds the backend's package, and a line in it.
Line = tuple[str, int]
# `glance` runs a case but leaves out a random op's many draws. `blame` also finds what is at fault.
How = Literal["trace", "glance", "run", "blame"]


@dataclass(frozen=True)
class On:
    """A job for the build in one folder, for the installed one (""), or for PyTorch alone."""

    root: str | None
    job: Any
    # After this time of day the job is not begun, and its result is None.
    deadline: float = float("inf")


@dataclass(frozen=True)
class Entry:
    """One key of a backend's table of lowerings."""

    op: str
    source: str | None
    # Covers the functions, constants and tables that it leads to.
    digest: str
    # Those functions, by their first lines.
    functions: tuple[Line, ...] = ()
    # For one that is written in torch ops, the names that it may call them by.
    names: tuple[str, ...] = ()


@dataclass(frozen=True)
class Outline:
    entries: dict[str, Entry] = field(default_factory=dict)
    # What every call goes through.
    core: Entry = Entry("", None, "")
    # The files that importing the backend runs.
    files: tuple[str, ...] = ()


@dataclass(frozen=True)
class OutlineJob:
    handler = "opcov.worker.examine:run_outline"


@dataclass(frozen=True)
class SettingJob:
    """Asks for a survey that leaves out the code of a build that lies in a folder."""

    handler = "opcov.worker.examine:run_setting"
    has_folder: bool


@dataclass(frozen=True)
class Program:
    """What a call traces to. Two builds with equal programs compute the same."""

    # Empty where the program calls back into Python, and so does not say what it computes.
    digest: str
    # Its operations as written, and as executed with the trips of its loops.
    size: int
    steps: int
    # The elements that those touch.
    work: int


@dataclass(frozen=True)
class Seen:
    """A case as one build traces or runs it."""

    # None for a case that was run, or that cannot be traced.
    program: Program | None = None
    verdict: Verdict | None = None
    # The keys that were looked up, or None where the backend does not show them.
    asked: tuple[str, ...] | None = None
    lines: tuple[Line, ...] = ()


@dataclass(frozen=True)
class ExamineJob:
    handler = "opcov.worker.examine:run_examine"
    case: Case
    how: How
    # The lines whose execution is to be reported.
    watched: frozenset[Line] = frozenset()


@dataclass(frozen=True)
class IndexJob:
    """Asks which ops each of every Nth OpInfo entry comes to."""

    handler = "opcov.worker.seeds:run_index"
    part: int
    parts: int


@dataclass(frozen=True)
class SampleJob:
    """Asks for the calls that an OpInfo entry's samples make of some keys."""

    handler = "opcov.worker.seeds:run_samples"
    entry: str
    dtype: str
    keys: tuple[str, ...]
    part: int = 0
    parts: int = 1


@dataclass(frozen=True)
class InventJob:
    """Asks for calls of some keys, made from their schemas alone."""

    handler = "opcov.worker.seeds:run_invent"
    keys: tuple[str, ...]


@dataclass(frozen=True)
class ShrinkJob:
    """Asks for a small form of each of some models' cases."""

    handler = "opcov.worker.seeds:run_shrink"
    cases: tuple[Case, ...]


Variety = Literal["values", "arguments", "dtypes", "gradient", "partials", "lengths"]


@dataclass(frozen=True)
class VaryJob:
    """Asks for cases like one. `lengths` come in pairs: long, and four times as long."""

    handler = "opcov.worker.explain.probes:run_vary"
    case: Case
    variety: Variety
