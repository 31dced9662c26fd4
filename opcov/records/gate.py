"""What the gate asks of a build's workers, and what they answer."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from opcov.records.cases import Case
from opcov.records.verdicts import Verdict
from opcov.records.whole_model_jobs import GraphJob

# A file, from the folder that holds the backend's package, and a line in it.
Line = tuple[str, int]
# Code whose execution can be seen: an expression from its first line and column to its last, or
# else a `whole_line` or the `entering` of a function.
Span = tuple[str, int, int, int, int]
# `glance` runs a case but leaves out a random op's many draws. `blame` also finds what is at fault.
How = Literal["trace", "glance", "run", "blame"]
# Who works out a result, where the backend does not.
Host = Literal["host", "pytorch"]


def whole_line(file: str, line: int) -> Span:
    return file, line, 0, 0, 0


def entering(file: str, first_line: int) -> Span:
    return file, first_line, -1, 0, 0


@dataclass(frozen=True)
class OnBuild:
    """A job for the build in one folder, for the installed one (""), or for PyTorch alone."""

    root: str | None
    job: Any
    # After this time of day the job is not begun, and its result is None.
    deadline: float = float("inf")

    @property
    def patience(self) -> float:
        return getattr(self.job, "patience", float("inf"))


@dataclass(frozen=True)
class StartJob:
    """A worker's first job, if it is to note what runs as the backend is imported and started."""

    watched: frozenset[Span] = frozenset()
    # To be imported as well.
    modules: tuple[str, ...] = ()


@dataclass(frozen=True)
class Started:
    # By module, why it does not import. The backend as a whole goes by "".
    errors: dict[str, str] = field(default_factory=dict)
    # By the same, the lines of the build that the error came through, innermost first.
    places: dict[str, tuple[Line, ...]] = field(default_factory=dict)
    executed: tuple[Span, ...] = ()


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

    def digests(self, keys: Iterable[str]) -> list[str | None]:
        """Of all the code that a call runs if it looks up these keys."""
        entries = map(self.entries.get, keys)
        return [self.core.digest, *(entry.digest if entry else None for entry in entries)]


@dataclass(frozen=True)
class CarefulJob:
    """A job that makes cases, less any input that takes PyTorch down."""

    handler = "opcov.worker.fatal_inputs:run_carefully"
    job: Any


@dataclass(frozen=True)
class OutlineJob:
    handler = "opcov.worker.gate.lowering_index:run_outline"
    # The build's folder, and the top-level modules in it.
    root: str
    modules: tuple[str, ...]


@dataclass(frozen=True)
class SettingJob:
    """Asks for a survey that leaves out the code of a build that lies in a folder."""

    handler = "opcov.worker.gate.examine:run_setting"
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
    # The shape and dtype of each array that it gives.
    results: tuple[tuple[tuple[int, ...], str], ...] = ()


@dataclass(frozen=True)
class Examination:
    """A case as one build traces or runs it."""

    # None for a case that was run, or that cannot be traced.
    program: Program | None = None
    verdict: Verdict | None = None
    # The keys that were looked up, or None where the backend does not show them.
    asked: tuple[str, ...] | None = None
    executed: tuple[Span, ...] = ()
    host: Host | None = None
    # The op whose lowering takes its values to the host, where that is known.
    host_op: str | None = None
    # The result differs from the CPU's, which has overflowed.
    cpu_is_unreliable: bool = False
    # Its worker ran out of time or memory, or died outside the backend.
    is_lost: bool = False


@dataclass(frozen=True)
class ExamineJob:
    handler = "opcov.worker.gate.examine:run_examine"
    case: Case
    how: How
    # The code whose execution is to be reported, and the build's folder if it has one.
    watched: frozenset[Span] = frozenset()
    root: str = ""
    # For a converter, the cases of this job and the next ones, to convert at once.
    ahead: tuple[Case, ...] = ()

    @property
    def patience(self) -> float:
        """A made-up value may be a loop's bound. A hang that is blamed gets the whole limit."""
        if self.how == "blame" or self.ahead or not (self.case.hostile or self.case.probe):
            return float("inf")
        return 10 if self.case.hostile else 40


@dataclass(frozen=True)
class CpuFaultJob:
    """Asks whether the CPU overflows on a case, or contradicts itself."""

    handler = "opcov.worker.gate.cpu_faults:run_cpu_fault"
    case: Case


@dataclass(frozen=True)
class TraceModulesJob:
    """Asks for the whole-model job of each mode of every Nth small module, by their names."""

    handler = "opcov.worker.gate.run_modules:run_trace"
    scratch: Path
    seconds: float
    part: int
    parts: int


@dataclass(frozen=True)
class ScriptsJob:
    """Asks for the names of the small scripts that apply to the backend."""

    handler = "opcov.worker.gate.run_modules:run_scripts"


@dataclass(frozen=True)
class ModuleJob:
    """Asks how a small module fares by each route of a mode."""

    handler = "opcov.worker.gate.run_modules:run_module"
    name: str
    # None for a script, which takes the backend by a route of its own.
    job: GraphJob | None
    watched: frozenset[Span] = frozenset()
    root: str = ""


@dataclass(frozen=True)
class MadeCases:
    """Cases, or why they could not be made. There may be none to make."""

    cases: tuple[Case, ...] = ()
    error: str | None = None


@dataclass(frozen=True)
class IndexJob:
    """Asks which ops each of every Nth OpInfo entry comes to."""

    handler = "opcov.worker.gate.seeds:run_index"
    part: int
    parts: int


@dataclass(frozen=True)
class SampleJob:
    """Asks for the calls that an OpInfo entry's samples make of some keys."""

    handler = "opcov.worker.gate.seeds:run_samples"
    entry: str
    dtype: str
    keys: tuple[str, ...]
    part: int = 0
    parts: int = 1


@dataclass(frozen=True)
class InventJob:
    """Asks for calls of some keys, made from their schemas alone."""

    handler = "opcov.worker.gate.seeds:run_invent"
    keys: tuple[str, ...]


@dataclass(frozen=True)
class ShrinkJob:
    """Asks for a small form of each of some models' cases."""

    handler = "opcov.worker.gate.seeds:run_shrink"
    cases: tuple[Case, ...]


@dataclass(frozen=True)
class Constants:
    """What changed code names, and so may treat apart."""

    numbers: tuple[int | float, ...] = ()
    dtypes: tuple[str, ...] = ()
    words: tuple[str, ...] = ()


Variety = Literal[
    "values",
    "arguments",
    "dtypes",
    "autocast",
    "gradient",
    "partials",
    "lengths",
    "sizes",
    "ranks",
    "constants",
]


@dataclass(frozen=True)
class VaryJob:
    """Asks for cases like one. `lengths` come in pairs: long, and four times as long."""

    handler = "opcov.worker.vary.cases:run_vary"
    case: Case
    variety: Variety
    constants: Constants = Constants()
    # For `sizes`, the longest that the case's longest axis is made, unless the constants say so.
    longest: int = 1 << 31
