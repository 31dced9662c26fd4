"""Small whole modules through each route, and small scripts, on both builds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from opcov.gate.by_diff.blame_lines import Locator
from opcov.gate.by_diff.builds import Build
from opcov.gate.by_diff.statements import Statement
from opcov.gate.policy import Comparison
from opcov.gate.result import Gap
from opcov.records.gate import Examination, ModuleJob, ScriptsJob, Span, TraceModulesJob
from opcov.records.verdicts import FAILURES, Verdict
from opcov.runtime.worker_pool import Lost

_PARTS = 2
# By the name of a job, what each of its routes gave.
Outcomes = dict[str, dict[str, Examination]]


@dataclass
class ModuleRuns:
    comparisons: list[Comparison] = field(default_factory=list)
    # What ran in a module that would have shown a fault.
    executed: set[Span] = field(default_factory=set)
    gaps: list[Gap] = field(default_factory=list)
    count: int = 0


def module_jobs(
    plain: Build, head: Build, scratch: Path, seconds: float
) -> tuple[list[ModuleJob], list[Gap]]:
    jobs, gaps = [ModuleJob(name, None) for name in head.ask(ScriptsJob())], list[Gap]()
    for done in plain.run([TraceModulesJob(scratch, seconds, n, _PARTS)] for n in range(_PARTS)):
        if done.result is None:
            gaps.append(Gap("budget", "the small modules"))
        found = (
            {"the small modules": done.result.text}
            if isinstance(done.result, Lost)
            else done.result
        )
        for name, job in (found or {}).items():
            if isinstance(job, str):
                gaps.append(Gap("unmade", name, detail=job))
            elif job.mode.exports or not head.converts:
                jobs.append(ModuleJob(name, job))
    return sorted(jobs, key=lambda job: job.name), gaps


def run_modules(
    base: Build,
    head: Build,
    jobs: Sequence[ModuleJob],
    locator: Locator,
    changed: Sequence[Statement],
    advance: Callable[[], None],
) -> ModuleRuns:
    watched = [replace(job, watched=locator.watched, root=head.root or "") for job in jobs]
    new = _outcomes(head, watched, advance)
    doubted = [job for job in watched if not _is_right(new.get(job.name, {}))]
    old = _outcomes(base, [replace(job, watched=frozenset()) for job in doubted])
    worse = [j for j in doubted if any(c.is_regression for c in _pairs(j.name, old, new).values())]
    if worse:
        head.rest()
    first, new = new, new | _outcomes(head, worse, is_apart=head.describe().order_matters)
    found, suspects = ModuleRuns(count=len(new)), []
    if left := sum(
        job.name not in new or (job in doubted and job.name not in old) for job in watched
    ):
        found.gaps.append(Gap("budget", "the small modules", cases=left))
    for name, routes in new.items():
        pairs, once = _pairs(name, old, new), _pairs(name, old, first)
        executed = {span for seen in routes.values() for span in seen.executed}
        for route, each in pairs.items():
            if not each.is_regression and route in once and once[route].is_regression:
                each.flaky = once[route].after
            suspects += [(each, executed)] * each.is_regression
        found.comparisons += pairs.values()
        is_wrong = any(each.is_regression for each in pairs.values())
        is_right = any(seen.verdict and seen.verdict.outcome == "ok" for seen in routes.values())
        found.executed |= executed if is_wrong or is_right else set()
        (locator.suspected if is_wrong else locator.cleared).update(
            executed if is_wrong or is_right else ()
        )
    for each, executed in suspects:
        each.source = locator.source(executed, changed)
    return found


def _is_right(routes: dict[str, Examination]) -> bool:
    return all(seen.verdict and seen.verdict.outcome == "ok" for seen in routes.values())


def _pairs(name: str, old: Outcomes, new: Outcomes) -> dict[str, Comparison]:
    """For each route by which the base was right. Any other failure is not the change's."""
    found = {}
    for route, before in old.get(name, {}).items():
        # A lost worker gives one answer for all routes.
        after = new[name].get(route) or new[name].get("")
        if after and after.verdict and before.verdict and before.verdict.outcome == "ok":
            module, _, mode = name.partition(" ")
            call = (
                f"the small module {module}, in {mode} mode" if mode else f"the small script {name}"
            )
            verdict = after.verdict
            # A module that could not be judged shows nothing either way.
            is_lost = verdict.outcome not in ("ok", *FAILURES)
            found[route] = Comparison(route, call, None, before.verdict, verdict, is_lost=is_lost)
        elif after and before.is_lost:
            found[route] = Comparison(name, name, None, None, before.verdict, is_lost=True)
    return found


def _outcomes(
    build: Build,
    jobs: Sequence[ModuleJob],
    advance: Callable[[], None] = lambda: None,
    is_apart: bool = False,
) -> Outcomes:
    found: Outcomes = {}
    for done in build.run(([job] for job in jobs), single_use=is_apart):
        if isinstance(lost := done.result, Lost):
            verdict = Verdict(lost.outcome, lost.text, repeatable=False)
            found[done.job.name] = {"": Examination(verdict=verdict, is_lost=lost.how != "crash")}
        elif done.result is not None:
            found[done.job.name] = done.result
        advance()
    return dict(sorted(found.items()))
