"""From two trees of a backend to what the second does worse or better, and what was not shown."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial

from opcov.cache.store import Store
from opcov.cache.verdicts import Cache
from opcov.checking.repros_and_fixes import gather
from opcov.checking.selection import matches
from opcov.errors import OpcovError, some
from opcov.gate.by_diff import unblocked_models
from opcov.gate.by_diff.affected_ops import Affected, affected_by
from opcov.gate.by_diff.builds import Build
from opcov.gate.by_diff.change import Change
from opcov.gate.by_diff.module_runs import module_jobs, run_modules
from opcov.gate.by_diff.passed_ops import PassedOps
from opcov.gate.by_diff.plan import plans_for
from opcov.gate.by_diff.python_diff import spans_of
from opcov.gate.by_diff.runner import Runner
from opcov.gate.by_diff.session import Session
from opcov.gate.group_findings import conclude
from opcov.gate.policy import Comparison
from opcov.gate.result import Gap, GateResult, Tested
from opcov.records.gate import Outline, OutlineJob, Started
from opcov.records.op_stems import stem
from opcov.records.verdicts import Verdict
from opcov.runtime.progress import progress


@dataclass(frozen=True)
class ByDiff:
    session: Session
    change: Change
    # The time of day after which no case is begun.
    deadline: float = math.inf
    repros: bool = True
    # Whether to look for the models that a fix unblocks.
    credits: bool = True
    # Globs of the ops to keep to.
    ops: tuple[str, ...] = ()
    last_run: unblocked_models.LastRun = field(default_factory=unblocked_models.LastRun)
    # For a caller that has no use for a change with a regression: end at the first.
    stops_early: bool = False
    # For one that will take the faulty part out, and gate the rest.
    passed: PassedOps = field(default_factory=PassedOps)

    def compare(self, result: GateResult) -> None:
        change, spec = self.change, self.session.spec
        result.base = change.base
        if not change:
            result.notes.append(f"No code of {spec.name} differs from {change.base}.")
            return
        if change.is_python and not self.session.against:
            detail = "both sides ran with what is installed. Build both, and add --against"
            result.gaps += (Gap("unbuilt", file, detail=detail) for file in change.needs_building)
            if not (change.python or change.others.keys() - set(change.needs_building)):
                return
        base, head = self.session.builds(change)
        try:
            started = head.start(spans_of(change.python.changed), self._modules())
            found = list(self._broken_imports(base, started, result))
            if "" in started.errors:
                conclude(result, spec.name, spec.python, found, None)
            else:
                self._test(base, head, started, found, result)
        finally:
            head.close()

    def _modules(self) -> list[str]:
        """Those that changed, or all if they may have imported something that has gone."""
        diff, after = self.change.python, self.change.after
        has_lost = any(each.place == "/body" for each in diff.deleted) or set(diff.files) - set(
            after
        )
        files = (file for file in (after if has_lost else diff.files) if file in after)
        names = (
            f.removesuffix(".py").removesuffix("/__init__") for f in files if f.endswith(".py")
        )
        parts = (name.split("/") for name in names if not name.endswith("__main__"))
        return [".".join(each) for each in parts if all(map(str.isidentifier, each))]

    def _broken_imports(
        self, base: Build, new: Started, result: GateResult
    ) -> Iterator[Comparison]:
        old = base.start(frozenset(), list(filter(None, new.errors))) if new.errors else Started()
        if "" in old.errors:
            raise base.refusal(old.errors[""])
        changed = self.change.python.files
        for name, error in new.errors.items():
            files = [f"{name.replace('.', '/')}{end}" for end in (".py", "/__init__.py")]
            is_new = not any(file in self.change.before for file in files)
            if name not in old.errors or is_new:
                places = sorted(new.places.get(name, ()), key=lambda place: place[0] not in changed)
                source = "{}:{}".format(*places[0]) if places else None
                op, after = f"import {name or self.session.spec.name}", Verdict("error", error)
                yield Comparison(
                    op,
                    "",
                    None,
                    Verdict("ok"),
                    after,
                    source=source and self.change.prefix + source,
                )
            elif any(file in changed for file in files):
                result.gaps.append(
                    Gap("unrun", name, detail=f"it imports on neither side: {error}")
                )

    def _test(
        self,
        base: Build,
        head: Build,
        started: Started,
        found: list[Comparison],
        result: GateResult,
    ) -> None:
        session, change = self.session, self.change
        session.prepare(base, head, change, result)
        before, after = self._outline(base), self._outline(head)
        affected = self._affected(before, after, result)
        plans = plans_for(affected.ops, session.corpus, self.last_run.by_op, head.converts)
        runner = Runner(session.plain, base, head, session.corpus, change.python, plans)
        runner.executed.update(started.executed)
        for plan in (plan for plan in plans if self.passed.has(plan.op.op, after)):
            plan.has_passed = True
            runner.executed |= spans_of(plan.op.statements)
        self._set_deadline(runner, self.deadline)
        own, modules = list[Comparison](), 0
        if affected.has_modules:
            own, modules = self._run_modules(runner, affected, result)
        executed_anyway = set(runner.executed)
        self._run_plans(runner)
        if not (self.stops_early and runner.has_failed):
            result.gaps += self._gaps(runner)
        self._credit(runner, result, may_unblock=not any(e.is_regression for e in (*found, *own)))
        self._set_deadline(runner, math.inf)
        own += (run for plan in plans for run in plan.runs)
        found += (replace(each, source=each.source and change.prefix + each.source) for each in own)
        explain = partial(gather, head, "repros", cache=Cache(Store(), None), with_remedies=False)
        count = len(result.regressions)
        conclude(
            result, session.spec.name, session.spec.python, found, explain if self.repros else None
        )
        for at, each in list(enumerate(result.regressions))[count:]:
            kinds = session.corpus.kinds_of(frozenset([stem(each.op)]))
            users = session.corpus.users_of(c.id for k in kinds for c in session.corpus.cases(k))
            result.regressions[at] = replace(each, users=tuple(sorted({m for m, _ in users})))
        runs = {run.case.id: run for plan in plans for run in plan.runs}.values()
        ops, ran = tuple(plan.op.op for plan in plans), sum(run.after is not None for run in runs)
        result.tested.append(
            Tested(session.spec.name, change.base, ops, (), len(runs), ran, 0, modules)
        )
        result.notes += self._notes(runner)
        self.passed.add(plans, after, result, change.python, executed_anyway)

    def _outline(self, build: Build) -> Outline:
        known = build.cache.recall("outline", Outline) if self.change.is_python else Outline()
        outline: Outline = known or build.ask(OutlineJob(build.root or "", self.change.modules))
        build.cache.keep("outline", outline)
        return outline

    def _affected(self, before: Outline, after: Outline, result: GateResult) -> Affected:
        change, corpus = self.change, self.session.corpus
        stems = {stem(op) for _, ops in corpus.entries.values() for op in ops}
        stems |= {stem(op) for kind in corpus.counts for op in kind}
        is_built = bool(self.session.against)
        affected = affected_by(change, before, after, stems, is_built)
        if not self.ops:
            return affected
        kept = [e for e in affected.ops if any(matches(op, self.ops) for op in (e.op, *e.keys))]
        if affected.ops and not kept:
            raise OpcovError(
                f"--op {', '.join(self.ops)} matches none of the ops that changed. Leave it out."
            )
        left = (each for each in affected.ops if each not in kept)
        result.gaps += (Gap("op", each.op, detail="--op leaves it out") for each in left)
        return replace(affected, ops=kept, has_modules=affected.has_modules and not kept)

    def _run_modules(
        self, runner: Runner, affected: Affected, result: GateResult
    ) -> tuple[list[Comparison], int]:
        scratch, seconds = self.session.scratch / "modules", self.session.resources.trace_timeout
        jobs, gaps = module_jobs(runner.plain, runner.head, scratch, seconds)
        with progress("small modules", len(jobs)) as advance:
            found = run_modules(
                runner.base, runner.head, jobs, runner.locator, affected.elsewhere, advance
            )
        result.gaps += gaps + found.gaps
        runner.executed |= found.executed
        runner.locator.settle_by_modules(affected.elsewhere)
        return found.comparisons, found.count

    def _run_plans(self, runner: Runner) -> None:
        told = 0
        with progress("percent of the plan", 100 * bool(runner.plans)) as advance:

            def tell() -> None:
                nonlocal told
                spent, waiting = (
                    sum(getattr(p, n) for p in runner.plans) for n in ("spent", "left")
                )
                news = [plan.op.op for plan in runner.plans if plan.is_settled]
                while told < 100 * spent // max(spent + waiting, 1):
                    told += 1
                    advance(*news)

            is_open = True
            while is_open:
                runner.run(tell, self.stops_early)
                # A failure is confirmed however late it is.
                self._set_deadline(runner, math.inf)
                is_open = runner.locator.confirm()
                self._set_deadline(runner, self.deadline)

    def _credit(self, runner: Runner, result: GateResult, may_unblock: bool) -> None:
        if self.repros:
            unblocked_models.try_broken_models(runner)
        unblocked_models.look_for_fixes(runner)
        runs = [run for plan in runner.plans for run in plan.runs]
        is_fix = any(run.change == "fixed" for run in runs) and not any(
            r.is_regression for r in runs
        )
        if self.credits and may_unblock and is_fix:
            counter = unblocked_models.Credit(runner)
            own, open_own = counter.of_last_run(self.last_run)
            others, open_others = counter.of_bundled_models()
            result.unblocked += [*sorted(own), *sorted(others - own)]
            if unknown := sorted((open_own | open_others) - own - others):
                result.notes.append(
                    f"It may also unblock {some(unknown)}. `opcov check` will tell."
                )

    def _gaps(self, runner: Runner) -> Iterator[Gap]:
        """A plan that has found a regression is not at fault for what it then left."""
        plans, prefix = runner.plans, self.change.prefix
        yield from {gap.subject: gap for gap in runner.unmade}.values()
        if is_cut := time.time() > self.deadline:
            yield from (Gap("budget", p.op.op, cases=p.waiting) for p in plans if p.waiting)
        spared = {(e.file, e.first) for p in plans if p.is_settled for e in p.op.statements}
        for first, *rest in runner.diff.unexecuted(runner.executed):
            if (first.file, first.first) not in spared:
                yield Gap("statement", prefix + first.file, (first.line, (first, *rest)[-1].last))
        for file, *lines in self.change.cpp.strays:
            yield Gap("statement", prefix + file, (lines[0], lines[1]))
        for plan in plans:
            is_judged = (
                plan.is_settled or plan.has_passed or any(run.is_telling for run in plan.runs)
            )
            if (plan.op.needs_a_case or not plan.op.keys) and not (is_judged or is_cut):
                yield Gap("op", plan.op.op)

    def _notes(self, runner: Runner) -> Iterator[str]:
        if not self.change.is_python:
            yield "opcov cannot see which lines of compiled code ran."
        if any(plan.is_settled for plan in runner.plans):
            yield "Testing of an op stops at its first regression, so it may have others."
        for plan in (plan for plan in runner.plans if not plan.is_settled):
            older = [
                r
                for r in plan.runs
                if r.is_inherited and r.change == "changed" and r.kind == "wrong"
            ]
            if older and (verdict := older[0].after) and verdict.causes:
                yield (
                    f"{plan.op.op} now runs {len(older):,} cases that are wrong through an older "
                    f"fault, in {verdict.causes[0].lowering.op}. One is {older[0].call}."
                )
        if runner.undrawn:
            yield f"{runner.undrawn:,} random calls were judged by shape and dtype only."

    def _set_deadline(self, runner: Runner, deadline: float) -> None:
        runner.plain.deadline = runner.base.deadline = runner.head.deadline = deadline
