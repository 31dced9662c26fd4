"""Checking a model from Python."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from opcov.backends.descriptors import DEFAULT_BACKEND
from opcov.errors import OpcovError
from opcov.pipeline import run_check
from opcov.records.backends import Settings
from opcov.records.modes import DEFAULT_MODES, parse_modes
from opcov.records.options import TIMEOUT, Scope, Sources, parse_dtype
from opcov.run import Run
from opcov.runtime.environments import resolve_backends
from opcov.runtime.resources import Resources
from opcov.tracers.job import Tracer
from opcov.tracers.kinds import InMemory
from opcov.tracers.loading.loaders import as_model
from opcov.tracers.messages import Target


def check(
    module: torch.nn.Module,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    backend: str | Sequence[str] = DEFAULT_BACKEND,
    mode: str | Sequence[str] = DEFAULT_MODES,
    name: str | None = None,
    x64: bool = False,
    matmul_precision: str | None = None,
    whole_model: bool = True,
    guides: bool = True,
    timeout: float = TIMEOUT,
    dtype: str | torch.dtype | None = None,
    probe: bool = False,
    full_size: bool = False,
    cache: bool = True,
) -> Run:
    """Check every call of `module(*args, **kwargs)` on one backend or several.

    The module and its inputs must be on the CPU. They are traced in a copy of this process, so
    nothing about them changes. Bad input or a missing backend raises OpcovError.
    """
    try:
        model = as_model(module, args, kwargs)
    except OpcovError as error:
        raise OpcovError(f"opcov.check takes a module and its inputs: {error}.") from None
    scope = Scope(
        modes=parse_modes(_several(mode)),
        settings=Settings(x64, matmul_precision),
        whole_model=whole_model,
        dtype=parse_dtype(dtype),
        probe=probe,
        full_size=full_size,
    )
    target = Target(name or type(module).__name__, InMemory.name)
    backends = resolve_backends(_several(backend))
    resources = Resources(timeout=timeout, cache=cache)
    run, _ = run_check(
        [target],
        backends,
        scope,
        resources,
        Sources(),
        guides=guides,
        make_tracer=lambda: Tracer(model=model),
    )
    return Run(run)


def _several(value: str | Sequence[str]) -> list[str]:
    return [value] if isinstance(value, str) else list(value)
