"""One whole model in one mode: live where that can be, and otherwise replayed."""

import contextlib
import functools
import pkgutil
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from opcov.backends.routes import Routes
from opcov.calls.graph import Graph
from opcov.records.redaction import redacted
from opcov.records.verdicts import RouteResult, WholeModel
from opcov.records.whole_model_jobs import WHOLE_SCRIPT, GraphJob, ModelSource, Phase
from opcov.tracers.recording.call_sites import explained
from opcov.worker.backend import Backend
from opcov.worker.judge.assess import Uncheckable
from opcov.worker.model.check import ModelCheck
from opcov.worker.model.converted import ConvertedCheck
from opcov.worker.model.lockstep import LockStep
from opcov.worker.model.script.check import ScriptCheck
from opcov.worker.model.script.subject import live_script
from opcov.worker.model.subject import BrokenRoute, LiveModel, Unavailable

T = TypeVar("T")
Settle = Callable[[WholeModel], None]


def check_model(backend: Backend, job: GraphJob) -> WholeModel:
    adapter = backend.adapter
    adapter.take_lookups()
    graph = Graph.load(job.path) if job.path else Graph()
    integers, settled = graph.private_integers(), [WholeModel("inconclusive")]

    def shareable(record: T) -> T:
        return redacted(record, integers) if job.is_private else record

    def settle(whole: WholeModel) -> None:
        settled.append(whole)
        discreet.notify(whole)

    discreet = Backend(adapter, lambda note: backend.notify(shareable(note)))
    try:
        with adapter.precise() if job.is_precise else contextlib.nullcontext():
            whole = check_graph(discreet, graph, job, settle)
    except Exception as error:
        whole = settled[-1].cut_short(f"a fault in opcov stopped the check: {explained(error)}")
    reason = whole.reason or ("it ran at the highest matmul precision" if job.is_precise else None)
    whole = replace(whole, gaps=tuple(graph.open_gaps), unreached=tuple(graph.unreached))
    return shareable(replace(whole, reason=reason, asked=adapter.take_lookups()))


def check_graph(
    backend: Backend, graph: Graph, job: GraphJob, settle: Settle = lambda _: None
) -> WholeModel:
    if job.after_crash and job.mode.exports and backend.adapter.export_route:
        # Its calls have each been converted alone, and one by one they would show no more.
        return WholeModel("inconclusive")
    if job.after_crash:
        lock_step = LockStep(backend, graph, job.bad_cases, job.bad_steps)
        with contextlib.suppress(Uncheckable):
            lock_step.run()
        return WholeModel("inconclusive", findings=tuple(lock_step.findings))
    routes: Routes = pkgutil.resolve_name(backend.adapter.routes)(backend.adapter)
    is_script = isinstance(job.model_source, ModelSource) and job.model_source.script
    if not is_script or job.mode.compiles:
        return _module_and_calls(backend, graph, job, routes, settle)
    try:
        return _script(backend, graph, job, routes, settle)
    except Unavailable as why:
        skipped = RouteResult(WHOLE_SCRIPT, "not_run", str(why))
    whole = _module_and_calls(backend, graph, job, routes, settle)
    return replace(whole, routes=(*whole.routes, skipped))


def _script(
    backend: Backend, graph: Graph, job: GraphJob, routes: Routes, settle: Settle
) -> WholeModel:
    script = live_script(job, routes)
    return _by_each_route(ScriptCheck(backend, graph, job, routes, script, settle), settle)


def _module_and_calls(
    backend: Backend, graph: Graph, job: GraphJob, routes: Routes, settle: Settle
) -> WholeModel:
    try:
        live = _live(backend, graph, job, routes, settle)
    except Unavailable as why:
        skipped = (RouteResult(route.name, "not_run", str(why)) for route in routes.of(job.mode))
        whole = WholeModel("not_run", str(why))
        whole = _replayed(backend, graph, job, routes, settle) if job.path else whole
        whole = whole.cut_short(str(why)) if isinstance(why, BrokenRoute) else whole
        return replace(whole, routes=tuple(skipped))
    if not (isinstance(job.model_source, ModelSource) and job.model_source.is_part):
        return live

    def with_live(rest: WholeModel) -> WholeModel:
        findings = tuple(dict.fromkeys(rest.findings + live.findings))
        worse = live if live.result == "inconclusive" and rest.result == "passed" else rest
        return replace(
            rest,
            result="failed" if findings else worse.result,
            reason=worse.reason,
            findings=findings,
            routes=live.routes,
            layers=rest.layers or live.layers,
        )

    # The rest of the script ran only on the CPU, so the live run excuses and covers nothing.
    settle(with_live(WholeModel("inconclusive")))
    return with_live(_replayed(backend, graph, job, routes, lambda rest: settle(with_live(rest))))


def _live(
    backend: Backend, graph: Graph, job: GraphJob, routes: Routes, settle: Settle
) -> WholeModel:
    if isinstance(job.model_source, str):
        raise Unavailable(job.model_source)
    if not (routes.can_move or (job.mode.exports and backend.adapter.export_route)):
        raise Unavailable("the backend's adapter does not say how to move a module")
    backend.notify(Phase(patience=job.model_source.job.seconds))
    if job.mode.exports:
        if job.fatal:
            raise Unavailable("one of its calls takes the converter down")
        replayed = functools.partial(_replayed, backend, graph, job, routes, lambda _: None)
        return ConvertedCheck(backend, graph, job, routes).run(replayed, settle)
    subject, is_part = LiveModel(job.model_source, job.mode), job.model_source.is_part

    def settle_part(whole: WholeModel) -> None:
        settle(replace(whole, excused=(), covers_gaps=False) if is_part else whole)

    return _by_each_route(
        ModelCheck(backend, graph, job, routes, subject, settle_part), settle_part
    )


def _replayed(
    backend: Backend, graph: Graph, job: GraphJob, routes: Routes, settle: Settle
) -> WholeModel:
    is_part = isinstance(job.model_source, ModelSource) and job.model_source.is_part
    if is_part or not graph.trained:
        # Several steps of training are not one function to compile or differentiate.
        compiles = job.mode.compiles and not is_part
        job = replace(job, mode=replace(job.mode, compiles=compiles, differentiates=False))
    try:
        return _by_each_route(ModelCheck(backend, graph, job, routes, None, settle), settle)
    except Unavailable as why:
        return WholeModel("inconclusive").cut_short(f"the replay stopped: {why}")


def _by_each_route(check: ModelCheck, settle: Settle) -> WholeModel:
    settle(whole := check.by_main_route())
    return replace(whole, routes=(*whole.routes, *check.by_other_routes()))
