"""The ways in which users run a whole module on a torch device."""

import contextlib
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch.export import ExportedProgram

from opcov.backends.base import Adapter
from opcov.backends.dynamo import compiling_around
from opcov.calls.exporting import Inputs, as_returned, export_flat, flat_inputs
from opcov.records.modes import Mode

Gradients = dict[str, torch.Tensor | None]
# Calls the module once, and gives its result and any gradients by name.
Caller = Callable[[Inputs], tuple[Any, Gradients]]


@dataclass(frozen=True)
class Harness:
    """What a check needs of a route, beside the module's result."""

    # What a training step differentiates.
    loss: Callable[[Any], torch.Tensor]
    # The tensors of a module and its inputs, by name. Tied ones stand under each of their names.
    variables: Callable[[torch.nn.Module, Inputs], dict[str, torch.Tensor]]
    # Filled while `forward` runs. A route that traces it must put the real values in their place.
    exposed: list[list[torch.Tensor]] = field(default_factory=list)
    # A route that compiles a graph of calls makes those with a wanted signature under the watcher.
    watcher: AbstractContextManager[Any] = field(default_factory=contextlib.nullcontext)
    wanted: Collection[str] = ()


@dataclass(frozen=True)
class Route:
    # As a user would write it.
    name: str
    # From a module that has been moved.
    bind: Callable[[Any, Harness], Caller]
    # With `calls`, a function mode inside `forward` sees them all, and changes nothing by that.
    watching: Literal["calls", "graph", "none"] = "calls"
    # For a route that starts from a module and inputs on the CPU: what it makes of them.
    convert: Callable[[torch.nn.Module, Inputs], Any] | None = None
    # What stands in for a part of the backend while it runs.
    within: Callable[[], AbstractContextManager[Any]] = contextlib.nullcontext

    @property
    def has_stand_in(self) -> bool:
        return self.within is not contextlib.nullcontext


def by_call(module: Callable[..., Any], harness: Harness) -> Caller:
    def call(inputs: Inputs) -> tuple[Any, Gradients]:
        with torch.no_grad():
            return module(*inputs[0], **inputs[1]), {}

    return call


def by_backward(module: torch.nn.Module, harness: Harness) -> Caller:
    def step(inputs: Inputs) -> tuple[Any, Gradients]:
        module.zero_grad()
        with torch.enable_grad():
            for tensor in harness.variables(module, inputs).values():
                if not tensor.requires_grad:
                    tensor.requires_grad_()
            result = module(*inputs[0], **inputs[1])
            harness.loss(result).backward()
        return result, {name: t.grad for name, t in harness.variables(module, inputs).items()}

    return step


EXPORTED = "the exported graph"
BACKWARD = Route("loss.backward()", by_backward)


class Routes:
    def __init__(self, adapter: Adapter) -> None:
        self.adapter = adapter
        self.device: torch.device | str = adapter.device
        self.eager = Route(f'module.to("{adapter.device.type}")', by_call)

    @property
    def can_move(self) -> bool:
        """A plug-in that uploads tensors in its own way says nothing of how to move a module."""
        return type(self.adapter).upload is Adapter.upload

    def move(self, module: torch.nn.Module) -> None:
        module.to(self.device)

    def upload(self, tensor: torch.Tensor) -> torch.Tensor:
        """From inside a running model."""
        return tensor.to(self.device) if self.can_move else self.adapter.upload(tensor)

    def is_traced(self, tensor: torch.Tensor) -> bool:
        """Whether a tensor is left over from tracing, and so has no values."""
        return False

    def reads_traced_value(self, error: BaseException) -> bool:
        """Whether this is raised for Python that needs a value while the module is traced."""
        return False

    def uncarried(self, value: Any) -> str | None:
        """The name of a class among inputs or results that the compiled route cannot pass."""
        return None

    def of(self, mode: Mode) -> list[Route]:
        """The main route comes first."""
        if mode.exports:
            return [self.converted() if self.adapter.export_route else Route(EXPORTED, by_call)]
        if mode.differentiates:
            return self.training()
        return [self.compiled() if mode.compiles else self.eager]

    def of_a_script(self, takes_gradients: bool) -> list[Route]:
        """None at all if the backend cannot run it."""
        return [Route(f'the script on "{self.adapter.device.type}"', by_call)]

    def training(self) -> list[Route]:
        return [BACKWARD]

    def compiled(self) -> Route:
        def bind(module: torch.nn.Module, harness: Harness) -> Caller:
            torch._dynamo.reset()
            compiler = compiling_around(self.adapter.compiler, harness.wanted, harness.watcher)
            return by_call(torch.compile(module, backend=compiler), harness)

        return Route("torch.compile", bind, "graph")

    def converted(self) -> Route:
        def bind(program: ExportedProgram, harness: Harness) -> Caller:
            run = self.adapter.convert(program)

            def call(inputs: Inputs) -> tuple[Any, Gradients]:
                with torch.no_grad():
                    return as_returned(program, run(*flat_inputs(inputs))), {}

            return call

        return Route(self.adapter.export_route or EXPORTED, bind, "none", export_flat)
