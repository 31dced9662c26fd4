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
from opcov.records.jobs import SHARED_CODE, Code, Survey, SurveyJob
from opcov.worker.backend import Backend

_LIBRARIES = re.compile(r"jax|xla|tpu|torch|numpy|scipy|dtypes|flax|nvidia|triton|opt.einsum", re.I)
_VARIABLES = re.compile(
    r"(XLA|JAX|PJRT|LIBTPU|TPU|TORCH|PYTORCH|PT_XLA|TF|ATEN|MKL|ONEDNN|DNNL|CUDA|CUBLAS|NVIDIA)"
)
# Names of cache folders, and what torch itself sets for each process.
_IRRELEVANT = re.compile(r".*(CACHE_DIR|CACHE_PATH|_HOME)")
# No verdict depends on these parts of opcov. Every other file counts as the judge.
_DOWNSTREAM = ("cli", "fixing", "gating", "reports", "results", "tracers")


def run_survey(backend: Backend, job: SurveyJob) -> Survey | None:
    return survey(backend.adapter, backend.adapter.code())


def survey(adapter: Adapter, code: Code | None) -> Survey | None:
    if code is None:
        return None
    own = Path(opcov.__file__).parent
    judge = [file for file in files_of(opcov) if file.relative_to(own).parts[0] not in _DOWNSTREAM]
    plugged = (type(adapter).__module__, *adapter.settings.imports)
    packages = [sys.modules[name.partition(".")[0]] for name in plugged]
    imported = [digest_files(files_of(package)) for package in packages if package is not opcov]
    metadata = [found.metadata for found in importlib.metadata.distributions()]
    everything = sorted((found["Name"] or "", found["Version"] or "") for found in metadata)
    installed = [pair for pair in everything if _LIBRARIES.search(pair[0])]
    libraries = [(each.__name__, each.__version__) for each in adapter.libraries]
    variables = sorted(
        pair
        for pair in os.environ.items()
        if _VARIABLES.match(pair[0]) and not _IRRELEVANT.match(pair[0])
    )
    machine = (platform.machine(), torch.backends.cpu.get_cpu_capability(), adapter.hardware())
    settings = (adapter.name, adapter.settings, adapter.effective_settings())
    build = (sys.version_info[:2], torch.version.git_version, libraries)
    own_code = digest_files(judge)
    shared = digest(own_code, imported, build, settings)
    key = digest(shared, code.core, installed, variables, machine)
    unimported = [file for package in (adapter.package, *packages) for file in files_of(package)]
    parts = {
        "opcov": digest(own_code, imported),
        "the installed libraries": digest(build, installed),
        "the settings": digest(settings),
        "the environment's variables": digest(variables),
        "the machine": digest(machine),
        **{f"shared code in {file}": share for file, share in code.files.items()},
        SHARED_CODE: code.core,
    }
    paths = _paths([*judge, *unimported])
    return Survey(key, digest(shared, code.whole), code, paths, parts, digest(everything))


def _paths(files: list[Path]) -> tuple[bytes, ...]:
    """Whatever this process has read its code from, and the folders where more could appear."""
    modules = (
        getattr(module, "__dict__", {}).get("__file__") for module in [*sys.modules.values()]
    )
    found = {*map(str, files), *(file for file in modules if isinstance(file, str))}
    hooks = (str(file) for folder in sys.path for file in Path(folder).glob("*.pth"))
    paths = {*found, *map(os.path.dirname, found), *sys.path, *hooks, sys.executable}
    # torch writes a module of its own there each time that it is imported.
    scratch = os.environ.get("OPCOV_SCRATCH", "\0")
    return tuple(sorted(os.fsencode(path) for path in paths if not path.startswith(scratch)))
