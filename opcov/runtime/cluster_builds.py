"""Holding a cluster's nodes to the build that the user has chosen on the client.

Dask's workers inherit nothing from the client, so each would test whatever it has installed.
"""

import platform
import re
import sys
from collections.abc import Mapping
from contextlib import closing

from opcov.backends import interpreter_startup
from opcov.backends.registry import BUILT_IN, describe, installed
from opcov.errors import OpcovError
from opcov.formats.files import find_python, scratch_folder
from opcov.records.backends import Settings
from opcov.records.jobs import Source, SourcesJob
from opcov.runtime.environments import find_interpreter
from opcov.runtime.worker_pool import Limits, Lost, Pool, Server, StartError

# Those that set a backend up. Others describe the machine, such as which GPUs it has.
_SETTINGS = re.compile(
    r"(XLA|JAX|FLAX|PJRT|LIBTPU|PT_XLA|ATEN|ONEDNN|DNNL|NVIDIA_TF32|PYTORCH(?!_(BUILD_)?VERSION)"
    r"|TORCH(AX|DYNAMO|INDUCTOR)?(?!_CUDA_ARCH|_NVCC))_"
)
# The compiled module that lies beside a backend's package.
_BINARIES = {"torch_xla": ("_XLAC",)}


def variables() -> dict[str, str]:
    return {name: value for name, value in interpreter_startup.variables() if _SETTINGS.match(name)}


def sources(backend: str, settings: Settings) -> dict[str, Source]:
    """What a run on this machine would test. A backend that it lacks is the nodes' to choose."""
    name, at, given = backend.partition("@")
    try:
        python = find_python(given, "@") if at else find_interpreter(name)
    except OpcovError:
        python = None
    packages = (name, *_BINARIES.get(name, ())) if name in BUILT_IN else ()
    packages = describe(name).packages or packages
    if name not in BUILT_IN and (plug_in := installed().get(name)):
        packages = (re.split(r"[.:]", plug_in.adapter)[0],)
    imports = tuple(module.partition(".")[0] for module in settings.imports)
    # An interpreter that only the nodes have is named, so this machine's install is not.
    is_theirs = bool(at) and python is None
    python = python or sys.executable
    with scratch_folder() as scratch, closing(Server(scratch)) as server:
        try:
            arguments = (packages, imports, bool(at) and not is_theirs)
            server.execute(python, {}, "opcov.worker.source_digests:Chosen", *arguments)
            found: dict[str, Source] = Pool(server, Limits(1, 1, 1)).greeting()
        except (OSError, StartError) as error:
            raise OpcovError(f"Cannot ask {python} for its {name}: {error}.") from None
    return {n: s for n, s in found.items() if not (is_theirs and n in packages and not s.binaries)}


def require_variables(wanted: Mapping[str, str]) -> None:
    """Runs on a node."""
    own = variables()
    for name, value in wanted.items():
        if own.get(name) != value:
            theirs = f"{own[name]!r}" if name in own else "not set"
            raise OpcovError(
                f"{name} is {value!r} here, and {theirs} on the node {platform.node()}. Start "
                "Dask's workers with the same value, or unset it here."
            )


def require_sources(wanted: dict[str, Source], workers: Pool) -> None:
    """Runs on a node."""
    (done,) = workers.run([[SourcesJob(wanted)]])
    node = platform.node()
    if isinstance(done.result, Lost):
        raise OpcovError(f"The node {node} did not say which build it has: {done.result.text}.")
    for name, ours in wanted.items():
        theirs: Source | None = done.result.get(name)
        if _code(theirs) != _code(ours) if theirs else ours.is_needed:
            other = f"{theirs.place} (code {_code(theirs)})" if theirs else "none"
            raise OpcovError(
                f"The cluster would not test your {name}. This machine has {ours.place} (code "
                f"{_code(ours)}), and the node {node} has {other}. Install yours on the nodes, or "
                "start Dask's workers with it on their PYTHONPATH, or leave out --scheduler."
            )


def _code(source: Source) -> str:
    return source.python[:8] + source.binaries[:8]
