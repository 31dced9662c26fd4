"""Checking a model, or a block of code, from Python."""

import contextlib
import pickle
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from opcov.backends.registry import BUILT_IN, DEFAULT_BACKEND, default_modes
from opcov.errors import OpcovError, one_line
from opcov.formats.files import scratch_folder
from opcov.pipeline import run_check
from opcov.records.backends import Settings
from opcov.records.modes import parse_modes, program_modes
from opcov.records.options import TIMEOUT, Scope, Sources, parse_dtype
from opcov.run import Run
from opcov.runtime.environments import resolve_backends
from opcov.runtime.resources import Resources
from opcov.tracers.job import Tracer
from opcov.tracers.loading.loaders import as_model, on_the_cpu
from opcov.tracers.loading.pickled_models import pack, without_modes
from opcov.tracers.messages import Target
from opcov.tracers.programs.recorder import ProgramRecorder
from opcov.tracers.programs.to_recordings import Captured
from opcov.tracers.target_kinds import Block, InMemory


def check(
    module: torch.nn.Module,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    backend: str | Sequence[str] = DEFAULT_BACKEND,
    mode: str | Sequence[str] | None = None,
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
    dynamic_shapes: Any = None,
) -> Run:
    """Check `module(*args, **kwargs)`, call by call and live, on one backend or several.

    The module and its inputs must be on the CPU. Other processes work on copies, so nothing about
    them changes. `dynamic_shapes` is `torch.export`'s, for a converter.
    Bad input or a missing backend raises OpcovError.
    """
    try:
        model = as_model(module, args, kwargs, dynamic_shapes)
    except OpcovError as error:
        raise OpcovError(f"opcov.check takes a module and its inputs: {error}.") from None
    name = name or type(module).__name__
    with without_modes():
        on_the_cpu(model, name)
    mode = mode or default_modes(_several(backend))
    scope = _scope(mode, Settings(x64, matmul_precision), dtype, whole_model, probe, full_size)
    backends, resources = (
        resolve_backends(_several(backend)),
        Resources(timeout=timeout, cache=cache),
    )
    with scratch_folder() as scratch:
        # A copy of this process knows all that this one does, such as its custom ops.
        make_tracer = (lambda: Tracer(model=model)) if _is_safe_to_fork() else None
        target = Target(name, InMemory.name, str(scratch / "module.pt"))
        try:
            with open(target.location, "wb") as file:
                pack(model, file)
        except OpcovError as error:
            if make_tracer is None:
                raise OpcovError(
                    f"{name} cannot leave this process: {error}. Check it before importing a "
                    "backend or JAX, or from a file whose build() returns it."
                ) from None
            target = replace(target, location="", if_absent=str(error))
        run, _ = run_check(
            [target], backends, scope, resources, Sources(), guides=guides, make_tracer=make_tracer
        )
    return Run(run)


class Recording:
    """The torch calls that a `with opcov.record()` block made."""

    def __init__(self, captured: Captured) -> None:
        self._captured = captured

    def check(
        self,
        *,
        backend: str | Sequence[str] = DEFAULT_BACKEND,
        mode: str | Sequence[str] | None = None,
        name: str = "recording",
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
        """As `opcov.check`. The modes are `eager`, and `train` if the block called `backward`."""
        mode = mode or program_modes(trains=bool(self._captured.losses))
        scope = _scope(mode, Settings(x64, matmul_precision), dtype, whole_model, probe, full_size)
        backends, resources = (
            resolve_backends(_several(backend)),
            Resources(timeout=timeout, cache=cache),
        )
        with scratch_folder() as scratch:
            target = Target(name, Block.name, str(scratch / "block.pickle"))
            with open(target.location, "wb") as file, without_modes():
                pickle.dump(self._captured, file)
            return Run(run_check([target], backends, scope, resources, Sources(), guides=guides)[0])


@contextlib.contextmanager
def record() -> Iterator[Recording]:
    """Record the forward, backward and optimizer calls of a block that runs on the CPU."""
    recorder = ProgramRecorder()
    # Each recorded call gets a seed of its own, which must not outlast the block.
    with without_modes(), torch.random.fork_rng(devices=()), recorder.watching():
        try:
            yield Recording(recorder.captured)
        except Exception as error:
            recorder.captured.ending = f"the rest of the block, which raised {one_line(error)}"
            raise


def _scope(
    mode: str | Sequence[str],
    settings: Settings,
    dtype: object,
    whole_model: bool,
    probe: bool,
    full_size: bool,
) -> Scope:
    modes = parse_modes(_several(mode))
    return Scope(
        modes,
        settings,
        parse_dtype(dtype),
        full_size=full_size,
        probe=probe,
        whole_model=whole_model,
    )


def _is_safe_to_fork() -> bool:
    """The threads of these libraries hold locks that nothing would release in a copy."""
    return not (sys.modules.keys() & {"jax", *BUILT_IN} or torch.cuda.is_initialized())


def _several(value: str | Sequence[str]) -> list[str]:
    return [value] if isinstance(value, str) else list(value)
