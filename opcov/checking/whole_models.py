"""Scheduling each model's whole-model check, and making sense of one that loses its worker."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from opcov.checking.tracing import Traced
from opcov.records.cases import Case
from opcov.records.jobs import CaseJob
from opcov.records.modes import MODES
from opcov.records.verdicts import (
    AT_HIGHEST,
    FAILURES,
    Basis,
    Cause,
    Finding,
    RouteResult,
    Verdict,
    WholeModel,
)
from opcov.records.wholes import Blueprint, GraphJob, Phase, program_finding
from opcov.runtime.pool import Done, Lost, Workers
from opcov.runtime.progress import progress

# How often a whole-model check starts again, each time with one more fatal call on the CPU.
_RESTARTS = 3
# A model and a mode.
View = tuple[str, str]


class WholeModelChecks:
    """A whole model compiles what its cases did, so it follows them at once, on their worker."""

    def __init__(
        self, models: Sequence[Traced], order_matters: bool, known: Mapping[View, WholeModel]
    ) -> None:
        self._order_matters = order_matters
        self._known = known
        # The cases of the models whose checks are known.
        self.settled: set[str] = set()
        self._results: dict[View, WholeModel] = {}
        self._private = {traced.trace.model for traced in models if traced.original}
        self._graphs: dict[View, tuple[Path | None, list[Case], Blueprint | str]] = {}
        for traced in models:
            for mode, recording in traced.trace.modes.items():
                view, graph = (traced.trace.model, mode), traced.graph(mode)
                cases = [use.case for use in recording.uses]
                # The recorder can fail on a model that runs, such as one with lazy layers.
                is_whole = isinstance(traced.blueprint, Blueprint) and not traced.blueprint.is_part
                is_live = is_whole and not MODES[mode].exports
                if view in known:
                    self.settled.update(case.id for case in cases)
                elif isinstance(graph, Path) or (recording.error and is_live):
                    path = graph if isinstance(graph, Path) else None
                    self._graphs[view] = (path, cases, traced.blueprint)
                else:
                    self._results[view] = WholeModel("not_run", graph)
        self._awaited = {
            view: {c.id for c in cases} for view, (_, cases, _) in self._graphs.items()
        }
        self._users: dict[str, list[View]] = defaultdict(list)
        for view in sorted(self._awaited, key=lambda view: -len(self._awaited[view])):
            for case in self._awaited[view]:
                self._users[case].append(view)
        # By case, the model that it is run with.
        self.owners = {case: views[0][0] for case, views in self._users.items()}
        self._views: dict[GraphJob, View] = {}
        self._doubted: list[GraphJob] = []

    def tag(self, job: CaseJob | GraphJob) -> str | None:
        return self._views[job][0] if isinstance(job, GraphJob) else self.owners.get(job.case.id)

    def after(self, settled: Iterable[str], verdicts: Mapping[str, Verdict]) -> list[GraphJob]:
        """The jobs that waited only for these cases."""
        jobs = []
        for case in settled:
            for view in self._users.pop(case, ()):
                self._awaited[view].remove(case)
                if not self._awaited[view]:
                    jobs.append(self._job(view, verdicts))
        return jobs

    def take(self, done: Done) -> None:
        if isinstance(done.result, Lost) or (self._order_matters and done.result.findings):
            self._doubted.append(done.job)
        else:
            self._results[self._views[done.job]] = done.result

    def finish(
        self, pool: Workers, title: str, verdicts: Mapping[str, Verdict]
    ) -> dict[View, WholeModel]:
        """Run what is left, and give the result for each model and mode."""
        tried = {*self._results, *map(self._views.__getitem__, self._doubted)}
        jobs = [self._job(view, verdicts) for view in self._graphs if view not in tried]
        jobs.sort(key=lambda job: -job.path.stat().st_size if job.path else 0)
        with progress(title, len(jobs)) as advance:
            for done in pool.run(([job] for job in jobs), tag=self.tag):
                self.take(done)
                advance()
        with progress(f"{title}, afresh", len(self._doubted)) as advance:
            for job in self._doubted:
                self._results[self._views[job]] = _check_afresh(pool, job)
                advance()
        found = {view: self._by_checked_id(view, whole) for view, whole in self._results.items()}
        return {**found, **self._known}

    def _by_checked_id(self, view: View, whole: WholeModel) -> WholeModel:
        cases = self._graphs[view][1] if whole.excused else ()
        return replace(
            whole, excused=frozenset(c.id for c in cases if _recorded(c) in whole.excused)
        )

    def _job(self, view: View, verdicts: Mapping[str, Verdict]) -> GraphJob:
        graph, cases, blueprint = self._graphs[view]

        def those(wanted: Callable[[Verdict], bool]) -> frozenset[str]:
            return frozenset(_recorded(case) for case in cases if wanted(verdicts[case.id]))

        job = GraphJob(
            graph,
            those(lambda verdict: verdict.outcome in (*FAILURES, "unchecked")),
            mode=MODES[view[1]],
            failing=those(lambda verdict: verdict.outcome in FAILURES),
            loud=those(_is_loud),
            fatal=those(lambda verdict: verdict.outcome in ("crash", "timeout")),
            is_precise=bool(those(lambda verdict: AT_HIGHEST in verdict.notes)),
            blueprint=blueprint,
            is_private=view[0] in self._private,
        )
        self._views[job] = view
        return job


def _recorded(case: Case) -> str:
    """A Graph knows its cases as they were recorded, which is not compiled."""
    return replace(case, call=replace(case.call, jit=False)).id if case.call.jit else case.id


def _is_loud(verdict: Verdict) -> bool:
    """Whether the model could not meet this failure and still give right results."""
    is_misplaced = all(cause.lowering.kind == "placement" for cause in verdict.causes)
    raises = verdict.outcome in ("missing", "error") and "other input values" not in verdict.detail
    return verdict.outcome in FAILURES and (raises or is_misplaced)


def _check_afresh(pool: Workers, job: GraphJob) -> WholeModel:
    """Start again in a fresh worker, each time with one more fatal call on the CPU."""
    findings: list[Finding] = []
    while True:
        (done,) = pool.run([[job]], single_use=True)
        result = done.result
        if not isinstance(result, Lost):
            break
        if settled := [note for note in done.notes if isinstance(note, WholeModel)]:
            # Only another route was lost, which blocks nothing.
            last = done.notes[-1]
            name = last.route if isinstance(last, Phase) else getattr(last.lowering, "op", "")
            lost = RouteResult(name or "another route", "failed", result.text)
            result = replace(settled[-1], routes=(*settled[-1].routes, lost))
            break
        if done.notes and isinstance(phase := done.notes[-1], Phase):
            return _after_losing(pool, job, phase, result)
        stage = done.last_stage
        # The free run compiles far more than one call, and memory holds opcov's copies too.
        hung = result.how == "timeout" and stage.step is not None
        if stage.lowering and (hung or result.how == "crash"):
            cause = Cause(stage.lowering, result.outcome, result.text)
            findings.append(Finding(cause, stage.op, stage.site))
            if stage.step is not None and len(job.bad_steps) < _RESTARTS:
                job = replace(job, bad_steps=job.bad_steps | {stage.step})
                continue
        result = WholeModel("not_run", result.text, _findings_so_far(done), stopped=True)
        break
    findings += result.findings
    if not findings:
        return result
    basis: Basis = "live" if result.evidence == "live" else "replay"
    return replace(result, result="failed", findings=tuple(findings), evidence=basis)


def _after_losing(pool: Workers, job: GraphJob, phase: Phase, lost: Lost) -> WholeModel:
    """A live run took its worker down. A replay may find the call that did it."""
    why = f"the live run stopped: {lost.text}"
    whole = _check_afresh(pool, replace(job, blueprint=why))
    if lost.how != "crash" or phase.site is None:
        return replace(whole, reason=why, stopped=True)
    advice = "No call crashes alone. Run the module on the backend in a debugger."
    crash = program_finding("the whole module", phase.site, "crash", why, advice)
    routes = (RouteResult(phase.route, "failed", lost.text), *whole.routes[1:])
    findings = whole.findings or (crash,)
    return replace(whole, result="failed", findings=findings, evidence="live", routes=routes)


def _findings_so_far(done: Done) -> tuple[Finding, ...]:
    latest = {note.step: note for note in done.notes if getattr(note, "verdict", None)}
    return tuple(
        Finding(cause, note.op, note.site)
        for note in latest.values()
        for cause in note.verdict.causes
    )
