"""What the difference between an expected verdict and a found one amounts to."""

from dataclasses import dataclass
from typing import Literal

from opcov.records.cases import Case
from opcov.records.gate import Host
from opcov.records.verdicts import FAILURES, Verdict

Change = Literal[
    # These fail a gate.
    "broken", "new", "degraded", "unchecked", "vanished", "host", "pytorch", "grows", "slower",
    # These do not, but a baseline no longer holds.
    "changed", "fixed",
    # `unrun` is a case on which the head gave no answer.
    "better", "same", "unrun",
]  # fmt: skip
REGRESSIONS: tuple[Change, ...] = (
    *("broken", "new", "pytorch", "host", "degraded", "unchecked", "vanished"),
    *("grows", "slower"),
)
RIGHT = ("ok", "imprecise", "fallback")
_REFUSALS = ("missing", "error")
# A result just beyond its tolerance, where the other build's was just within, is only rounding.
_CLEAR_MARGIN, _CLEAR_FACTOR = 2, 4


@dataclass(eq=False)
class Comparison:
    """A call or a whole module, as it was expected to fare and as it did."""

    # The op that answers for it, and how to name it.
    op: str
    call: str
    # None for a whole module.
    case: Case | None
    # None for one that the expected verdicts lack, and for one that the head lacks.
    before: Verdict | None = None
    after: Verdict | None = None
    # The models that make it, each with its mode.
    users: tuple[tuple[str, str], ...] = ()
    source: str | None = None
    # Who works out the result in the backend's place, where the expected verdict had none do so.
    host: Host | None = None
    # How its program has become slow, and the evidence.
    slowdown: tuple[Literal["grows", "slower"], str] | None = None
    # The CPU overflows or contradicts itself, and so gives no answer to hold the backend to.
    cpu_is_unreliable: bool = False
    # The fault is that of an older op which the new code calls.
    is_inherited: bool = False
    # A worker was lost for a reason that says nothing about the change.
    is_lost: bool = False
    # What it gave at first, if a fresh worker did not bear that out.
    flaky: Verdict | None = None

    @property
    def change(self) -> Change:
        before, after = self.before, self.after
        if self.is_lost:
            return "unrun"
        if after is None:
            return self.slowdown[0] if self.slowdown else "vanished" if before else "same"
        if after.outcome in FAILURES:
            return self._of_failure(after)
        if after.outcome == "unchecked":
            return self._of_unchecked(after)
        if self.host or self.slowdown:
            return self.host or (self.slowdown or ("slower",))[0]
        if before is None or before.outcome == after.outcome:
            return "same"
        if before.outcome == "unchecked":
            return "better"
        if after.outcome == "fallback":
            return "host" if before.outcome in FAILURES else "degraded"
        if before.outcome == "ok":
            return "degraded" if _is_clear(before, after) else "same"
        # Precision varies with the machine, so a gain in it outdates nothing.
        return "fixed" if before.outcome in (*FAILURES, "fallback") else "better"

    def _of_failure(self, after: Verdict) -> Change:
        before = self.before
        if self.cpu_is_unreliable and after.outcome == "wrong":
            return "same"
        if before is None:
            return "new"
        if before.outcome not in FAILURES:
            is_judged = before.outcome in RIGHT or before.margin is None
            return "broken" if is_judged and _is_clear(before, after) else "same"
        if before.state == after.state:
            return "same"
        # Code may refuse an argument, but must be right for one that it takes.
        is_taken = before.outcome in _REFUSALS and after.outcome not in _REFUSALS
        return "broken" if is_taken and not self.is_inherited else "changed"

    def _of_unchecked(self, after: Verdict) -> Change:
        before = self.before
        if before and before.outcome == "unchecked":
            return "same"
        if before is None or not after.repeatable:
            return "unrun" if before is None or before.outcome in RIGHT else "changed"
        # With a margin, the values were compared, and the CPU's own were mostly rounding noise.
        if after.margin is not None and self.case and self.case.probe:
            return "same"
        return "unchecked" if before.outcome in RIGHT else "changed"

    @property
    def is_regression(self) -> bool:
        return self.change in REGRESSIONS

    @property
    def kind(self) -> str:
        """The verdict that a regression has, unless there is more to say."""
        is_plain = self.change in ("broken", "new", "degraded", "changed")
        return self.after.outcome if self.after and is_plain else self.change


def _is_clear(before: Verdict, after: Verdict) -> bool:
    if before.margin is None or after.margin is None:
        return True
    return not 1 < after.margin <= max(_CLEAR_MARGIN, _CLEAR_FACTOR * before.margin)
