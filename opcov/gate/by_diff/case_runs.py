"""One case on both builds, with what its programs say beside its verdicts."""

from dataclasses import dataclass
from typing import Literal

from opcov.gate.policy import RIGHT, Comparison
from opcov.records.cases import Case
from opcov.records.gate import Examination, Program, Span
from opcov.records.verdicts import FAILURES, KINK

# A program is many times slower with so many times the steps or the work, and at least this many.
_MORE_STEPS, _LEAST_STEPS = 32, 128
_MORE_WORK, _LEAST_WORK = 24, 1 << 14
# The longest axis to try for a lowering that cannot be traced, and for one that loops along it.
_UNTRACED, _LOOPED = 2**12 + 3, 2**15 + 3


@dataclass(eq=False)
class CaseRun(Comparison):
    """It has no verdicts where no run was needed."""

    case: Case
    # For a model's call, the id of the full-size case that this one stands for.
    original: str | None = None
    reaches: bool = False
    # The base's first, then the head's.
    programs: tuple[Program | None, Program | None] = (None, None)
    executed: frozenset[Span] = frozenset()
    # The keys that it looked up in the head's table, if the backend shows them.
    asked: frozenset[str] | None = None
    # Its causes have been looked for, and a fresh worker has borne it out.
    is_blamed: bool = False
    is_confirmed: bool = False

    def note_lookups(self, seen: Examination) -> None:
        if seen.asked is not None:
            self.asked = frozenset(seen.asked).union(self.asked or ())

    @property
    def is_same(self) -> bool:
        old, new = self.programs
        return old is not None and bool(old.digest) and old == new

    @property
    def fails(self) -> bool:
        return self.after is not None and self.after.outcome in FAILURES

    @property
    def is_right(self) -> bool:
        return self.after is not None and self.after.outcome in RIGHT

    @property
    def hangs_anyway(self) -> bool:
        """A made-up case that hangs both builds, or the CPU both times, is no lack of time."""
        outcomes = {verdict and verdict.outcome for verdict in (self.before, self.after)}
        is_made_up = bool(self.case.hostile or self.case.probe)
        return is_made_up and outcomes in ({"timeout"}, {"unchecked"})

    @property
    def needs_base(self) -> bool:
        """Whether the head falls short, and the base has yet to say if that is new."""
        falls_short = self.after is not None and (self.after.outcome != "ok" or bool(self.host))
        return falls_short and self.before is None

    @property
    def is_telling(self) -> bool:
        """Whether a fault at the head would have shown in it."""
        return self.is_same or self.is_right or self.is_regression

    @property
    def had_a_choice(self) -> bool:
        """Whether the head may be right only since ties and subgradients are free."""
        if self.after is None or self.after.outcome != "ok":
            return False
        return KINK in self.after.notes or (self.after.rule, self.case.hostile) == ("ties", "mild")


def slowdown(short: CaseRun, long: CaseRun) -> tuple[Literal["grows", "slower"], str] | None:
    """A kind of regression and its evidence, from one call at two lengths."""
    (old_short, new_short), (old, new) = short.programs, long.programs
    if not (old_short and new_short and old and new and new.digest):
        return None
    if new.size >= 2 * max(new_short.size, 2 * old.size) and old.size < 2 * old_short.size:
        sizes = f"from {new_short.size:,} to {new.size:,} operations"
        return "grows", f"its program goes {sizes} at four times the length; it had {old.size:,}"
    if new.steps >= max(_MORE_STEPS * old.steps, _LEAST_STEPS):
        return "slower", f"its program takes {new.steps:,} steps in turn; it took {old.steps:,}"
    # A fixed number of further passes is fused away. More work for each element is not.
    is_steeper = new.work * old_short.work > 1.1 * old.work * new_short.work
    if new.work >= max(_MORE_WORK * old.work * (1 if is_steeper else 2), _LEAST_WORK) and old.work:
        return "slower", f"its program does {new.work // old.work:,} times the work"
    return None


def longest_axis(short: CaseRun, long: CaseRun) -> int:
    """How long the axis may be made, to judge by how the programs grow with it."""
    pairs = [(a, b) for a, b in zip(short.programs, long.programs, strict=True) if a and b]
    if any(b.size >= 2 * a.size for a, b in pairs):
        return 0
    if not pairs or any(b.work >= 8 * a.work > 0 for a, b in pairs):
        return 2 * _UNTRACED
    return _LOOPED if any(b.steps >= 2 * a.steps > 0 for a, b in pairs) else 1 << 31
