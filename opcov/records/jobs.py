"""What the main process and a backend's workers say to each other. Standard library only.

A job's `handler` names the function that a worker calls with its Backend and the job.
"""

from dataclasses import dataclass, field

from opcov.records.cases import Case
from opcov.records.traces import Site
from opcov.records.verdicts import Lowering, State, Verdict

# Elements of a call's inputs and outputs together, above which it runs at a reduced size.
BUDGET = 1 << 20
# The same before a whole-model check, which would compile the call at its own size anyway.
WHOLE_MODEL_BUDGET = 1 << 23
# The calls that a converter gets as one program.
CONVERTED_AT_ONCE = 48
# The part of a survey that covers the backend's core.
SHARED_CODE = "code that every op may depend on"


@dataclass(frozen=True)
class Stage:
    """What a worker is about to do, so that a crash or a hang can be put down to it."""

    # None while opcov's own code or the CPU reference runs.
    lowering: Lowering | None = None
    # In a whole-model check, the step at hand.
    step: int | None = None
    op: str = ""
    site: Site = field(default_factory=Site)
    # A failure that stands even if the worker is lost while looking for its exact cause.
    verdict: Verdict | None = None


@dataclass(frozen=True)
class CaseJob:
    handler = "opcov.worker.judge.verdicts:run_case"
    case: Case
    after_crash: bool = False
    full_size: bool = False
    budget: int = BUDGET
    # What an earlier run gave. A reduced run that gives the same needs no other at full size.
    before: State | None = None
    # For a stand-in, the calls with the user's own values. Those decide the verdict.
    originals: tuple[Case, ...] = ()
    # For a converter, the calls that this job and the next ones will make, to convert at once.
    ahead: tuple[Case, ...] = ()


@dataclass(frozen=True)
class TraceJob:
    handler = "opcov.worker.judge.trace_only:looks_wrong"
    case: Case


@dataclass(frozen=True)
class ProbeJob:
    handler = "opcov.worker.vary.cases:run_probes"
    case: Case


@dataclass(frozen=True)
class SurveyJob:
    handler = "opcov.worker.cache_key:run_survey"


@dataclass(frozen=True)
class Code:
    """Digests of a backend's code."""

    # What any call may depend on, and all of it down to the comments.
    core: str
    whole: str
    # For each key of the table of lowerings, the code that only this entry leads to.
    entries: dict[str, str] = field(default_factory=dict)
    # For the `file:line` of each function, a name that edits elsewhere leave alone.
    anchors: dict[str, str] = field(default_factory=dict)
    # By file, its share of the core.
    files: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Loaded:
    """A worker's note of the packages that it has loaded, each by its folder or its one file."""

    roots: tuple[str, ...] = ()
    # Why the files may not be what was loaded.
    doubt: str | None = None


@dataclass
class Later:
    """What a backend's workers have loaded beyond their survey. It grows as they report."""

    started_ns: int = 0
    # Whether the packages lie on other machines, where the cache cannot read them.
    is_remote: bool = False
    roots: set[str] = field(default_factory=set)
    is_in_doubt: bool = False


@dataclass(frozen=True)
class Survey:
    # Covers all that a verdict rests on but its case and the table's entries.
    key: str
    # Equal on machines that have the same opcov, libraries, settings and backend.
    build: str
    code: Code
    # The files and folders that all of this was read from.
    paths: tuple[bytes, ...] = field(default=(), compare=False)
    # What the key is made of, by the words that say so to a user.
    parts: dict[str, str] = field(default_factory=dict, compare=False)
    # All that is installed beside the backend, with which a live run builds its model.
    packages: str = ""
    # Why the key may not cover all that a verdict rests on. Nothing is cached then.
    doubt: str | None = None
    later: Later = field(default_factory=Later, compare=False)


@dataclass(frozen=True)
class Source:
    """Where a machine has some code, and digests of it."""

    place: str
    python: str
    # Empty where binaries may differ, as between a release for CPUs and one for accelerators.
    binaries: str = ""
    # Whether a cluster's nodes must load it. Other code has to match only if they do.
    is_needed: bool = True


@dataclass(frozen=True)
class SourcesJob:
    handler = "opcov.worker.source_digests:run_sources"
    chosen: dict[str, Source]


@dataclass(frozen=True)
class TableJob:
    """Asks how the backend provides these ops and the Core ATen ones."""

    handler = "opcov.worker.op_table:run_table"
    ops: tuple[str, ...]


@dataclass(frozen=True)
class Table:
    core: tuple[str, ...]
    support: dict[str, str]
    lowerings: tuple[Lowering, ...]
