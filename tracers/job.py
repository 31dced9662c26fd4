"""Tracing one model, inside a process of its own."""

import copy
import os
import random
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from traceback import extract_tb
from typing import Any

import numpy as np
import torch
import torch._dynamo
import torch.export._trace

from opcov.calls.graph import Graph
from opcov.errors import OpcovError, one_line
from opcov.records import Recording
from opcov.tracers.builder import reachable_tensors
from opcov.tracers.dedupe import dedupe
from opcov.tracers.eager import record_eager
from opcov.tracers.export import export, record_export
from opcov.tracers.libraries import load_library_model
from opcov.tracers.loaders import Model, load_python
from opcov.tracers.messages import Job, Progress
from opcov.tracers.sites import source_line
from opcov.tracers.targets import LIBRARIES

_LIBRARY_NAMES = ("torch", "torchvision", "torchaudio", "timm", "transformers", "diffusers")


class Tracer:
    """Serves tracing jobs. `model` is what a target of kind `object` stands for."""

    def __init__(self, model: Model | None = None) -> None:
        self._model = model

    def start(self) -> None:
        # One thread gives the same floats whatever the core count, and is safe after a fork.
        torch.set_num_threads(1)
        # The fast path is CPU and CUDA only, and importing torchax turns it off too.
        torch.backends.mha.set_fastpath_enabled(False)
        warnings.simplefilter("ignore")

    def run(self, job: Job, notify: Callable[[Progress], None]) -> None:
        random.seed(0)
        np.random.seed(0)
        torch.manual_seed(0)
        notes: tuple[str, ...] = ()
        try:
            if job.target.kind == "pt2":
                tracers = _program_tracers(job.target.location)
            else:
                model = self._load(job)
                tracers, notes = _model_tracers(model), model.notes
        except OpcovError as error:
            notify(Progress(error=str(error), bad_input=True))
            return
        except (Exception, SystemExit) as error:
            notify(Progress(error=f"the model could not be built: {_explain(error)}"))
            return
        loaded = (sys.modules[name] for name in _LIBRARY_NAMES if name in sys.modules)
        versions = {library.__name__: str(library.__version__) for library in loaded}
        notify(Progress(versions=versions, notes=notes))
        for mode in job.modes:
            notify(_trace(mode, tracers[mode], job.graphs))

    def _load(self, job: Job) -> Model:
        if job.target.kind in LIBRARIES:
            return load_library_model(job.target, job.pretrained)
        model = self._model or load_python(job.target)
        for name, tensor in model.module.state_dict(keep_vars=True).items():
            if isinstance(tensor, torch.Tensor) and tensor.device.type != "cpu":
                raise OpcovError(
                    f"{job.target.name} has {name} on {tensor.device}. opcov traces on the CPU: "
                    "give it the model before moving it."
                )
        return model


def _trace(mode: str, tracer: Callable[[], Graph], graphs: Path | None) -> Progress:
    try:
        graph = tracer()
    except OpcovError as error:
        return Progress(mode, Recording(error=str(error)))
    except (Exception, SystemExit) as error:
        return Progress(mode, Recording(error=f"the model fails on the CPU: {_explain(error)}"))
    try:
        recording = dedupe(graph)
    except Exception as error:
        return Progress(mode, Recording(error=f"its calls do not replay: {one_line(error)}"))
    if graphs is None:
        return Progress(mode, recording)
    path = graphs / f"{os.getpid()}-{mode}.pt"
    try:
        graph.save(path)
    except (OSError, RuntimeError) as error:
        return Progress(mode, recording, error=f"its graph could not be stored: {one_line(error)}")
    return Progress(mode, recording, graph=path)


def _model_tracers(model: Model) -> dict[str, Callable[[], Graph]]:
    state = [(buffer, buffer.clone()) for buffer in model.module.buffers()]

    def fresh_inputs() -> Any:
        """A run may write to its inputs and buffers, and each mode must start from the same."""
        for buffer, initial in state:
            buffer.data = initial.clone()
        memo = {id(t): t.detach().clone() for t in _graph_tensors((model.args, model.kwargs))}
        return copy.deepcopy((model.args, model.kwargs), memo)

    def eager() -> Graph:
        with torch._dynamo.config.patch(disable=True):
            return record_eager(model.module, *fresh_inputs())

    def exported() -> Graph:
        try:
            program = export(model.module, *fresh_inputs())
        except Exception as error:
            raise OpcovError(f"torch.export failed: {one_line(error, 200)}") from None
        return record_export(program, *fresh_inputs())

    return {"eager": eager, "export": exported}


def _graph_tensors(inputs: Any) -> Iterator[torch.Tensor]:
    """Inputs that are part of an autograd graph, which `deepcopy` refuses."""
    return (tensor for tensor in reachable_tensors(inputs) if not tensor.is_leaf)


def _program_tracers(path: str) -> dict[str, Callable[[], Graph]]:
    try:
        program = torch.export.load(path)
    except Exception as error:
        raise OpcovError(
            f"{path} does not load with torch {torch.__version__} ({one_line(error, 120)}). "
            "Write it again with torch.export.save."
        ) from None
    if program.example_inputs is None:
        raise OpcovError(f"{path} holds no example inputs. Save it with its example_inputs.")

    def eager() -> Graph:
        raise OpcovError("a .pt2 file holds only the exported graph")

    return {"eager": eager, "export": lambda: record_export(program, *program.example_inputs)}


def _explain(error: BaseException) -> str:
    frames = [(frame.filename, frame.lineno or 0) for frame in extract_tb(error.__traceback__)]
    where = source_line(reversed(frames))
    return one_line(error) + (f" (at {where})" if where else "")
