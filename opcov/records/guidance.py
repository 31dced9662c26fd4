"""What is known about reproducing and fixing a blocker."""

from dataclasses import dataclass
from typing import Literal

from opcov.records.cases import Case
from opcov.records.verdicts import Cause, Lowering, Outcome


@dataclass(frozen=True)
class Cure:
    """Something to register in place of an op's lowering."""

    # `twin` runs an in-place op's out-of-place form, and `detour` runs the op on the CPU.
    # `lowering` is from opcov's own library. `backward` mends `backward()`, for every op.
    kind: Literal["lowering", "decomposition", "twin", "detour", "backward"]
    # What it is registered for.
    ops: tuple[str, ...]
    # The ops that it comes down to on the backend.
    parts: tuple[str, ...] = ()


JAX_GRADIENTS = Cure("backward", ())
# What a fault of torchax's views calls for, where no single call shows it.
INDEXING = Cure(
    "lowering", tuple(f"torch.Tensor.{n}" for n in ("__getitem__", "__setitem__", "tolist"))
)


@dataclass(frozen=True)
class Piece:
    """The code at a blocker's `file:line`."""

    source: str
    # What it is registered for, which need not be the op that the model calls.
    ops: tuple[str, ...]
    text: str


@dataclass(frozen=True)
class Breakage:
    """What is known of a blocker when fixes are proposed for it."""

    lowerings: tuple[Lowering, ...]
    pieces: tuple[Piece, ...]
    # The blamed op's overloads that the failing calls reach on the CPU, and those calls' names.
    overloads: tuple[str, ...]
    calls: tuple[str, ...]
    # The positions of the arguments that models keep on the CPU.
    host_positions: tuple[int, ...]
    # The sets of ops in opcov's own library of lowerings that may be the cure.
    shipped: tuple[tuple[str, ...], ...]


@dataclass(frozen=True)
class FixTarget:
    """What an edit is aimed at, by names that still hold after other edits to the source."""

    overloads: tuple[str, ...] = ()
    keys: tuple[str, ...] = ()
    calls: tuple[str, ...] = ()
    host_positions: tuple[int, ...] = ()
    methods: tuple[str, ...] = ()
    shipped: tuple[tuple[str, ...], ...] = ()


@dataclass(frozen=True)
class Edit:
    """One of the edits that are proposed for a target, so that it can be made again."""

    target: FixTarget
    summary: str


@dataclass(frozen=True)
class Fix:
    """An edit to the backend's source that made a blocker's failing cases pass."""

    # What it does, as Markdown.
    summary: str
    diff: str


@dataclass(frozen=True)
class Candidate:
    """A fix with the edits that it is made of, for combining it with others."""

    fix: Fix
    edits: tuple[Edit, ...]


@dataclass(frozen=True)
class Combined:
    """Several fixes as one change to the backend."""

    diff: str
    # The new text of each file that changed, by its path in the diff.
    texts: dict[str, str]


@dataclass(frozen=True)
class Remedy:
    """What is known about fixing one blocker."""

    schemas: tuple[str, ...] = ()
    registration: str | None = None
    # The first that made every failing case pass, and how many cases that was.
    cure: Cure | None = None
    verified_on: int = 0
    pieces: tuple[Piece, ...] = ()
    # Whether the cases pass once the blamed piece alone is right. None if that cannot be tried.
    suffices: bool | None = None
    # The first that was found. `opcov fix` puts it through the gate.
    fix: Fix | None = None
    # The smallest failing cases, by which `opcov fix` judges a patch.
    cases: tuple[Case, ...] = ()


@dataclass(frozen=True)
class Explanation:
    """One failing case, made small."""

    triggers: tuple[str, ...] = ()
    repro: str | None = None
    test: str | None = None
    test_file: str | None = None
    # Why there is no repro.
    obstacle: str | None = None
    # What the CPU and the backend give for the repro.
    expected: str | None = None
    observed: str | None = None
    # The trivial stand-ins that pass the test, since on every input that was tried they are right.
    fooled_by: tuple[str, ...] = ()
    # How its case fails. One blocker may raise for some calls, and be silently wrong for others.
    verdict: Outcome | None = None


@dataclass(frozen=True)
class Tried:
    """One step of the search for a trigger: whether a variation fails. None if it tells nothing."""

    fails: bool | None


@dataclass(frozen=True)
class Shown:
    """What a repro compared, as text."""

    expected: str
    observed: str


@dataclass(frozen=True)
class ExplainJob:
    handler = "opcov.worker.explain.minimise:explain"
    case: Case
    cause: Cause
    # The first steps of the search, from workers that did not live to finish it.
    known: tuple[Tried, ...] = ()
    search: bool = True
    # Other failing cases, for when a trivial stand-in would pass this one.
    spares: tuple[Case, ...] = ()


@dataclass(frozen=True)
class ReproJob:
    handler = "opcov.worker.explain.run_repro:run_repro"
    script: str
    key: tuple[str, str]
    # The fault is a wrong result, so the script must fail in a comparison, and not by an error.
    is_silent: bool = False


@dataclass(frozen=True)
class RemedyJob:
    handler = "opcov.worker.explain.find_fixes:find_remedy"
    cause: Cause
    cases: tuple[Case, ...]
    # Each place where the blocker was met. Modes can reach one op by different code.
    lowerings: tuple[Lowering, ...] = ()


@dataclass(frozen=True)
class FixJob:
    """Asks for an edit under which the cases pass."""

    handler = "opcov.worker.explain.find_fixes:find_fix"
    cases: tuple[Case, ...]
    lowerings: tuple[Lowering, ...]
    # The summaries of the fixes that the gate did not pass.
    refused: tuple[str, ...] = ()
    # For a fault that no single call shows, the ops of opcov's library that should cure it.
    shipped: tuple[str, ...] = ()


@dataclass(frozen=True)
class CombineJob:
    handler = "opcov.worker.explain.find_fixes:combine_fixes"
    edits: tuple[Edit, ...]
