"""The stages of a replay, in order."""

from opcov.calls.graph import Graph
from opcov.errors import one_line
from opcov.records.jobs import GraphJob
from opcov.records.verdicts import WholeModel
from opcov.worker.backend import Backend
from opcov.worker.judge.assess import Uncheckable
from opcov.worker.replay.freerun import FreeRun
from opcov.worker.replay.lockstep import LockStep
from opcov.worker.replay.whole_program import check_as_program


def run_replay(backend: Backend, job: GraphJob) -> WholeModel:
    return check_whole_model(backend, Graph.load(job.path), job)


def check_whole_model(backend: Backend, graph: Graph, job: GraphJob) -> WholeModel:
    lock_step = LockStep(backend, graph, job.bad_cases, job.bad_steps)
    findings, interruption = lock_step.findings, None
    try:
        lock_step.run()
        if drift := FreeRun(backend, graph, lock_step.plan).run():
            findings.append(drift)
        else:
            findings += check_as_program(backend, graph, lock_step.plan, job.mode)
    except Exception as error:
        reason = str(error) if isinstance(error, Uncheckable) else one_line(error)
        interruption = f"the replay stopped at {backend.position.op}: {reason}"
    if findings:
        return WholeModel("failed", interruption, tuple(findings))
    return WholeModel("not_run" if interruption else "passed", interruption)
