"""Scheduling each model's whole-model check, and making sense of one that loses its worker."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from opcov.checking.tracing import Traced
from opcov.records.cases import Case
from opcov.records.jobs import CaseJob
from opcov.records.modes import MODES, recording_of
from opcov.records.redaction import redacted_text
from opcov.records.traces import Site
from opcov.records.verdicts import (
    AT_HIGHEST,
    FAILURES,
    Basis,
    Cause,
    Finding,
    Lowering,
    RouteResult,
    Verdict,
    WholeModel,
)
from opcov.records.whole_model_jobs import GraphJob, ModelSource, Phase
from opcov.runtime.progress import progress
from opcov.runtime.worker_pool import Done, Lost, Workers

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
        self._graphs: dict[View, tuple[Path | None, list[Case], ModelSource | str]] = {}
        for traced in models:
            for mode, recording in traced.trace.modes.items():
                view, graph = (traced.trace.model, mode), traced.graph(mode)
                cases = [use.case for use in recording.uses]
                # The recorder can fail on a model that runs, such as one with lazy layers.
                is_whole = (
                    isinstance(traced.model_source, ModelSource) and not traced.model_source.is_part
                )
                is_live = is_whole and not MODES[mode].exports
                if view in known:
                    self.settled.update(case.id for case in cases)
                elif isinstance(graph, Path) or (recording.error and is_live):
                    path = graph if isinstance(graph, Path) else None
                    self._graphs[view] = (path, cases, traced.model_source)
                elif recording_of(*view) in traced.lost:
                    self._results[view] = WholeModel("inconclusive").cut_short(graph)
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
        return self.so_far("it was not run")

    def so_far(self, reason: str) -> dict[View, WholeModel]:
        """As `finish`, but running nothing more. `reason` is why."""
        cut = dict.fromkeys(self._graphs, WholeModel("inconclusive").cut_short(reason))
        found = {view: self._by_checked_id(view, whole) for view, whole in self._results.items()}
        return {**cut, **found, **self._known}

    def _by_checked_id(self, view: View, whole: WholeModel) -> WholeModel:
        cases = self._graphs[view][1] if whole.excused or whole.steered else ()
        ids, excuses = {case.id: _recorded(case) for case in cases}, dict(whole.excused)
        excused = tuple((own, excuses[each]) for own, each in ids.items() if each in excuses)
        steered = frozenset(own for own, each in ids.items() if each in whole.steered)
        return replace(whole, excused=excused, steered=steered)

    def _job(self, view: View, verdicts: Mapping[str, Verdict]) -> GraphJob:
        graph, cases, model_source = self._graphs[view]

        def those(wanted: Callable[[Verdict], bool]) -> frozenset[str]:
            return frozenset(_recorded(case) for case in cases if wanted(verdicts[case.id]))

        job = GraphJob(
            graph,
            those(lambda verdict: verdict.outcome in (*FAILURES, "unchecked")),
            mode=MODES[view[1]],
            failing=those(lambda verdict: verdict.outcome in FAILURES),
            loud=those(_is_loud),
            silent=those(lambda verdict: verdict.outcome == "wrong" and not _is_loud(verdict)),
            fatal=those(lambda verdict: verdict.outcome in ("crash", "timeout")),
            is_precise=bool(those(lambda verdict: AT_HIGHEST in verdict.notes)),
            model_source=model_source,
            is_private=view[0] in self._private,
        )
        self._views[job] = view
        return job


def _recorded(case: Case) -> str:
    """A Graph knows its cases as they were recorded, neither compiled nor exported."""
    call = replace(case.call, jit=False, exported=False)
    return replace(case, call=call).id if case.call.jit or case.call.exported else case.id


def _is_loud(verdict: Verdict) -> bool:
    """Whether the model could not meet this failure and still give right results."""
    is_misplaced = all(cause.lowering.kind == "placement" for cause in verdict.causes)
    raises = verdict.outcome in ("missing", "error") and not verdict.on_other_values
    return verdict.outcome in FAILURES and (raises or is_misplaced)


def _check_afresh(pool: Workers, job: GraphJob) -> WholeModel:
    """A check that loses this worker too has not shown the model right, whatever it had found."""
    (done,) = pool.run([[job]], single_use=True)
    if not isinstance(lost := done.result, Lost):
        return lost
    notes = done.notes[::-1]
    whole = next((note for note in notes if isinstance(note, WholeModel)), None)
    phase = next((note for note in notes if isinstance(note, Phase)), Phase())
    is_in_backend = done.last_stage.lowering or phase.site is not None
    if whole is None:
        findings = _findings_so_far(done)
        if is_in_backend and lost.how != "memory" and job.path:
            findings = _fatal_calls(pool, job) or findings
        whole = WholeModel("inconclusive", None, findings, "replay" if findings else "calls")
    detail = redacted_text(lost.text) if job.is_private else lost.text
    if job.mode.exports and lost.how == "crash" and phase.site is not None and not job.failing:
        # Nothing of opcov's runs inside a converter, and this worker has run nothing else.
        return _crashed_in(job, phase.route, detail, whole)
    if phase.route and all(phase.route != each.route for each in whole.routes):
        whole = replace(
            whole, routes=(*whole.routes, RouteResult(phase.route, "inconclusive", detail))
        )
    where = f" in {phase.route}" * bool(phase.route) + f" at {phase.site}" * bool(phase.site)
    way_out = "; raise --memory, or use smaller inputs" * (lost.how == "memory")
    return whole.cut_short(f"the check stopped{where}: {detail}{way_out}")


def _crashed_in(job: GraphJob, route: str, detail: str, whole: WholeModel) -> WholeModel:
    name = "the whole model"
    lowering = Lowering(f"subgraph:{name}", name, kind="subgraph")
    finding = Finding(Cause(lowering, "crash", f"through {route}, {detail}"), name, Site())
    routes = (RouteResult(route, "failed", detail),)
    evidence: Basis = "live" if isinstance(job.model_source, ModelSource) else "replay"
    return WholeModel("failed", None, whole.findings or (finding,), evidence, routes)


def _fatal_calls(pool: Workers, job: GraphJob) -> tuple[Finding, ...]:
    """Make the calls one by one, starting again with each fatal one on the CPU."""
    findings: tuple[Finding, ...] = ()
    for _ in range(_RESTARTS + 1):
        (done,) = pool.run([[replace(job, after_crash=True)]], single_use=True)
        lost, stage = done.result, done.last_stage
        if not isinstance(lost, Lost):
            return findings + lost.findings
        if lost.how == "memory" or stage.lowering is None or stage.step is None:
            break
        cause = Cause(stage.lowering, lost.outcome, lost.text)
        findings += (Finding(cause, stage.op, stage.site),)
        job = replace(job, bad_steps=job.bad_steps | {stage.step})
    return findings + _findings_so_far(done)


def _findings_so_far(done: Done) -> tuple[Finding, ...]:
    latest = {note.step: note for note in done.notes if getattr(note, "verdict", None)}
    return tuple(
        Finding(cause, note.op, note.site)
        for note in latest.values()
        for cause in note.verdict.causes
    )
