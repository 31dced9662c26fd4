"""What a backend's workers do with the jobs that they are sent."""

import contextlib
import importlib
import os
import subprocess
import sys
import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch._dynamo  # Dispatch modes import it on first use, which each worker would repeat.

from opcov.backends.base import Adapter
from opcov.calls.graph import Graph
from opcov.records.backends import BackendInfo, Settings
from opcov.records.jobs import (
    CaseJob,
    ExplainJob,
    GraphJob,
    ProbeJob,
    RemedyJob,
    ReproJob,
    SurveyJob,
    TableJob,
)
from opcov.worker.backend import Backend
from opcov.worker.explain.probes import neighbours
from opcov.worker.explain.remedies import find_remedy
from opcov.worker.explain.search import explain, run_script
from opcov.worker.judge.verdicts import check_case
from opcov.worker.replay.check import check_whole_model
from opcov.worker.survey import survey
from opcov.worker.table import table

# As the user set them, before a backend adds its own.
_INHERITED = dict(os.environ)


class Checker:
    def __init__(self, entry: str, name: str, settings: Settings) -> None:
        for module in settings.imports:
            importlib.import_module(module)
        module, _, adapter_class = entry.partition(":")
        self.adapter: Adapter = getattr(importlib.import_module(module), adapter_class)(
            name, settings
        )

    def start(self) -> BackendInfo:
        # There is a worker for each core, and one thread adds up in the same order everywhere.
        torch.set_num_threads(1)
        warnings.simplefilter("ignore")
        adapter = self.adapter
        adapter.start()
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

    def run(self, job: object, notify: Callable[[Any], None]) -> Any:
        backend = Backend(self.adapter, notify)
        match job:
            case CaseJob():
                self.adapter.take_lookups()
                verdict = check_case(
                    backend, job.case, job.after_crash, job.full_size, job.budget, job.before
                )
                return replace(verdict, asked=self.adapter.take_lookups())
            case ProbeJob():
                return neighbours(job.case)
            case SurveyJob():
                return survey(self.adapter, self.adapter.code())
            case TableJob():
                return table(self.adapter, job.ops)
            case GraphJob():
                return check_whole_model(backend, Graph.load(job.path), job)
            case ExplainJob():
                return explain(backend, job, notify)
            case ReproJob():
                return run_script(job.script)
            case RemedyJob():
                return find_remedy(backend, job, notify)
        raise TypeError(job)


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
