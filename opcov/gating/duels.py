"""One case on both builds, and what the difference between them amounts to."""

from dataclasses import dataclass

from opcov.records.aiming import Program
from opcov.records.cases import Case
from opcov.records.verdicts import FAILURES, KINK, Verdict

# A result just beyond its tolerance, where the other build's was just within, is only rounding.
_CLEAR_MARGIN, _CLEAR_FACTOR = 2, 4
# A program is many times slower with so many times the steps or the work, and at least this many.
_MORE_STEPS, _LEAST_STEPS = 32, 128
_MORE_WORK, _LEAST_WORK = 24, 1 << 14


@dataclass
class Duel:
    case: Case
    # For a model's call, the ids of the full-size cases that this one stands for.
    originals: tuple[str, ...] = ()
    reaches: bool = False
    # The base's first, then the head's.
    programs: tuple[Program | None, Program | None] = (None, None)
    # Absent where no run was needed.
    before: Verdict | None = None
    after: Verdict | None = None

    @property
    def verdicts(self) -> tuple[Verdict, Verdict] | None:
        return (self.before, self.after) if self.before and self.after else None

    @property
    def is_same(self) -> bool:
        old, new = self.programs
        return old is not None and bool(old.digest) and old == new

    @property
    def is_right(self) -> bool:
        """Whether nothing is known against it at the head."""
        return self.after is None or self.after.outcome == "ok"

    @property
    def fails(self) -> bool:
        return self.after is not None and self.after.outcome in FAILURES

    @property
    def needs_base(self) -> bool:
        """Whether the head falls short, and the base has yet to say if that is new."""
        falls_short = self.after is not None and self.after.outcome not in ("ok", "unchecked")
        return falls_short and self.before is None

    @property
    def is_telling(self) -> bool:
        """Whether a fault at the head could have shown in it."""
        if self.verdicts is None:
            return self.is_same or (self.after is not None and self.is_right)
        return any(
            verdict.outcome not in (*FAILURES, "unchecked") for verdict in self.verdicts
        ) or (self.is_newly_wrong)

    @property
    def is_worse(self) -> bool:
        return self.verdicts is not None and is_worse(*self.verdicts)

    @property
    def is_better(self) -> bool:
        return self.verdicts is not None and is_worse(*self.verdicts[::-1])

    @property
    def had_a_choice(self) -> bool:
        """Whether the head may be right only since ties and subgradients are free."""
        if self.after is None or self.after.outcome != "ok":
            return False
        return KINK in self.after.notes or (self.after.rule, self.case.hostile) == ("ties", "mild")

    @property
    def is_newly_wrong(self) -> bool:
        """The base refused the call, and the head gives a wrong answer."""
        if self.verdicts is None:
            return False
        old, new = self.verdicts
        return old.outcome in ("missing", "error") and new.outcome == "wrong" and _is_clear(new)

    @property
    def binds_new_code(self) -> bool:
        """Whether a wrong answer here is to be held against code that never gave a right one."""
        assert self.verdicts is not None
        old, new = self.verdicts
        if old.outcome == "error":
            # Lifting a refusal lets through whatever was wrong behind it in other dtypes.
            halves = any(spec.dtype.endswith("float16") for spec in self.case.tensors)
            return not (self.case.hostile or halves)
        if self.case.hostile == "special":
            return new.rule == "pointwise"
        return self.case.hostile != "extreme"


def is_worse(old: Verdict, new: Verdict) -> bool:
    if old.outcome == "ok":
        is_lost = new.outcome in (*FAILURES, "imprecise", "fallback")
    else:
        is_lost = old.outcome in ("imprecise", "fallback") and new.outcome in FAILURES
    return is_lost and (new.outcome == "fallback" or _is_clear(new, old.margin or 0))


def _is_clear(failure: Verdict, before: float = 0) -> bool:
    margin = failure.margin
    return margin is None or not 1 < margin <= max(_CLEAR_MARGIN, _CLEAR_FACTOR * before)


def slowdown(short: Duel, long: Duel) -> tuple[str, str] | None:
    """A kind of regression and its evidence, from one call at two lengths."""
    (old_short, new_short), (old, new) = short.programs, long.programs
    if not (old_short and new_short and old and new):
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
