"""What a backend's workers do with the jobs that they are sent."""

import contextlib
import importlib
import os
import pkgutil
import subprocess
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch._dynamo  # Dispatch modes import it on first use, which each worker would repeat.

from opcov.backends import interpreter_startup
from opcov.backends.base import Adapter
from opcov.calls.exporting import lighten_decomposing
from opcov.calls.heap_trimming import give_memory_back, trim_heap
from opcov.records.backends import BackendInfo, Settings
from opcov.records.guidance import ExplainJob
from opcov.records.jobs import BUDGET, CaseJob, Loaded
from opcov.records.whole_model_jobs import GraphJob
from opcov.worker import cache_key
from opcov.worker.backend import Backend
from opcov.worker.loaded_packages import Loads

# As the user set them, before a backend adds its own.
_INHERITED = dict(os.environ)
# A model of this size leaves far more free memory behind it than the next cases can use.
_LARGE_BYTES = 64 << 20


class Checker:
    def __init__(self, entry: str, name: str, settings: Settings) -> None:
        for module in settings.imports:
            importlib.import_module(module)
        self.adapter: Adapter = pkgutil.resolve_name(entry)(name, settings)
        # Once here, and not in each worker.
        if self.adapter.export_route:
            lighten_decomposing()
        for job in (CaseJob, GraphJob, ExplainJob):
            pkgutil.resolve_name(job.handler)
        if "OPCOV_PROGRAMS" in os.environ and (settings.imports or interpreter_startup.patches()):
            # A patched compiler's programs must not outlive the run.
            os.environ["OPCOV_PROGRAMS"] = os.environ["OPCOV_SCRATCH"]
        self._loads = Loads()
        cache_key.at_start[:] = [self._loads.take()]

    def start(self) -> BackendInfo:
        # There is a worker for each core, and one thread adds up in the same order everywhere.
        torch.set_num_threads(1)
        warnings.simplefilter("ignore")
        adapter = self.adapter
        # What the server has imported since, for models, is no part of the backend.
        self._unreported = [self._loads.take()]
        adapter.start()
        cache_key.at_start.append(self._loads.take())
        folder = Path(adapter.package.__file__ or "").parent
        return BackendInfo(
            name=adapter.name,
            version=str(getattr(adapter.package, "__version__", "unknown")),
            folder=str(folder),
            commit=_commit(folder),
            python=sys.executable,
            platform=adapter.platform,
            libraries={library.__name__: str(library.__version__) for library in adapter.libraries},
            settings=adapter.effective_settings() | _compiler_flags(),
            order_matters=adapter.order_matters,
        )

    def run(self, job: Any, notify: Callable[[Any], None]) -> Any:
        result = pkgutil.resolve_name(job.handler)(Backend(self.adapter, notify), job)
        if isinstance(job, GraphJob) and job.path and job.path.stat().st_size > _LARGE_BYTES:
            # A worker that holds much is replaced, and the next has to load its programs again.
            give_memory_back()
        elif isinstance(job, CaseJob) and result.size > BUDGET:
            trim_heap()
        # A worker that ran the user's code ends here, and what it found is not cached.
        if "OPCOV_DIGESTS" in os.environ and not getattr(job, "spoils_worker", False):
            notes, self._unreported = (*self._unreported, self._loads.take()), []
            for note in notes:
                if note != Loaded():
                    notify(note)
        return result


def _compiler_flags() -> dict[str, str]:
    """A lower optimization level, for one, can hide a fault."""
    names = ("XLA_FLAGS", "JAX_DISABLE_MOST_OPTIMIZATIONS", "JAX_OPTIMIZATION_LEVEL")
    return {name: _INHERITED[name] for name in names if _INHERITED.get(name)}


def _commit(folder: Path) -> str | None:
    """The commit of a backend that runs from a checkout, not from an environment inside one."""

    def git(*arguments: str) -> str:
        command = ["git", "-C", str(folder), *arguments]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()

    with contextlib.suppress(OSError, subprocess.CalledProcessError):
        if git("ls-files", "__init__.py"):
            edited = git("--no-optional-locks", "status", "--porcelain", ".")
            return git("rev-parse", "--short=12", "HEAD") + ("+edits" if edited else "")
    return None
