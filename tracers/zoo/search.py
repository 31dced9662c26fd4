"""Finding the smallest form of a model, and the inputs, with which it runs."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from opcov.errors import OpcovError
from opcov.tracers.loading.loaders import Model, fresh_inputs, seed_everything
from opcov.tracers.recording.call_sites import explained
from opcov.tracers.zoo.shrinking import Plan

_MAX_PARAMETERS = 30_000_000
_DEPTHS = (2, 4, 8, None)
Inputs = dict[str, Any]
Build = Callable[[Plan], torch.nn.Module]


def smallest(build: Build, candidates: Callable[[Any], Iterable[Inputs]]) -> Model:
    """The first form that runs on one of its candidate inputs."""
    errors: list[Exception] = []
    for module in _forms(build, errors):
        try:
            for inputs in candidates(module):
                try:
                    with torch.no_grad():
                        module(**fresh_inputs(inputs, None))
                except Exception as error:
                    errors.append(error)
                else:
                    return Model(module, (), inputs)
        except Exception as error:
            errors.append(error)
        if errors and all("required positional" in str(error) for error in errors):
            break
    why = explained(errors[0]) if errors else "opcov cannot make up its inputs"
    raise OpcovError(f"no small form of it runs: {why}")


def parameters_of(function: Any) -> dict[str, inspect.Parameter]:
    return dict(inspect.signature(function).parameters)


def _forms(build: Build, errors: list[Exception]) -> Iterator[torch.nn.Module]:
    """Narrow before wide. Each is as shallow as it can be with every kind of layer, then deep."""
    seen = set()
    for narrow, small_media in ((True, True), (False, True), (True, False)):
        try:
            with torch.device("meta"):
                wanted = _kinds(build(Plan(None, narrow, small_media)))
        except Exception as error:
            errors.append(error)
            wanted = set()
        is_shallowest = True
        for depth in _DEPTHS:
            if not (is_shallowest or (depth is None and narrow and small_media)):
                continue
            plan = Plan(depth, narrow, small_media)
            try:
                with torch.device("meta"):
                    outline = build(plan)
                if not wanted <= _kinds(outline):
                    continue
                is_shallowest = False
                shapes = tuple(p.shape for p in outline.parameters())
                if (key := (shapes, str(getattr(outline, "config", "")))) in seen:
                    continue
                seen.add(key)
                if (size := sum(shape.numel() for shape in shapes)) > _MAX_PARAMETERS:
                    raise OpcovError(f"it keeps {size:,} parameters")
                seed_everything(0)
                module = build(plan).eval()
            except Exception as error:
                errors.append(error)
            else:
                seed_everything(0)
                yield module


def _kinds(module: torch.nn.Module) -> set[tuple[object, ...]]:
    traits = ("layer_type", "attention_type", "is_sliding", "use_rope", "is_kv_shared_layer")
    return {
        (type(layer).__name__, *(str(vars(layer).get(name)) for name in traits))
        for layer in module.modules()
    }
