"""One fork server for several builds of a backend, so that torch and JAX are imported once."""

import contextlib
import importlib.util
import os
import pkgutil
import sys
import time
import traceback
import warnings
from collections.abc import Callable
from typing import Any

import torch

from opcov.backends.registry import describe
from opcov.errors import one_line
from opcov.records.backends import BackendInfo, Settings
from opcov.records.gate import ExamineJob, Line, OnBuild, SampleJob, Started, StartJob, VaryJob
from opcov.records.guidance import ExplainJob
from opcov.worker.gate.coverage import watching
from opcov.worker.jobs import Checker


class Builds:
    """A worker imports the build that its first job names, and keeps to it."""

    def __init__(self, entry: str, name: str, settings: Settings) -> None:
        self._arguments = (entry, name, settings)
        self._checker: Checker | None = None
        self._info: BackendInfo | Exception | None = None
        # A plug-in's adapter may be part of the build, which is not yet known.
        for module in pkgutil.resolve_name(entry).preloads if entry.startswith("opcov.") else ():
            with contextlib.suppress(ImportError, RuntimeError):
                importlib.import_module(module)
        for job in (ExamineJob, ExplainJob, SampleJob, VaryJob):
            pkgutil.resolve_name(job.handler)

    def start(self) -> None:
        torch.set_num_threads(1)
        warnings.simplefilter("ignore")

    def run(self, order: OnBuild, notify: Callable[[Any], None]) -> Any:
        """With no job, the answer is how the build describes itself, or why it does not start."""
        if time.time() > order.deadline:
            return None
        if order.root is None:
            return pkgutil.resolve_name(order.job.handler)(order.job)
        if isinstance(order.job, StartJob):
            return self._start(order.root, order.job)
        self._load(order.root)
        if isinstance(self._info, Exception):
            return one_line(self._info)
        return self._checker.run(order.job, notify) if self._checker and order.job else self._info

    def _start(self, root: str, job: StartJob) -> Started:
        errors: dict[str, BaseException] = {}
        folder = root or _installed(describe(self._arguments[1]).package)
        with watching(folder, job.watched) as executed:
            self._load(root)
            if isinstance(self._info, Exception):
                errors[""] = self._info
            for name in () if errors else job.modules:
                try:
                    importlib.import_module(name)
                except (Exception, SystemExit) as error:
                    errors[name] = error
        return Started(
            {name: one_line(error) for name, error in errors.items()},
            {name: _places(error, folder) for name, error in errors.items()},
            tuple(sorted(executed)),
        )

    def _load(self, root: str) -> None:
        if self._info is not None:
            return
        sys.path[:0] = filter(None, [root])
        try:
            checker = Checker(*self._arguments)
            self._info = checker.start()
            for name in (each.name for each in pkgutil.iter_modules([root] if root else [])):
                file = getattr(sys.modules.get(name), "__file__", None) or root
                if not file.startswith(root):
                    raise ImportError(f"an import hook leads to {os.path.dirname(file)} instead")
        except Exception as error:
            self._info = error
        else:
            self._checker = checker


def _installed(name: str) -> str:
    """The folder that holds a backend's package."""
    spec = importlib.util.find_spec(name) if name.isidentifier() else None
    return os.path.dirname(os.path.dirname(spec.origin)) if spec and spec.origin else ""


def _places(error: BaseException, folder: str) -> tuple[Line, ...]:
    frames = reversed(traceback.extract_tb(error.__traceback__))
    own = (frame for frame in frames if frame.filename.startswith(os.path.join(folder, "")))
    return tuple((os.path.relpath(frame.filename, folder), frame.lineno or 0) for frame in own)
