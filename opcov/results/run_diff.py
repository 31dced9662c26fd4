"""What was fixed and broken between two runs, or between two backends."""

from collections.abc import Iterator
from dataclasses import dataclass

from opcov.records.run import RunRecord
from opcov.records.verdicts import FAILURES


@dataclass(frozen=True)
class Difference:
    mode: str
    model: str
    before: str
    after: str
    # Blockers by op: shown to be right, shown to have been right, and those that one side lacks.
    fixed: list[str]
    unchecked: list[str]
    broken: list[str]
    new: list[str]


class _Side:
    def __init__(self, run: RunRecord, backend: str) -> None:
        self.models = {(row.mode, row.model): row for row in run.models if row.backend == backend}
        self._verdicts = {row.case: row.verdict for row in run.verdicts if row.backend == backend}

    def status(self, key: tuple[str, str]) -> str:
        return self.models[key].status if key in self.models else "absent"

    def lacks(self, key: tuple[str, str], other: "_Side") -> tuple[list[str], list[str]]:
        """The other side's blockers that this one lacks: those shown to be right, and the rest."""
        right, unknown, own = list[str](), list[str](), self.models.get(key)
        for blocker in other.models[key].blockers if key in other.models else ():
            if own and any(blocker.op == kept.op for kept in own.blockers):
                continue
            seen = [self._verdicts.get(case) for case in blocker.cases]
            if seen and None not in seen:
                passes = not {*FAILURES, "unchecked"}.intersection(seen)
            elif own and own.status_with(()) == "ready":
                # The model was traced again, or only the whole-model check saw this.
                passes = bool(seen) or own.whole_model in ("passed", "failed")
            else:
                passes = False
            (right if passes else unknown).append(blocker.op)
        return right, unknown


def differences(before: RunRecord, old: str, after: RunRecord, new: str) -> Iterator[Difference]:
    """What changed for each model between backend `old` of one run and `new` of another."""
    first, second = _Side(before, old), _Side(after, new)
    for key in dict.fromkeys((*first.models, *second.models)):
        changes = (*second.lacks(key, first), *first.lacks(key, second))
        if any(changes) or first.status(key) != second.status(key):
            yield Difference(*key, first.status(key), second.status(key), *changes)
