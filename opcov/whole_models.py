"""Running the whole-model check of each model that has a Graph."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from opcov.messages import GraphJob
from opcov.pool import Done, Lost, Workers
from opcov.records import FAILURES, Cause, Finding, Verdict, WholeModel
from opcov.reports.progress import progress
from opcov.tracing import Traced

# How often a whole-model check starts again, each time with one more fatal call on the CPU.
_RESTARTS = 3


def check_whole_models(
    pool: Workers,
    title: str,
    models: Sequence[Traced],
    verdicts: Mapping[str, Verdict],
    order_matters: bool,
) -> dict[tuple[str, str], WholeModel]:
    """The result for each model and mode."""
    results, owners = {}, {}
    for traced in models:
        for mode, recording in traced.trace.modes.items():
            graph = traced.graph(mode)
            if isinstance(graph, str):
                results[traced.trace.model, mode] = WholeModel("not_run", graph)
                continue
            # A Graph knows its cases as they were recorded, which is not compiled.
            bad = (
                replace(use.case, call=replace(use.case.call, jit=False)).id
                for use in recording.uses
                if verdicts[use.case.id].outcome in (*FAILURES, "unchecked")
            )
            owners[GraphJob(graph, frozenset(bad), mode=mode)] = (traced.trace.model, mode)

    again = []
    jobs = sorted(owners, key=lambda job: -job.path.stat().st_size)
    with progress(title, len(jobs)) as advance:
        for done in pool.run(([job] for job in jobs), tag=lambda job: owners[job][0]):
            if isinstance(done.result, Lost) or (order_matters and done.result.findings):
                again.append(done.job)
            else:
                results[owners[done.job]] = done.result
                advance()
        for job in again:
            results[owners[job]] = _check_afresh(pool, job)
            advance()
    return results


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
