"""The ways in which users run a whole module on a torch device."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from opcov.backends.base import Adapter
from opcov.records.modes import Mode

# A call's positional and keyword inputs.
Inputs = tuple[tuple[Any, ...], dict[str, Any]]
Gradients = dict[str, torch.Tensor | None]
# Calls the module once, and gives its result and any gradients by name.
Caller = Callable[[Inputs], tuple[Any, Gradients]]


@dataclass(frozen=True)
class Objective:
    """What a training step differentiates, and by what."""

    loss: Callable[[Any], torch.Tensor]
    # The tensors of a module and its inputs, by name. Tied ones stand under each of their names.
    variables: Callable[[torch.nn.Module, Inputs], dict[str, torch.Tensor]]


@dataclass(frozen=True)
class Route:
    # As a user would write it.
    name: str
    # From a module that has been moved.
    bind: Callable[[torch.nn.Module, Objective], Caller]
    # Whether a function mode inside `forward` sees its calls, and changes nothing by that.
    is_watchable: bool = True


def by_call(module: Callable[..., Any], objective: Objective) -> Caller:
    def call(inputs: Inputs) -> tuple[Any, Gradients]:
        with torch.no_grad():
            return module(*inputs[0], **inputs[1]), {}

    return call


def by_backward(module: torch.nn.Module, objective: Objective) -> Caller:
    def step(inputs: Inputs) -> tuple[Any, Gradients]:
        module.zero_grad()
        with torch.enable_grad():
            for tensor in objective.variables(module, inputs).values():
                if not tensor.requires_grad:
                    tensor.requires_grad_()
            result = module(*inputs[0], **inputs[1])
            objective.loss(result).backward()
        return result, {name: t.grad for name, t in objective.variables(module, inputs).items()}

    return step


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

    def of(self, mode: Mode) -> list[Route]:
        """The main route comes first."""
        if mode.differentiates:
            return self.training()
        return [self.compiled() if mode.compiles else self.eager]

    def training(self) -> list[Route]:
        return [BACKWARD]

    def compiled(self) -> Route:
        def bind(module: torch.nn.Module, objective: Objective) -> Caller:
            torch._dynamo.reset()
            return by_call(torch.compile(module, backend=self.adapter.compiler), objective)

        return Route("torch.compile", bind, is_watchable=False)
