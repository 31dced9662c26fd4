"""Turning a target into a model and its inputs. This runs the user's code."""

import copy
import importlib
import importlib.util
import logging.handlers
import random
import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch

from opcov.calls.arguments import constant
from opcov.calls.nested_tensors import reachable_tensors, with_tensors
from opcov.errors import OpcovError, one_line, shortened, suggestion
from opcov.records.modes import Mode
from opcov.tracers.cases.case_maker import Detail
from opcov.tracers.messages import Job, Target


@dataclass
class Model:
    module: torch.nn.Module
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    approximate: bool = False
    # It was built on the backend, so plain tensor attributes are there too.
    built_on_device: bool = False
    # Its forward pass differentiates.
    needs_grad: bool = False
    detail: Detail = field(default_factory=Detail)
    # Recording and replaying happen inside this.
    shortcuts: AbstractContextManager[Any] = field(default_factory=nullcontext)
    # Why its Graph is not to be stored.
    no_graph: str | None = None
    # All that there is of a model that was saved after its export.
    program: torch.export.ExportedProgram | None = None
    # As `torch.export` takes them.
    dynamic_shapes: Any = None
    # Parts of it that its inputs do not reach.
    gaps: tuple[str, ...] = ()
    # For a model that is run in another form, or on other inputs, in some mode.
    variant: "Callable[[Model, Mode], Model] | None" = None

    def in_mode(self, mode: Mode) -> "Model":
        return self.variant(self, mode) if self.variant else self


def as_model(module: Any, args: Any, kwargs: Any = None, dynamic_shapes: Any = None) -> Model:
    """Accept inputs as users give them: a tuple or list, one tensor, or a dict of keywords."""
    if not isinstance(module, torch.nn.Module):
        raise OpcovError(f"the model must be a torch.nn.Module, not {type(module).__name__}")
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise OpcovError(f"keyword inputs must be a dict, not {type(kwargs).__name__}")
    if isinstance(args, Mapping):
        return Model(module, (), {**args, **(kwargs or {})}, dynamic_shapes=dynamic_shapes)
    if isinstance(args, torch.Tensor):
        args = (args,)
    if not isinstance(args, tuple | list):
        raise OpcovError(f"inputs must be a tuple, a tensor or a dict, not {type(args).__name__}")
    return Model(module, tuple(args), dict(kwargs or {}), dynamic_shapes=dynamic_shapes)


def load_file(job: Job) -> Model:
    return _built_by(_import_file(job.target), job.target)


def load_module(job: Job) -> Model:
    return _built_by(_import_module(job.target), job.target)


def load_program(job: Job) -> Model:
    path = job.target.location
    # PyTorch logs the cause of a failure, and raises an error that only points at the log.
    causes = logging.handlers.BufferingHandler(100)
    logging.getLogger("torch.export").addHandler(causes)
    try:
        program = torch.export.load(path)
    except Exception as error:
        cause = causes.buffer[0].getMessage() if causes.buffer else one_line(error)
        raise OpcovError(
            f"{path} does not load with torch {torch.__version__} ({shortened(cause, 200)}). "
            "Write it again with torch.export.save, from a module on the CPU."
        ) from None
    if program.example_inputs is None:
        raise OpcovError(f"{path} holds no example inputs. Save it with its example_inputs.")
    inputs = program.example_inputs
    if any(t.device.type != "cpu" for t in reachable_tensors((program.state_dict, inputs))):
        passes = importlib.import_module("torch.export.passes")
        program = passes.move_to_device_pass(program, "cpu")
        inputs = with_tensors(inputs, [(t, t.cpu()) for t in reachable_tensors(inputs)])
    return Model(program.graph_module, inputs[0], inputs[1], program=program)


def on_the_cpu(model: Model, name: str) -> Model:
    state = {**dict(model.module.named_parameters()), **dict(model.module.named_buffers())}
    inputs = (("an input", tensor) for tensor in reachable_tensors((model.args, model.kwargs)))
    for what, tensor in (*state.items(), *inputs):
        if tensor.device.type != "cpu":
            raise OpcovError(
                f"{name} has {what} on {tensor.device}. opcov traces on the CPU: give it the "
                "module and its inputs before moving them."
            )
    return model


def _built_by(source: ModuleType, target: Target) -> Model:
    build = getattr(source, target.function, None)
    if not callable(build):
        functions = [name for name, value in vars(source).items() if callable(value)]
        raise OpcovError(
            f"{target.location} has no function {target.function!r}."
            f"{suggestion(target.function, functions)} Define one that returns (module, args)."
        )
    built = build()
    try:
        if not isinstance(built, tuple | list) or len(built) not in (2, 3, 4):
            size = f" of {len(built)}" if isinstance(built, tuple | list) else ""
            raise OpcovError(f"it returned {type(built).__name__}{size}")
        model = as_model(*built)
    except OpcovError as error:
        raise OpcovError(
            f"{target.function}() in {target.location} must return (module, args) or "
            f"(module, args, kwargs), and may add dynamic_shapes to the latter: {error}."
        ) from None
    return on_the_cpu(model, target.name)


def _import_file(target: Target) -> ModuleType:
    path = Path(target.location)
    sys.path.insert(0, str(path.parent))
    # A model in `random.py` must not replace the module of that name.
    is_taken = getattr(sys.modules.get(path.stem, path), "__file__", str(path)) != str(path)
    is_taken |= path.stem in sys.builtin_module_names
    name = f"opcov_target_{path.stem}" if is_taken else path.stem
    if name in sys.modules:
        # Running it again would register its custom ops twice.
        return sys.modules[name]
    loader = importlib.machinery.SourceFileLoader(name, str(path))
    spec = importlib.util.spec_from_loader(name, loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module


def _import_module(target: Target) -> ModuleType:
    sys.path.insert(0, str(Path.cwd()))
    try:
        return importlib.import_module(target.location)
    except ModuleNotFoundError as error:
        if not f"{target.location}.".startswith(f"{error.name}."):
            raise
        raise OpcovError(target.if_absent) from None


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def cast(module: torch.nn.Module, dtype: str | None) -> None:
    for tensor in (*module.parameters(), *module.buffers()) if dtype else ():
        if tensor.is_floating_point():
            tensor.data = tensor.data.to(constant("dtype", str(dtype)))


def fresh_inputs(inputs: Any, dtype: str | None) -> Any:
    """A run may write to its inputs. Those in an autograd graph could not be deep-copied."""

    def fresh(tensor: torch.Tensor) -> torch.Tensor:
        wanted = constant("dtype", dtype) if dtype and tensor.is_floating_point() else tensor.dtype
        copied = tensor.detach().to(wanted, copy=True)
        return copied.requires_grad_(tensor.requires_grad and tensor.is_leaf)

    special = (tensor for tensor in reachable_tensors(inputs) if dtype or not tensor.is_leaf)
    return copy.deepcopy(inputs, {id(tensor): fresh(tensor) for tensor in special})
