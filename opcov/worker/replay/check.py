"""The stages of a replay, in order."""

from dataclasses import replace

from opcov.calls.graph import Graph
from opcov.errors import one_line
from opcov.records.verdicts import Basis, Finding, Result, RouteResult, WholeModel
from opcov.records.wholes import GraphJob
from opcov.worker.backend import Backend
from opcov.worker.judge.assess import Uncheckable
from opcov.worker.replay.freerun import run_freely
from opcov.worker.replay.lockstep import LockStep, Plan
from opcov.worker.replay.whole_program import check_as_program, gradient_findings

EXPORTED = "the exported graph"


def check_whole_model(backend: Backend, graph: Graph, job: GraphJob) -> WholeModel:
    """All of them, for a model that does not run live."""
    lock_step = LockStep(backend, graph, job.bad_cases, job.bad_steps)
    findings, interruption = lock_step.findings, None
    try:
        lock_step.run()
        if drift := run_freely(backend, graph, lock_step.plan):
            findings.append(drift)
        elif job.mode.compiles or job.mode.differentiates:
            findings += check_as_program(backend, graph, lock_step.plan, job.mode)
    except Exception as error:
        reason = str(error) if isinstance(error, Uncheckable) else one_line(error)
        interruption = f"the replay stopped at {backend.position.op}: {reason}"
    result: Result = "failed" if findings else "not_run" if interruption else "passed"
    basis: Basis = "calls" if result == "not_run" else "replay"
    whole = WholeModel(result, interruption, tuple(findings), basis, stopped=bool(interruption))
    if job.mode.exports:
        return _with_export_routes(backend, graph, job, lock_step.plan, whole)
    return whole


def _with_export_routes(
    backend: Backend, graph: Graph, job: GraphJob, plan: Plan, whole: WholeModel
) -> WholeModel:
    """The backend's own route decomposes first, so it meets other faults, and blocks nothing."""
    fails = bool(job.failing or whole.findings)
    reason = "a call of it fails" if fails else whole.reason
    main = RouteResult(EXPORTED, "failed" if fails else whole.result, reason)
    whole = replace(whole, routes=(main,))
    if not (name := backend.adapter.export_route) or whole.stopped:
        return whole
    backend.notify(whole)
    known = {index for index, step in enumerate(graph.steps) if step.case in job.failing}
    uncut = Plan(plan.pinned - known, plan.detoured - known, lowerings=plan.lowerings)
    try:
        found = check_as_program(backend, graph, uncut, job.mode)
        other = (
            RouteResult(name, "failed", found[0].cause.detail)
            if found
            else RouteResult(name, "passed")
        )
    except Exception as error:
        reason = str(error) if isinstance(error, Uncheckable) else one_line(error)
        other = RouteResult(name, "not_run", reason)
    return replace(whole, routes=(main, other))


def first_differences(
    backend: Backend, graph: Graph, job: GraphJob
) -> tuple[list[Finding], set[int]]:
    """For a live run that failed: the calls at fault, and the steps with several right answers."""
    lock_step = LockStep(backend, graph, job.bad_cases, job.bad_steps)
    lock_step.run()
    findings = lock_step.findings
    if job.mode.differentiates and not findings:
        findings += gradient_findings(backend, graph, set(lock_step.plan.pinned))
    return findings, lock_step.plan.pinned
