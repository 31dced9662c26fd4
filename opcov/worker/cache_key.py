"""Everything beside a case that its verdict rests on, as digests for the cache."""

import importlib.metadata
import os
import pkgutil
import platform
import re
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import torch

from opcov.backends import interpreter_startup, package_digests
from opcov.backends.base import Adapter
from opcov.backends.fingerprint import digest
from opcov.backends.registry import DEVICE_PREFIX, describe
from opcov.records.jobs import SHARED_CODE, Code, Loaded, Survey, SurveyJob
from opcov.worker.backend import Backend
from opcov.worker.source_digests import judge

# Installing one of these can add a platform or a kernel, though nothing has imported it yet.
_PLUG_INS = re.compile(r"jax|xla|tpu|torch|numpy|scipy|dtypes|flax|nvidia|triton|opt.einsum", re.I)
# What this worker had loaded once its backend had started.
at_start: list[Loaded] = []


def run_survey(backend: Backend, job: SurveyJob) -> Survey | None:
    return survey(backend.adapter, backend.adapter.code())


def survey(adapter: Adapter, code: Code | None) -> Survey | None:
    if code is None:
        return None
    package = os.path.dirname(adapter.package.__file__ or "")
    read = _read({root for loaded in at_start for root in loaded.roots}, adapter.platform == "cpu")
    files = defaultdict(list)
    for root, found in read.items():
        # `code` tells the lowerings of a Python backend apart.
        is_in_code = root == package and describe(adapter.name).is_python
        files[os.path.basename(root)].append(found.stale_bytecode if is_in_code else found.digest)
    own = judge(os.environ.get("OPCOV_DIGESTS"))
    metadata = [found.metadata for found in importlib.metadata.distributions()]
    everything = sorted({(found["Name"] or "", found["Version"] or "") for found in metadata})
    libraries = [(each.__name__, each.__version__) for each in adapter.libraries]
    versions = (sys.version_info[:2], torch.version.git_version, libraries)
    settings = (adapter.name, adapter.settings, adapter.effective_settings())
    machine = (platform.machine(), torch.backends.cpu.get_cpu_capability(), adapter.hardware())
    parts = {
        "opcov": own.digest,
        "the installed libraries": digest(
            versions, [p for p in everything if _PLUG_INS.search(p[0])]
        ),
        **{f"the files of {name}": digest(sorted(each)) for name, each in sorted(files.items())},
        "the settings": digest(settings),
        "the environment's variables": digest(interpreter_startup.variables(read.values())),
        "the machine": digest(machine),
        SHARED_CODE: code.core,
    }
    everywhere = {"opcov": own, **read}
    paths = {*interpreter_startup.paths(), *map(os.path.dirname, read)}
    paths.update(path for found in everywhere.values() for path in found.paths)
    began = package_digests.started_ns()
    changed = [name for name, found in everywhere.items() if found.changed_ns >= began]
    return Survey(
        key=digest(parts),
        build=digest(own.digest, versions, settings, code.whole),
        code=code,
        paths=tuple(sorted(os.fsencode(path) for path in paths if not _is_scratch(path))),
        parts=parts | {f"shared code in {file}": share for file, share in code.files.items()},
        packages=digest(everything, _importable()),
        doubt=_doubt(adapter) or next((f"{name} changed during the run" for name in changed), None),
    )


def _read(roots: set[str], on_cpu: bool) -> dict[str, package_digests.Contents]:
    memory, ordered = os.environ.get("OPCOV_DIGESTS"), sorted(roots)
    with ThreadPoolExecutor(2) as pool:
        found = pool.map(lambda root: package_digests.read(root, memory, on_cpu), ordered)
        return dict(zip(ordered, found, strict=True))


def _doubt(adapter: Adapter) -> str | None:
    """Why digests may not cover what the backend does."""
    # An accelerator's installed package is the backend itself. Any other import is a patch.
    is_accelerator = adapter.name.startswith(DEVICE_PREFIX) and adapter.platform != "cpu"
    for name in adapter.settings.imports:
        roots = package_digests.locate(name.partition(".")[0])
        if not (is_accelerator and all(map(package_digests.is_installed, roots))):
            return f"--import {name} may patch the backend in ways that opcov cannot follow"
    for path in interpreter_startup.patches():
        return f"{path} runs at start-up, and may patch the backend"
    return None


def _importable() -> list[tuple[str, list[str]]]:
    """Where each name leads, since a package may come to hide another."""
    folders = (folder for folder in sys.path if not _is_scratch(folder))
    return [(each, [module.name for module in pkgutil.iter_modules([each])]) for each in folders]


def _is_scratch(path: str) -> bool:
    return path.startswith(os.environ.get("OPCOV_SCRATCH", "\0"))
