"""Tracing one model, inside a process of its own."""

import os
import pkgutil
import sys
import warnings
from collections.abc import Callable
from dataclasses import replace

import torch
import torch._dynamo
import torch.export._trace

from opcov.calls.graph import Graph
from opcov.calls.nested_tensors import reachable_tensors
from opcov.calls.private_values import PrivateIntegers
from opcov.errors import OpcovError, one_line, shortened
from opcov.records.modes import MODES
from opcov.records.redaction import redacted
from opcov.records.traces import Recording, Trace
from opcov.tracers.cases.anonymous import with_stand_ins
from opcov.tracers.cases.dedupe import dedupe
from opcov.tracers.loading.loaders import Model, seed_everything
from opcov.tracers.loading.pickled_models import handed
from opcov.tracers.messages import Job, NoSuchModel, Progress
from opcov.tracers.recording.call_sites import explained
from opcov.tracers.recording.recorders import ModelRecorder

_OWN_FAULT = "the model runs, and a fault in opcov kept it from being recorded"
_LIBRARY_NAMES = (
    *("torch", "torchvision", "torchaudio", "timm", "transformers", "diffusers"),
    *("detectron2", "doctr", "effdet", "torch_geometric"),
)


class Tracer:
    """Serves tracing jobs."""

    def __init__(self, model: Model | None = None) -> None:
        handed.extend(filter(None, [model]))

    def start(self) -> None:
        # One thread gives the same floats whatever the core count, and is safe after a fork.
        torch.set_num_threads(1)
        # The fast path is CPU and CUDA only, and the JAX backends turn it off too.
        torch.backends.mha.set_fastpath_enabled(False)
        warnings.simplefilter("ignore")

    def run(self, job: Job, notify: Callable[[Progress], None]) -> None:
        seed_everything(0)
        pkgutil.resolve_name(job.tracer)(job, notify)


def trace_model(job: Job, notify: Callable[[Progress], None]) -> None:
    try:
        model: Model = pkgutil.resolve_name(job.loader)(job)
        dtype = None if model.program else job.scope.dtype
        recorder = ModelRecorder(model, dtype)
    except OpcovError as error:
        is_absent = isinstance(error, NoSuchModel) and job.target.is_optional
        is_bad, why = (
            job.is_named_by_user and not job.target.is_optional,
            shortened(str(error), 600),
        )
        notify(Progress(error=why, bad_input=is_bad, is_left_out=is_absent))
        return
    except (Exception, SystemExit) as error:
        failure = Progress(error=f"the model could not be built: {explained(error)}")
        notify(redacted(failure) if job.is_private else failure)
        return
    head = Trace(job.target.name, {}, library_versions(), model.notes, dtype, model.approximate)
    notify(Progress(head=head))
    for mode in job.modes:
        found = _trace(mode, recorder, job)
        if job.is_private and found.recording and found.recording.error:
            given = reachable_tensors((model.args, model.kwargs))
            found = replace(found, recording=redacted(found.recording, PrivateIntegers(given)))
        notify(found)


def library_versions() -> dict[str, str]:
    loaded = (sys.modules[name] for name in _LIBRARY_NAMES if name in sys.modules)
    return {each.__name__: str(getattr(each, "__version__", "unknown")) for each in loaded}


def _trace(mode: str, recorder: ModelRecorder, job: Job) -> Progress:
    try:
        graph = recorder.record(MODES[mode])
    except OpcovError as error:
        return Progress(mode, Recording(error=str(error)))
    except (Exception, SystemExit) as error:
        whose = "the model fails on the CPU" if recorder.fails_alone(MODES[mode]) else _OWN_FAULT
        return Progress(mode, Recording(error=f"{whose}: {explained(error)}"))
    return cut_into_cases(mode, graph, recorder.model, job)


def cut_into_cases(mode: str, graph: Graph, model: Model, job: Job) -> Progress:
    original = None
    try:
        with model.shortcuts:
            graph.gaps += model.gaps
            recording = dedupe(graph, model.detail)
            if job.is_private:
                graph.note_numbers((model.args, model.kwargs))
                original, recording = recording, with_stand_ins(recording, graph, job.target.name)
    except Exception as error:
        return Progress(mode, Recording(error=f"{_OWN_FAULT}: {one_line(error)}"))
    found = Progress(mode, recording, original=original)
    if not job.scope.whole_model or model.no_graph:
        return replace(found, error=model.no_graph if job.scope.whole_model else None)
    path = job.scratch / f"{os.getpid()}-{mode}.pt"
    try:
        graph.save(path)
    except (OSError, RuntimeError) as error:
        return replace(
            found, error=f"its graph could not be stored: {one_line(error)}", is_lost=True
        )
    return replace(found, graph=path)
