"""Finding the op and the changed line behind each regression, and confirming it afresh."""

from collections import Counter, defaultdict
from collections.abc import Sequence, Set

from opcov.gate.by_diff.builds import Build, seen_of_loss
from opcov.gate.by_diff.case_runs import CaseRun
from opcov.gate.by_diff.plan import Plan
from opcov.gate.by_diff.python_diff import Diff, spans_of
from opcov.gate.by_diff.statements import Statement
from opcov.gate.group_findings import plainness
from opcov.records.gate import Examination, ExamineJob, How, Span
from opcov.records.verdicts import NARROWING
from opcov.runtime.worker_pool import Lost

# So many suspects are blamed at once, and so many of each op and kind are run afresh.
_BLAMED, _CONFIRMED = 4, 2
# Shared code that breaks so many cases has been shown to, whatever else of it has changed.
_MANY = 24


class Locator:
    def __init__(self, base: Build, head: Build, diff: Diff, plans: Sequence[Plan]) -> None:
        self._base, self._head, self._diff, self._plans = base, head, diff, plans
        self._changed = {plan.op.op: plan for plan in plans if plan.op.keys}
        self.watched = spans_of(diff.changed)
        # How many right modules ran each span, and all that the wrong ones and wrong cases ran.
        self.cleared = Counter[Span]()
        self.suspected: set[Span] = set()

    def blame(self, plan: Plan, runs: Sequence[CaseRun]) -> None:
        """Settle the plan, unless its regressions are those of another op that changed."""
        if not plan.op.keys:
            # Another plan may have shown its statements wrong since.
            self.settle(plan)
        suspects = sorted((r for r in runs if r.is_regression and not r.is_blamed), key=plainness)
        while suspects and not plan.is_settled:
            firsts = list({run.kind: run for run in suspects[::-1]}.values())
            chosen = list(dict.fromkeys((*firsts, *suspects)))[:_BLAMED]
            for how in ("trace", "blame"):
                own = [run for run in chosen if _how(run) == how]
                found = self._head.examine([run.case for run in own], how, self.watched)
                for run in own:
                    self._take(plan, run, found.get(run.case.id))
            others = {run.op for run in chosen if run.op != plan.op.op} & self._changed.keys()
            for run in suspects:
                used = {each.op for each in run.after.lowerings} if run.after else set()
                if not run.is_blamed and used & others:
                    run.op, run.is_blamed = min(used & others), True
            suspects = [run for run in suspects if not run.is_blamed]
            self.settle(plan, chosen)
        for run in suspects:
            # Unless it was right before, it may be an older op's fault.
            run.is_inherited = True
            run.op = run.op if plan.op.keys else run.case.call.op

    def settle(self, plan: Plan, more: Sequence[CaseRun] = ()) -> None:
        found = [run for run in (*plan.runs, *more) if run.is_regression and run.is_blamed]
        if plan.op.keys:
            plan.is_settled = any(run.op == plan.op.op for run in found)
            return
        own = set(plan.op.statements)
        stretches = [
            run
            for run in (*self._diff.runs, *([s] for s in self._diff.beside_deletions))
            if own & {*run}
        ]
        # A row of a table runs in no case, and shows in the op that it names.
        named = (run for each in self._plans if each.op.is_named for run in each.runs)
        sources = {run.source for run in named if run.is_regression}
        is_named = all(
            not spans_of(run).isdisjoint(self.suspected)
            or any(f"{each.file}:{each.line}" in sources for each in run)
            for run in stretches
        )
        count = sum(run.op not in self._changed for run in found)
        is_shown = bool(count or (own and (self.suspected or sources)))
        plan.is_settled = count >= _MANY or (is_named and is_shown)

    def settle_by_modules(self, elsewhere: Sequence[Statement]) -> None:
        """Code that fails a module need not be shown wrong again in each op that shares it."""
        shown = {each for each in elsewhere if not spans_of([each]).isdisjoint(self.suspected)}
        for plan in self._plans:
            op = plan.op
            if not op.keys:
                self.settle(plan)
            elif op.share < 1 and op.statements and not op.is_named:
                plan.is_settled = shown.issuperset(op.statements)

    def _take(self, plan: Plan, run: CaseRun, seen: Examination | None) -> None:
        run.is_blamed = True
        if seen is None:
            return
        run.after = seen.verdict or run.after
        causes = run.after.causes if run.after else ()
        blamed = [cause.lowering for cause in causes if cause.lowering.id != NARROWING]
        own = [each.op for each in blamed if each.op in self._changed]
        # The fault may be an old one, in an op that the new code calls.
        run.is_inherited = bool(causes) and not own
        if plan.op.keys:
            inner = (each.op for each in blamed if each.source != plan.op.source)
            other = next((op for op in inner if op in self._changed), plan.op.op)
            run.op = plan.op.op if plan.op.op in own else other
        else:
            run.op = (*own, *(each.op for each in blamed), run.case.call.op)[0]
        if run.is_regression:
            run.executed |= {*seen.executed}
            op = self._changed.get(run.op, plan).op
            self.suspected.update(seen.executed if op.is_named or not op.keys else ())
            fallback = op.source or next((each.source for each in blamed), None)
            run.source = self.source(run.executed, op.statements) or fallback

    def source(self, executed: Set[Span], own: Sequence[Statement]) -> str | None:
        """The changed line that ran, and least in what was right. Else one that it rests on."""

        def doubt(each: Statement) -> tuple[object, ...]:
            ran = spans_of([each]) & executed
            return each not in own, min(self.cleared[s] for s in ran), each.is_definition

        ran = [each for each in self._diff.changed if not each.spans.isdisjoint(executed)]
        best = min(
            ran, key=doubt, default=own[0] if own and (own[0].function or len(own) == 1) else None
        )
        return f"{best.file}:{best.line}" if best else None

    def confirm(self) -> bool:
        """Run the plainest regressions in fresh workers. True if some did not hold."""
        groups: dict[tuple[str, str], list[tuple[Plan, CaseRun]]] = defaultdict(list)
        for plan in self._plans:
            for run in (run for run in plan.runs if run.is_regression and run.after):
                groups[run.op, run.kind].append((plan, run))
        chosen = [
            pair
            for group in groups.values()
            if not any(run.is_confirmed for _, run in group)
            for pair in sorted(group, key=lambda pair: plainness(pair[1]))[:_CONFIRMED]
        ]
        if not chosen:
            return False
        jobs = {
            r.case.id: ExamineJob(r.case, "blame", self.watched, self._head.root or "")
            for _, r in chosen
        }
        is_apart = self._head.describe().order_matters
        new = _afresh(self._head, list(jobs.values()), is_apart)
        # The base, too, may have been right only through what an earlier case left in its worker.
        old = _afresh(self._base, [ExamineJob(job.case, "run") for job in jobs.values()], is_apart)
        for plan, run in chosen:
            first = run.after
            run.before, run.is_lost = old[run.case.id].verdict, old[run.case.id].is_lost
            self._take(plan, run, new[run.case.id])
            run.is_confirmed = run.is_regression
            run.flaky = first if run.is_right and not run.is_regression else None
        for plan in dict.fromkeys(plan for plan, _ in chosen):
            self.settle(plan)
        return not all(run.is_confirmed for _, run in chosen)


def _how(run: CaseRun) -> How:
    return "blame" if run.after else "trace"


def _afresh(build: Build, jobs: Sequence[ExamineJob], is_apart: bool) -> dict[str, Examination]:
    if jobs:
        build.rest()
    batches = [[job] for job in jobs] if is_apart else [jobs[::2], jobs[1::2]]
    return {
        done.job.case.id: seen_of_loss(done) if isinstance(done.result, Lost) else done.result
        for done in build.run(batches, single_use=is_apart)
    }
