"""Checking a model from Python."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from opcov.errors import OpcovError
from opcov.pipeline import run_check
from opcov.records.backends import Settings
from opcov.records.modes import MODES
from opcov.records.options import TIMEOUT, Options, parse_dtype, parse_modes
from opcov.run import Run
from opcov.runtime.environments import resolve_backends
from opcov.tracers.job import Tracer
from opcov.tracers.loading.loaders import as_model
from opcov.tracers.messages import Target


def check(
    module: torch.nn.Module,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    backend: str | Sequence[str] = "torchax",
    mode: str | Sequence[str] = MODES,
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
    options = Options(
        modes=parse_modes(_several(mode)),
        settings=Settings(x64, matmul_precision),
        whole_model=whole_model,
        guides=guides,
        timeout=timeout,
        dtype=parse_dtype(dtype),
        probe=probe,
        full_size=full_size,
        cache=cache,
    )
    target = Target(name or type(module).__name__, "object")
    backends = resolve_backends(_several(backend))
    return Run(run_check([target], backends, options, lambda: Tracer(model)).document)


def _several(value: str | Sequence[str]) -> list[str]:
    return [value] if isinstance(value, str) else list(value)
