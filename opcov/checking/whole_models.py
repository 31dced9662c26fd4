"""Running the whole-model check of each model that has a Graph."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from opcov.checking.tracing import Traced
from opcov.records.cases import Case
from opcov.records.jobs import CaseJob, GraphJob
from opcov.records.modes import MODES
from opcov.records.verdicts import FAILURES, Cause, Finding, Verdict, WholeModel
from opcov.runtime.pool import Done, Lost, Workers
from opcov.runtime.progress import progress

# How often a whole-model check starts again, each time with one more fatal call on the CPU.
_RESTARTS = 3
# A model and a mode.
View = tuple[str, str]


class WholeModelChecks:
    """A whole model compiles what its cases did, so it follows them at once, on their worker."""

    def __init__(self, models: Sequence[Traced], order_matters: bool) -> None:
        self._order_matters = order_matters
        self._results: dict[View, WholeModel] = {}
        self._graphs: dict[View, tuple[Path, list[Case]]] = {}
        for traced in models:
            for mode, recording in traced.trace.modes.items():
                view, graph = (traced.trace.model, mode), traced.graph(mode)
                if isinstance(graph, str):
                    self._results[view] = WholeModel("not_run", graph)
                else:
                    self._graphs[view] = (graph, [use.case for use in recording.uses])
        self._awaited = {view: {c.id for c in cases} for view, (_, cases) in self._graphs.items()}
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
        jobs.sort(key=lambda job: -job.path.stat().st_size)
        with progress(title, len(jobs)) as advance:
            for done in pool.run(([job] for job in jobs), tag=self.tag):
                self.take(done)
                advance()
        with progress(f"{title}, afresh", len(self._doubted)) as advance:
            for job in self._doubted:
                self._results[self._views[job]] = _check_afresh(pool, job)
                advance()
        return self._results

    def _job(self, view: View, verdicts: Mapping[str, Verdict]) -> GraphJob:
        graph, cases = self._graphs[view]
        # A Graph knows its cases as they were recorded, which is not compiled.
        bad = (
            replace(case, call=replace(case.call, jit=False)).id
            for case in cases
            if verdicts[case.id].outcome in (*FAILURES, "unchecked")
        )
        job = GraphJob(graph, frozenset(bad), mode=MODES[view[1]])
        self._views[job] = view
        return job


def _check_afresh(pool: Workers, job: GraphJob) -> WholeModel:
    """Start again in a fresh worker, each time with one more fatal call on the CPU."""
    findings: list[Finding] = []
    while True:
        (done,) = pool.run([[job]], single_use=True)
        result = done.result
        if not isinstance(result, Lost):
            break
        stage = done.last_stage
        # The free run compiles far more than one call, and memory holds opcov's copies too.
        hung = result.how == "timeout" and stage.step is not None
        if stage.lowering and (hung or result.how == "crash"):
            cause = Cause(stage.lowering, result.outcome, result.text)
            findings.append(Finding(cause, stage.op, stage.site))
            if stage.step is not None and len(job.bad_steps) < _RESTARTS:
                job = replace(job, bad_steps=job.bad_steps | {stage.step})
                continue
        result = WholeModel("not_run", result.text, _findings_so_far(done))
        break
    findings += result.findings
    return WholeModel("failed", result.reason, tuple(findings)) if findings else result


def _findings_so_far(done: Done) -> tuple[Finding, ...]:
    latest = {note.step: note for note in done.notes if note.verdict}
    return tuple(
        Finding(cause, note.op, note.site)
        for note in latest.values()
        for cause in note.verdict.causes
    )
