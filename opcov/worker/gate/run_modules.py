"""Running small modules by each of a backend's routes, and small scripts that use the rest."""

import importlib
import inspect
import pkgutil
from collections.abc import Callable
from typing import Any

import torch

from opcov.backends.base import Adapter
from opcov.errors import one_line
from opcov.records.gate import Examination, ModuleJob, ScriptsJob, TraceModulesJob
from opcov.records.modes import MODES, recording_of
from opcov.records.options import Scope
from opcov.records.verdicts import Result, Verdict, WholeModel
from opcov.records.whole_model_jobs import GraphJob, ModelSource
from opcov.tracers.job import Tracer
from opcov.tracers.loading.loaders import Model
from opcov.tracers.messages import Job, Progress, Target
from opcov.worker.backend import Backend
from opcov.worker.gate.coverage import watching
from opcov.worker.gate.examine import root_of
from opcov.worker.gate.small_modules import MODULES, inputs_of

# From an adapter to what the backend gives, on the CPU, and what it should give.
Script = Callable[[Adapter], tuple[Any, Any]]


def load(job: Job) -> Model:
    module = MODULES[job.target.name][0]()
    return Model(module, *inputs_of(module))


def run_trace(job: TraceModulesJob) -> dict[str, GraphJob | str]:
    """A module that could not be traced has the reason in place of its job."""
    found: dict[str, GraphJob | str] = {}
    for name, (_, modes) in list(MODULES.items())[job.part :: job.parts]:
        (job.scratch / name).mkdir(parents=True, exist_ok=True)
        how = (f"{__name__}:load", "opcov.tracers.job:trace_model", False)
        tracing = Job(Target(name, "module"), Scope(modes), job.scratch / name, job.seconds, *how)
        notes: list[Progress] = []
        Tracer().run(tracing, notes.append)
        for mode in modes:
            note = next((n for n in notes if n.mode == recording_of(name, mode)), notes[0])
            why = note.error or (note.recording and note.recording.error) or "it has no graph"
            whole = GraphJob(
                note.graph, frozenset(), mode=MODES[mode], model_source=ModelSource(tracing, False)
            )
            found[f"{name} {mode}"] = whole if note.graph else why
    return found


def run_scripts(backend: Backend, job: ScriptsJob) -> list[str]:
    return list(_scripts(backend.adapter))


def run_module(backend: Backend, job: ModuleJob) -> dict[str, Examination]:
    """By route."""
    with watching(job.root or root_of(backend), job.watched) as executed:
        if job.job is None:
            verdicts = {job.name: _verdict_of(_scripts(backend.adapter)[job.name], backend.adapter)}
        else:
            whole = pkgutil.resolve_name(job.job.handler)(backend, job.job)
            verdicts = _by_route(whole, job.job.mode.name)
    return {
        route: Examination(verdict=v, executed=tuple(sorted(executed)))
        for route, v in verdicts.items()
    }


def _by_route(whole: WholeModel, mode: str) -> dict[str, Verdict]:
    def verdict(result: Result, reason: str | None) -> Verdict:
        if result == "passed":
            return Verdict("ok")
        return Verdict("wrong" if result == "failed" else "unchecked", reason or "")

    found = {each.route: verdict(each.result, each.reason) for each in whole.routes}
    main = next(iter(found), mode)
    if whole.findings:
        cause = whole.findings[0].cause
        found[main] = Verdict(cause.verdict, cause.detail, (cause,))
    elif main not in found or found[main].outcome != "wrong":
        found[main] = verdict(whole.result, whole.reason)
    return found


def _scripts(adapter: Adapter) -> dict[str, Script]:
    """The public functions of its modules, and those in their `SCRIPTS` tables."""
    found: dict[str, Script] = {}
    for module in map(importlib.import_module, adapter.scripts):
        for name, function in inspect.getmembers(module, inspect.isfunction):
            if function.__module__ == module.__name__ and not name.startswith("_"):
                found[name] = function
        found |= getattr(module, "SCRIPTS", {})
    return found


def _verdict_of(script: Script, adapter: Adapter) -> Verdict:
    torch.manual_seed(0)
    try:
        found, expected = script(adapter)
    except Exception as error:
        return Verdict("error", one_line(error))
    finally:
        adapter.seed(0)
    try:
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
    except (AssertionError, TypeError, ValueError) as error:
        return Verdict("wrong", one_line(error).partition(": ")[2])
    return Verdict("ok")
