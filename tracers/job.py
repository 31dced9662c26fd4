"""Tracing one model, inside a process of its own."""

import contextlib
import importlib
import os
import pkgutil
import random
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from traceback import extract_tb

import numpy as np
import torch
import torch._dynamo
import torch.export._trace

from opcov.errors import OpcovError, one_line
from opcov.records.modes import MODES
from opcov.records.traces import Recording, Trace
from opcov.tracers.cases.dedupe import dedupe
from opcov.tracers.loading.loaders import Model, handed
from opcov.tracers.messages import Job, Progress
from opcov.tracers.recording.recorders import ModelRecorder
from opcov.tracers.recording.sites import source_line

_LIBRARY_NAMES = (
    *("torch", "torchvision", "torchaudio", "timm", "transformers", "diffusers"),
    *("detectron2", "doctr", "effdet", "torch_geometric"),
)


class Tracer:
    """Serves tracing jobs. Modules in `preload` are imported here, not in each model's process."""

    def __init__(self, preload: Sequence[str] = (), model: Model | None = None) -> None:
        handed.extend(filter(None, [model]))
        for name in preload:
            # A model that needs it will fail to import it, and say so.
            with contextlib.suppress(Exception):
                importlib.import_module(name)

    def start(self) -> None:
        # One thread gives the same floats whatever the core count, and is safe after a fork.
        torch.set_num_threads(1)
        # The fast path is CPU and CUDA only, and the JAX backends turn it off too.
        torch.backends.mha.set_fastpath_enabled(False)
        warnings.simplefilter("ignore")

    def run(self, job: Job, notify: Callable[[Progress], None]) -> None:
        random.seed(0)
        np.random.seed(0)
        torch.manual_seed(0)
        pkgutil.resolve_name(job.tracer)(job, notify)


def trace_model(job: Job, notify: Callable[[Progress], None]) -> None:
    try:
        model: Model = pkgutil.resolve_name(job.loader)(job)
        dtype = None if model.program else job.scope.dtype
        recorder = ModelRecorder(model, dtype)
    except OpcovError as error:
        notify(Progress(error=str(error), bad_input=job.is_named_by_user))
        return
    except (Exception, SystemExit) as error:
        notify(Progress(error=f"the model could not be built: {_explain(error)}"))
        return
    loaded = (sys.modules[name] for name in _LIBRARY_NAMES if name in sys.modules)
    versions = {each.__name__: str(getattr(each, "__version__", "unknown")) for each in loaded}
    head = Trace(job.target.name, {}, versions, model.notes, dtype, model.approximate)
    notify(Progress(head=head))
    for mode in job.modes:
        notify(_trace(mode, recorder, job.scratch if job.scope.whole_model else None))


def _trace(mode: str, recorder: ModelRecorder, graphs: Path | None) -> Progress:
    model = recorder.model
    try:
        graph = recorder.record(MODES[mode])
    except OpcovError as error:
        return Progress(mode, Recording(error=str(error)))
    except (Exception, SystemExit) as error:
        return Progress(mode, Recording(error=f"the model fails on the CPU: {_explain(error)}"))
    try:
        with model.shortcuts:
            recording = dedupe(graph, model.detail)
    except Exception as error:
        return Progress(mode, Recording(error=f"its calls do not replay: {one_line(error)}"))
    if graphs is None or model.no_graph:
        return Progress(mode, recording, error=model.no_graph if graphs else None)
    path = graphs / f"{os.getpid()}-{mode}.pt"
    try:
        graph.save(path)
    except (OSError, RuntimeError) as error:
        return Progress(mode, recording, error=f"its graph could not be stored: {one_line(error)}")
    return Progress(mode, recording, graph=path)


def _explain(error: BaseException) -> str:
    frames = [(frame.filename, frame.lineno or 0) for frame in extract_tb(error.__traceback__)]
    where = source_line(reversed(frames))
    return one_line(error) + (f" (at {where})" if where else "")
