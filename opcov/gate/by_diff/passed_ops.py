"""The ops that one gate has passed, so that the next gate of a smaller patch need not repeat them.

An op's result holds for as long as the shared code, and every entry of the table that its cases
looked up, lead to the same code. The base must be the same throughout.
"""

from collections.abc import Iterable, Set

from opcov.gate.by_diff.plan import Plan
from opcov.gate.by_diff.python_diff import Diff
from opcov.gate.result import GateResult
from opcov.records.gate import Outline, Span


class PassedOps:
    def __init__(self) -> None:
        # By op, the keys that its result rests on, and the digests of their code.
        self._rests_on: dict[str, tuple[list[str], list[str | None]]] = {}

    def has(self, op: str, outline: Outline) -> bool:
        keys, digests = self._rests_on.get(op, ([], []))
        return digests == outline.digests(keys)

    def add(
        self,
        plans: Iterable[Plan],
        outline: Outline,
        result: GateResult,
        diff: Diff,
        executed_anyway: Set[Span],
    ) -> None:
        """Those of some finished plans that would have passed without the others."""
        named = {each.op for each in result.regressions} | {gap.subject for gap in result.gaps}
        clean = [plan for plan in plans if plan.op.op not in named and _is_clean(plan)]
        while (kept := _fully_executed(clean, diff, executed_anyway)) != clean:
            clean = kept
        for plan in clean:
            keys = sorted({*plan.op.keys, *(key for run in plan.runs for key in run.asked or ())})
            self._rests_on[plan.op.op] = keys, outline.digests(keys)


def _is_clean(plan: Plan) -> bool:
    is_finished = plan.tier is None and not plan.is_settled
    is_in_doubt = any(r.is_regression or r.change == "unrun" or r.asked is None for r in plan.runs)
    is_judged = any(run.is_telling for run in plan.runs)
    return bool(plan.op.keys) and is_finished and is_judged and not is_in_doubt


def _fully_executed(plans: list[Plan], diff: Diff, anyway: Set[Span]) -> list[Plan]:
    """Those whose changed statements all ran in one of these plans."""
    runs = (run for plan in plans for run in plan.runs if run.is_telling and run.op == plan.op.op)
    executed = {*anyway, *(span for run in runs for span in run.executed)}
    missed = {(each.file, each.first) for stretch in diff.unexecuted(executed) for each in stretch}
    return [p for p in plans if missed.isdisjoint((e.file, e.first) for e in p.op.statements)]
