"""Putting each plan's cases to both builds, until every plan is at its end."""

import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

from opcov.gate.by_diff.affected_ops import AffectedOp
from opcov.gate.by_diff.batches import Batch, Tier
from opcov.gate.by_diff.blame_lines import Locator
from opcov.gate.by_diff.builds import Build
from opcov.gate.by_diff.case_runs import CaseRun, slowdown
from opcov.gate.by_diff.plan import Plan, share_out_work
from opcov.gate.by_diff.python_diff import Diff, spans_of
from opcov.gate.by_diff.seed_cases import Corpus
from opcov.gate.group_findings import call_of, size_of
from opcov.gate.result import Gap
from opcov.records.cases import Case
from opcov.records.gate import Examination, How, MadeCases, ShrinkJob, Span, VaryJob
from opcov.records.op_stems import stem
from opcov.records.verdicts import FAILURES, Verdict

# Cases to a step. Fewer would leave workers idle, and more would be slow to stop.
_STEP, _FIRST = 96, 4
# Of each batch's cases, so many run compiled, and so many run although their programs are equal.
_COMPILED, _ANYWAY = 1, 2
# A program of more operations than this is measured and not run.
_UNROLLED = 400
# How many calls of a random op are drawn from, and the size at which that is quickest.
_DRAWN, _DRAWN_SIZE = 8, 600
Placed = tuple[Plan, Batch, list[CaseRun]]


class Runner:
    def __init__(
        self, plain: Build, base: Build, head: Build, corpus: Corpus, diff: Diff, plans: list[Plan]
    ) -> None:
        self.plain, self.base, self.head, self.corpus, self.diff = plain, base, head, corpus, diff
        self.plans, self._turns = plans, deque(plans)
        self.locator = Locator(base, head, diff, plans)
        # What ran in a case that would have shown a fault.
        self.executed: set[Span] = set()
        self.unmade: list[Gap] = []
        # Random calls whose distribution was not tested, and by op those whose was.
        self.undrawn = 0
        self._draws = Counter[str]()
        # The ops in which the base does not always break ties as PyTorch does.
        self._unbound: set[str] = set()
        # The changed code that has yet to run.
        self._missed: frozenset[Span] = frozenset()

    @property
    def has_failed(self) -> bool:
        return any(plan.is_settled for plan in self.plans)

    def run(self, tell: Callable[[], None], stops_early: bool = False) -> None:
        """Until the builds' deadline at most. It calls `tell` after each step."""
        while time.time() < self.head.deadline and not (stops_early and self.has_failed):
            if not (batches := self._next_batches()):
                return
            self.step(batches)
            tell()

    def _next_batches(self) -> list[tuple[Plan, Batch]]:
        """The plans take turns."""
        share_out_work(self.plans)
        missed = [each for stretch in self.diff.unexecuted(self.executed) for each in stretch]
        self._missed = spans_of(missed) - self.executed
        places = {(each.file, each.first) for each in missed}
        for plan in self.plans:
            plan.is_searching = any((e.file, e.first) in places for e in plan.op.statements)
        batches, cases = [], 0
        # What a plan's first cases show decides on its others, so those wait.
        until = {p: Tier.FIRST if p.tier == Tier.FIRST else max(Tier) for p in self.plans}
        while cases < _STEP and (turn := self._next_plan(until)):
            batches.append((turn, turn.pop()))
            cases += batches[-1][1].cases
        return batches

    def _next_plan(self, until: Mapping[Plan, Tier]) -> Plan | None:
        for _ in range(len(self._turns)):
            self._turns.rotate(-1)
            if (tier := (plan := self._turns[-1]).tier) is not None and tier <= until[plan]:
                return plan
        return None

    def step(self, batches: Sequence[tuple[Plan, Batch]], even_if_settled: bool = False) -> None:
        jobs = [batch.job for _, batch in batches if not isinstance(batch.job, tuple)]
        answers, placed = iter(self.plain.make(jobs)), list[Placed]()
        for plan, batch in batches:
            made = (
                MadeCases(batch.job) if isinstance(batch.job, tuple) else next(answers)
            ) or MadeCases()
            if made.error:
                job = batch.job
                like = f", on calls like {call_of(job.case)}" if isinstance(job, VaryJob) else ""
                self.unmade.append(Gap("unmade", plan.op.op, detail=made.error + like))
            placed.append((plan, batch, self._runs(plan.op, batch, made.cases)))
        self._trace(placed)
        waiting: dict[Plan, list[CaseRun]] = defaultdict(list)
        for plan, batch, runs in placed:
            if isinstance(batch.job, VaryJob) and batch.variety == "lengths":
                self._measure(batch.job.case, runs)
            if plan.only_searches and batch.variety is None and not self.head.converts:
                # Tracing is far cheaper than running, and has shown which are of any use.
                waiting[plan] += (r for r in runs if r.reaches and r.executed & self._missed)
            else:
                waiting[plan] += _to_run(plan.op, batch, runs, self._missed, not self.head.converts)
        # A plain fault shows in a plan's first few cases, and then the others need not run.
        for runs in waiting.values():
            runs[:] = _compiled_first(runs)
        for part in (slice(_FIRST), slice(_FIRST, None)):
            open_plans = [plan for plan in waiting if even_if_settled or not plan.is_settled]
            self._compare([run for plan in open_plans for run in waiting[plan][part]])
            for plan in open_plans:
                slow = (r for p, _, runs in placed if p is plan for r in runs if r.slowdown)
                self.locator.blame(plan, [*waiting[plan][part], *slow])
        is_cut = time.time() > self.head.deadline
        for plan, batch, runs in placed:
            plan.runs += (run for run in runs if run.reaches and (run.after or run.is_telling))
            # What another op's fault brought down has shown nothing of this one.
            own = (r for r in runs if r.is_telling and (r.op == plan.op.op or not plan.op.keys))
            self.executed.update(span for run in own for span in run.executed)
            if is_cut:
                plan.put_back(batch)
            else:
                plan.learn(batch, runs)

    def _runs(self, op: AffectedOp, batch: Batch, cases: Sequence[Case]) -> list[CaseRun]:
        job = batch.job
        originals = (
            job.cases if isinstance(job, ShrinkJob) else job if isinstance(job, tuple) else ()
        )
        runs = [CaseRun(op.op, call_of(case), case) for case in cases]
        for run, original in zip(runs, originals, strict=False):
            run.original, run.users = original.id, self.corpus.users_of([original.id])
        # A converter has no gradients.
        return [run for run in runs if not (self.head.converts and run.case.call.wrt)]

    def _measure(self, original: Case, runs: Sequence[CaseRun]) -> None:
        for short, long in zip(runs[::2], runs[1::2], strict=False):
            if found := slowdown(short, long):
                # A fix may well take more work than the fault did.
                old = _verdicts(self.base.examine([original, short.case], "run")).values()
                if old and all(verdict.outcome not in FAILURES for verdict in old):
                    long.slowdown = found

    def _trace(self, placed: Sequence[Placed]) -> None:
        # Other values leave a program as it is, and were only made where the two differ.
        traced = [r for _, batch, runs in placed if batch.variety != "values" for r in runs]
        # A plan follows up the cases that execute its changed code, so it has to know which do.
        own = {plan.op.op: spans_of(plan.op.statements) for plan, _, _ in placed if plan.op.keys}
        new = self._on_head(traced, "trace", own)
        for plan, batch, runs in placed:
            for run in runs:
                run.reaches = batch.variety == "values" or _reaches(
                    plan.op, run, new.get(run.case.id)
                )
        old = self.base.examine([run.case for run in traced if run.reaches], "trace")
        changed = {plan.op.op for plan in self.plans}
        for run in traced:
            run.reaches &= run.case.id in old
            if run.reaches:
                before, after = old[run.case.id], new[run.case.id]
                run.programs = (before.program, after.program)
                run.executed = frozenset(after.executed)
                run.note_lookups(after)
                is_own = after.host_op in (None, *changed) or before.program is not None
                run.host = after.host if is_own and not before.host else None

    def _compare(self, runs: Sequence[CaseRun]) -> None:
        """Run the cases on the head, and on the base where that could show a regression."""
        new = self._on_head(runs, "glance", {})
        # Judging a distribution takes seconds, so a few calls of each op stand for the others.
        doubtful = {
            run.case.id: run.case for run in runs if _needs_draws(run, new.get(run.case.id))
        }
        random = list(doubtful.values())
        random.sort(key=lambda case: abs(size_of(case) - _DRAWN_SIZE))
        executing = [case for case in random if new[case.id].executed][:_DRAWN]
        drawn = list({case.call.op: case for case in random[::-1]}.values())
        drawn = [case for case in drawn if self._draws[stem(case.call.op)] < _DRAWN]
        drawn += executing * (sum(self._draws.values()) < _DRAWN * (2 + len(self.plans)))
        self._draws.update(stem(case.call.op) for case in drawn)
        new |= self.head.examine(drawn, "run", self._missed)
        for run in runs:
            if (seen := new.get(run.case.id)) is None:
                continue
            self.undrawn += _is_undrawn(seen) and run.case.id in doubtful
            run.after = None if _is_undrawn(seen) else seen.verdict
            run.host, run.cpu_is_unreliable = seen.host or run.host, seen.cpu_is_unreliable
            run.executed |= {*seen.executed}
            run.note_lookups(seen)
        doubted = [run for run in runs if run.needs_base]
        old = self.on_base(doubted)
        for run in doubted:
            if run.case.id not in old:
                # The deadline came between.
                run.after = None
            elif not run.hangs_anyway:
                is_lost = old[run.case.id].is_lost
                run.is_lost = is_lost or (new[run.case.id].is_lost and not run.fails)
        self._compare_choices([run for run in runs if run.had_a_choice])

    def _on_head(
        self, runs: Sequence[CaseRun], how: How, followed: Mapping[str, frozenset[Span]]
    ) -> dict[str, Examination]:
        """Watching slows a case, so it is only for code that is missed, or `followed` for an op."""
        searching = [plan.op for plan in self.plans if plan.is_searching]
        ops, is_shared = {each.op for each in searching}, not all(each.keys for each in searching)
        ops |= {op for op, spans in followed.items() if spans}
        watched = {run.case.id: run.case for run in runs if is_shared or run.op in ops}
        found = self.head.examine((r.case for r in runs if r.case.id not in watched), how)
        return found | self.head.examine(
            watched.values(), how, self._missed.union(*followed.values())
        )

    def on_base(self, runs: Sequence[CaseRun]) -> dict[str, Examination]:
        old = self.base.examine([run.case for run in runs], "run")
        for run in runs:
            if seen := old.get(run.case.id):
                run.before, run.host = seen.verdict, None if seen.host else run.host
        return old

    def _compare_choices(self, runs: Sequence[CaseRun]) -> None:
        """A base that breaks ties as PyTorch does binds the head to that, unless it was by luck."""
        free = [run for run in runs if stem(run.case.call.op) not in self._unbound]
        tied = [(run, replace(run.case, hostile="tied")) for run in free]
        new = self._on(self.head, (case for _, case in tied), "glance")
        tied = [(r, c) for r, c in tied if c.id in new and new[c.id].outcome in FAILURES]
        old = self._on(self.base, (case for _, case in tied), "run")
        tied = [(run, case) for run, case in tied if case.id in old]
        self._unbound |= {stem(c.call.op) for _, c in tied if old[c.id].outcome != "ok"}
        for run, case in tied:
            if stem(case.call.op) not in self._unbound:
                run.case, run.before, run.after = case, old[case.id], new[case.id]

    def _on(self, build: Build, cases: Iterable[Case], how: How) -> dict[str, Verdict]:
        return _verdicts(build.examine(cases, how))


def _reaches(op: AffectedOp, run: CaseRun, seen: Examination | None) -> bool:
    case = run.case
    if seen is None or seen.asked is None or op.is_named or not op.keys or case.reader is not None:
        return seen is not None
    names = (*seen.asked, case.call.op, *(view.op for view in case.views))
    return not set(op.keys).isdisjoint(names) or not spans_of(op.statements).isdisjoint(
        seen.executed
    )


def _to_run(
    op: AffectedOp, batch: Batch, runs: list[CaseRun], missed: frozenset[Span], compiles: bool
) -> list[CaseRun]:
    """Those that may differ. This adds the compiled forms of some to `runs`."""
    reaching = [run for run in runs if run.reaches]
    if batch.variety == "lengths":
        reaching = [
            r for r in reaching[1::2] if all(not p or p.size < _UNROLLED for p in r.programs)
        ]
    differing = [run for run in reaching if not run.is_same]
    # Tracing does not show how a tensor is moved, nor what code does only outside a trace.
    same = sorted(
        (run for run in reaching if run.is_same), key=lambda run: -len(run.executed & missed)
    )
    if op.keys:
        is_new = any(run.executed & missed for run in same)
        same = same[: _ANYWAY * (batch.tier == Tier.FIRST or is_new)]
    elif batch.variety is None:
        same = same[:1]
    forward = [run for run in differing if not run.case.call.wrt and run.case.reader is None]
    compiled = [run for run in forward if (run.programs[0] is None) != (run.programs[1] is None)]
    # New code that cannot be traced at the base is not run twice over.
    compiled = [run for run in compiled if run.programs[1] is None] or compiled[-_COMPILED:]
    compiled += forward[-_COMPILED:] if batch.variety in (None, "sizes") and not compiled else []
    twins = [
        replace(run, case=replace(run.case, call=replace(run.case.call, jit=True)), host=None)
        for run in compiled
        if compiles and batch.variety != "lengths"
    ]
    runs += twins
    return [*differing, *same, *twins]


def _compiled_first(runs: list[CaseRun]) -> list[CaseRun]:
    """One that no longer traces, so that it is among a plan's first."""
    first = [run for run in runs if run.case.call.jit and run.programs[1] is None][:1]
    return first + [run for run in runs if run not in first]


def _verdicts(found: Mapping[str, Examination]) -> dict[str, Verdict]:
    return {case: seen.verdict for case, seen in found.items() if seen.verdict}


def _needs_draws(run: CaseRun, seen: Examination | None) -> bool:
    """Equal programs draw alike, unless running took code that tracing did not."""
    is_alike = seen is not None and run.is_same and run.executed.issuperset(seen.executed)
    return _is_undrawn(seen) and not is_alike


def _is_undrawn(seen: Examination | None) -> bool:
    verdict = seen and seen.verdict
    return bool(verdict and verdict.rule == "random" and verdict.outcome == "unchecked")
