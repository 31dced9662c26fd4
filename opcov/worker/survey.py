"""Everything beside a case that its verdict rests on, as digests for the cache."""

import importlib.metadata
import os
import platform
import re
import sys
from pathlib import Path

import torch

import opcov
from opcov.backends.base import Adapter
from opcov.backends.fingerprint import digest, digest_files, files_of
from opcov.messages import Code, Survey

_LIBRARIES = re.compile(r"jax|xla|tpu|torch|numpy|scipy|dtypes|flax|nvidia|triton|opt.einsum", re.I)
_VARIABLES = re.compile(
    r"(XLA|JAX|PJRT|LIBTPU|TPU|TORCH|PYTORCH|PT_XLA|TF|ATEN|MKL|ONEDNN|DNNL|CUDA|CUBLAS|NVIDIA)"
)
# Names of cache folders, and what torch itself sets for each process.
_IRRELEVANT = re.compile(r".*(CACHE_DIR|CACHE_PATH|_HOME)")


def survey(adapter: Adapter, code: Code | None) -> Survey | None:
    if code is None:
        return None
    own = Path(opcov.__file__).parent
    judge = [own / "records.py", own / "names.py", own / "checking.py", own / "explaining.py"]
    for folder in ("backends", "calls", "worker"):
        judge += sorted(path for path in (own / folder).iterdir() if path.is_file())
    plugged = (type(adapter).__module__, *adapter.settings.imports)
    packages = [sys.modules[name.partition(".")[0]] for name in plugged]
    imported = [digest_files(files_of(package)) for package in packages if package is not opcov]
    installed = sorted(
        (name, found.version)
        for found in importlib.metadata.distributions()
        if _LIBRARIES.search(name := found.name or "")
    )
    libraries = [(each.__name__, each.__version__) for each in adapter.libraries]
    variables = sorted(
        pair
        for pair in os.environ.items()
        if _VARIABLES.match(pair[0]) and not _IRRELEVANT.match(pair[0])
    )
    machine = (platform.machine(), torch.backends.cpu.get_cpu_capability(), adapter.hardware())
    settings = (adapter.name, adapter.settings, adapter.effective_settings())
    build = (sys.version_info[:2], torch.version.git_version, libraries)
    shared = digest(digest_files(judge), imported, build, settings)
    return Survey(
        digest(shared, code.core, installed, variables, machine), digest(shared, code.whole), code
    )
