"""Work that JAX repeats for every small program, and that has no bearing on what it computes."""

import contextlib
import importlib
import itertools
import os
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from opcov.backends import fingerprint, package_digests
from opcov.backends.jax_speed import dispatch

# A context keeps the types and constants of every program that was built in it.
_PROGRAMS_PER_CONTEXT = 100
_SLOW_SECONDS = 0.1
# The releases of JAX whose private code the patch below was tested on.
_KNOWN = ("0.4.35", "0.10.")
# The one whose results were compared, bit for bit, with those of shared programs.
_COMPARED = "0.10.2"


def lighten_compilation() -> None:
    # Only a profiler reads these.
    jax.config.update("jax_traceback_in_locations_limit", 0)
    # Each core has a worker, so handing a program to another thread only delays it.
    if jax.__version__.startswith(_KNOWN):
        jax.config.update("jax_cpu_enable_async_dispatch", False)
    # Some lowerings compile the same slow program on every call, and workers share others.
    # Two builds, and two edits of one lowering, share most of even their smallest programs.
    kept = os.environ.get("OPCOV_PROGRAMS")
    folder = (kept and _for_this_compiler(kept)) or os.environ.get("OPCOV_SCRATCH")
    if folder and not jax.config.jax_compilation_cache_dir:
        jax.config.update("jax_compilation_cache_dir", os.path.join(folder, "jax"))
        least = 0 if kept else _SLOW_SECONDS
        jax.config.update("jax_persistent_cache_min_compile_time_secs", least)
    # Loading MLIR's dialects into a new context is a third of the cost of a small program.
    mlir: Any = importlib.import_module("jax._src.interpreters.mlir")
    make = getattr(mlir, "make_ir_context", None)
    if make and jax.__version__.startswith(_KNOWN) and not os.environ.get("OPCOV_NO_JAX_PATCH"):
        contexts = (each for _ in itertools.count() for each in [make()] * _PROGRAMS_PER_CONTEXT)
        mlir.make_ir_context = contexts.__next__


def share_programs() -> bool:
    """False where the compiler itself may be what is tested: on an accelerator, or in a build."""
    if os.environ.get("OPCOV_NO_JAX_PATCH") or [d.platform for d in jax.devices()] != ["cpu"]:
        return False
    packages = (jax, importlib.import_module("jaxlib"))
    if all(p.__version__ == _COMPARED and package_digests.is_as_shipped(p) for p in packages):
        dispatch.install()
        return True
    return False


def _for_this_compiler(parent: str) -> str | None:
    """JAX knows its compiler by version, so an edited one would be handed another's programs."""
    if not (memory := os.environ.get("OPCOV_DIGESTS")):
        return None
    names, on_cpu = ("jax", "jaxlib", "jax_plugins", "libtpu"), jax.default_backend() == "cpu"
    read = [
        package_digests.read(root, memory, on_cpu)
        for name in names
        for root in package_digests.locate(name)
    ]
    if any(found.changed_ns >= package_digests.started_ns() for found in read):
        return None
    return os.path.join(parent, fingerprint.digest([found.digest for found in read]))


@contextlib.contextmanager
def placing_without_compiling() -> Iterator[None]:
    """`jnp.asarray` compiles a program that does nothing for each new shape of NumPy array."""
    original = jax.numpy.asarray

    def asarray(values: Any, *args: Any, **kwargs: Any) -> Any:
        is_plain = type(values) is np.ndarray and not (args or kwargs)
        return jax.device_put(values) if is_plain else original(values, *args, **kwargs)

    jax.numpy.asarray = asarray
    try:
        yield
    finally:
        jax.numpy.asarray = original
