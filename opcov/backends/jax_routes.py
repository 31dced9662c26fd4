"""The ways in which users run a whole module on torchax and torch_xla2."""

import functools
import importlib
import numbers
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch

from opcov.backends.base import Adapter
from opcov.backends.jax_speed import compile_overhead
from opcov.backends.routes import (
    BACKWARD,
    Caller,
    Gradients,
    Harness,
    Inputs,
    Route,
    Routes,
    by_call,
)
from opcov.calls.nested_tensors import reachable_tensors, with_tensors
from opcov.records.guidance import JAX_GRADIENTS


class JaxRoutes(Routes):
    can_move = True

    def __init__(self, adapter: Adapter) -> None:
        super().__init__(adapter)
        self.device = adapter.device.type
        self._interop = importlib.import_module(f"{adapter.package.__name__}.interop")

    def move(self, module: torch.nn.Module) -> None:
        with compile_overhead.placing_without_compiling():
            super().move(module)

    def of_a_script(self, takes_gradients: bool) -> list[Route]:
        """Users take gradients by JAX, which the workaround does for each call of a script."""
        (plain,) = super().of_a_script(takes_gradients)
        if not takes_gradients:
            return [plain]
        if JAX_GRADIENTS.kind not in self.adapter.cure_kinds:
            return []
        within = functools.partial(self.adapter.curing, JAX_GRADIENTS)
        by_jax = Route(f"{plain.name} with JAX's gradients", by_call, within=within)
        return [by_jax, Route(BACKWARD.name, by_call)]

    def training(self) -> list[Route]:
        return [Route("jax_value_and_grad", self._by_transform), BACKWARD]

    def compiled(self) -> Route:
        package = self.adapter.package

        def bind(module: torch.nn.Module, harness: Harness) -> Caller:
            inner = module.forward

            @functools.wraps(inner)
            def forward(*args: Any, **kwargs: Any) -> Any:
                return inner(*args, **kwargs), harness.exposed

            module.forward = forward
            compiled = by_call(package.compile(module), harness)

            def call(inputs: Inputs) -> tuple[Any, Gradients]:
                (result, harness.exposed[:]), _ = compiled(inputs)
                return result, {}

            return call

        return Route(f"{package.__name__}.compile", bind)

    def is_traced(self, tensor: torch.Tensor) -> bool:
        return isinstance(getattr(tensor, "_elem", None), jax.core.Tracer)

    def reads_traced_value(self, error: BaseException) -> bool:
        kinds = (
            jax.errors.ConcretizationTypeError,
            jax.errors.NonConcreteBooleanIndexError,
            jax.errors.TracerArrayConversionError,
            jax.errors.TracerIntegerConversionError,
        )
        return isinstance(error, kinds)

    def uncarried(self, value: Any) -> str | None:
        carried = (torch.Tensor, np.ndarray, np.generic, numbers.Number)
        leaves = jax.tree_util.tree_leaves(value)
        return next((type(each).__name__ for each in leaves if not isinstance(each, carried)), None)

    def _by_transform(self, module: torch.nn.Module, harness: Harness) -> Caller:
        def step(inputs: Inputs) -> tuple[Any, Gradients]:
            variables = harness.variables(module, inputs)
            distinct = list({id(tensor): tensor for tensor in variables.values()}.values())
            buffers, traced = dict(module.named_buffers()), list[Any]()

            def loss(weights: list[torch.Tensor], state: dict[str, torch.Tensor]) -> Any:
                pairs = list(zip(distinct, weights, strict=True))
                new = {id(old): weight for old, weight in pairs}
                parameters = {n: new[id(p)] for n, p in module.named_parameters() if id(p) in new}
                given, tensors = with_tensors(inputs, pairs), parameters | state
                result = torch.func.functional_call(module, tensors, *given)
                # The result and the buffers leave the transform as further values.
                traced[:] = result, {name: tensors[name] for name in state}, harness.exposed
                return harness.loss(result), self._owned(traced)

            with torch.enable_grad():
                (_, values), gradients = self._value_and_grad(loss)(distinct, buffers)
            pairs = zip(self._owned(traced), values, strict=True)
            result, state, harness.exposed[:] = with_tensors(traced, pairs)
            for name, buffer in state.items():
                owner, _, attribute = name.rpartition(".")
                setattr(module.get_submodule(owner), attribute, buffer)
            by_id = dict(zip(map(id, distinct), map(self._as_in_torch, gradients), strict=True))
            return result, {name: by_id[id(tensor)] for name, tensor in variables.items()}

        return step

    def _as_in_torch(self, gradient: Any) -> torch.Tensor:
        """JAX's gradient by a complex weight is the conjugate of PyTorch's."""
        is_complex = gradient.dtype.is_complex
        return gradient._env.j2t_iso(gradient.jax().conj()) if is_complex else gradient

    def _value_and_grad(self, loss: Callable[..., Any]) -> Callable[..., Any]:
        interop, options = self._interop, {"has_aux": True}
        if hasattr(interop, "jax_value_and_grad"):
            return interop.jax_value_and_grad(loss, options)
        return interop.wrap_jax_jit(loss, jax.value_and_grad, options)

    def _owned(self, value: Any) -> list[torch.Tensor]:
        return list(filter(self.adapter.owns, reachable_tensors(value)))
