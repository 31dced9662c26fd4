"""One whole model in one mode: live where that can be, and otherwise replayed."""

import contextlib
import pkgutil
from dataclasses import replace
from typing import TypeVar

from opcov.backends.routes import Routes
from opcov.calls.graph import Graph
from opcov.records.redaction import redacted
from opcov.records.verdicts import RouteResult, WholeModel
from opcov.records.wholes import Blueprint, GraphJob
from opcov.worker.backend import Backend
from opcov.worker.live.check import LiveRun
from opcov.worker.live.subject import BrokenRoute, Unavailable
from opcov.worker.replay.check import check_whole_model
from opcov.worker.replay.hazards import hazards_of

T = TypeVar("T")


def check_whole(backend: Backend, job: GraphJob) -> WholeModel:
    adapter = backend.adapter
    adapter.take_lookups()
    graph = Graph.load(job.path) if job.path else Graph()
    integers = graph.private_integers()

    def shareable(record: T) -> T:
        return redacted(record, integers) if job.is_private else record

    discreet = Backend(adapter, lambda note: backend.notify(shareable(note)))
    with adapter.precise() if job.is_precise else contextlib.nullcontext():
        whole = shareable(_check(discreet, graph, job))
    reason = whole.reason or ("it ran at the highest matmul precision" if job.is_precise else None)
    return replace(whole, reason=reason, asked=adapter.take_lookups())


def _check(backend: Backend, graph: Graph, job: GraphJob) -> WholeModel:
    if job.mode.exports:
        return check_whole_model(backend, graph, job)
    routes: Routes = pkgutil.resolve_name(backend.adapter.routes)(backend.adapter)
    try:
        if isinstance(job.blueprint, str):
            raise Unavailable(job.blueprint)
        if not routes.can_move:
            raise Unavailable("the backend's adapter does not say how to move a module")
        live = LiveRun(backend, graph, job, routes).check()
    except Unavailable as why:
        skipped = (RouteResult(route.name, "not_run", str(why)) for route in routes.of(job.mode))
        whole = _replayed(backend, graph, job) if job.path else WholeModel("not_run", str(why))
        if isinstance(why, BrokenRoute):
            whole = replace(whole, reason=str(why), stopped=True)
        return replace(whole, routes=tuple(skipped))
    if not job.blueprint.is_part:
        return live
    # The rest of the program ran only on the CPU, so the live run excuses and covers nothing.
    rest = _replayed(backend, graph, job)
    findings = tuple(dict.fromkeys(rest.findings + live.findings))
    result = "failed" if findings else rest.result
    return replace(rest, result=result, findings=findings, routes=live.routes)


def _replayed(backend: Backend, graph: Graph, job: GraphJob) -> WholeModel:
    hazards = tuple(hazards_of(graph, job.mode, backend.adapter.is_lazy))
    if isinstance(job.blueprint, Blueprint) and job.blueprint.is_part:
        # Several steps of training are not one function to compile or differentiate.
        job = replace(job, mode=replace(job.mode, compiles=False, differentiates=False))
    return replace(check_whole_model(backend, graph, job), hazards=hazards)
