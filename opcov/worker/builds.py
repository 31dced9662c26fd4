"""One fork server for several builds of a backend, so that torch and JAX are imported once."""

import contextlib
import importlib
import pkgutil
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch

from opcov.errors import one_line
from opcov.records.aiming import ExamineJob, On, SampleJob, VaryJob
from opcov.records.backends import BackendInfo, Settings
from opcov.records.guidance import ExplainJob
from opcov.worker.jobs import Checker


class Builds:
    """A worker imports the build that its first job names, and keeps to it."""

    def __init__(self, entry: str, name: str, settings: Settings) -> None:
        self._arguments = (entry, name, settings)
        self._checker: Checker | None = None
        self._info: BackendInfo | str = ""
        for module in pkgutil.resolve_name(entry).preloads:
            with contextlib.suppress(ImportError, RuntimeError):
                importlib.import_module(module)
        for job in (ExamineJob, ExplainJob, SampleJob, VaryJob):
            pkgutil.resolve_name(job.handler)

    def start(self) -> None:
        torch.set_num_threads(1)
        warnings.simplefilter("ignore")

    def run(self, order: On, notify: Callable[[Any], None]) -> Any:
        """With no job, the answer is how the build describes itself, or why it does not start."""
        if time.time() > order.deadline:
            return None
        if order.root is None:
            return pkgutil.resolve_name(order.job.handler)(order.job)
        if not self._info:
            self._info = self._load(order.root)
        if order.job is None or self._checker is None:
            return self._info
        return self._checker.run(order.job, notify)

    def _load(self, root: str) -> BackendInfo | str:
        sys.path[:0] = filter(None, [root])
        try:
            checker = Checker(*self._arguments)
            info = checker.start()
        except Exception as error:
            return one_line(error)
        self._checker = checker
        return info
