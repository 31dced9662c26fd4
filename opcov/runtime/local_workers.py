"""A backend's workers on this machine."""

import os
import sys
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from opcov.backends.registry import describe
from opcov.cache.backend_description import VOLATILE, Memo
from opcov.cache.compiled_programs import programs_folder
from opcov.errors import OpcovError, printable
from opcov.formats.files import digests_folder
from opcov.records.backends import BackendInfo
from opcov.records.jobs import Later, Loaded, Survey, SurveyJob
from opcov.records.options import Scope
from opcov.runtime.environments import BackendSpec
from opcov.runtime.resources import Resources
from opcov.runtime.worker_pool import Done, Limits, Lost, Pool, Server, Worker

# These take turns: one gives the device up before another starts a worker.
_on_accelerators: set["DevicePool"] = set()


def _asked_platform(backend: str) -> tuple[str, str] | None:
    """The variable that chooses a platform, and its first choice."""
    names = (name for name in describe(backend).platform_variables if os.environ.get(name))
    return next(((name, os.environ[name].partition(",")[0].strip()) for name in names), None)


def _platform(name: str) -> str:
    return "gpu" if name.lower() in ("cuda", "rocm") else name.lower()


def worker_variables(spec: BackendSpec, scratch: Path, is_cached: bool) -> dict[str, str]:
    """What a backend's server needs beside the user's own variables."""
    # Workers are killed, so they cannot remove their own temporary files.
    variables = spec.environment() | dict.fromkeys(("TMPDIR", "OPCOV_SCRATCH"), str(scratch))
    if is_cached:
        variables["OPCOV_PROGRAMS"] = str(programs_folder())
        variables["OPCOV_DIGESTS"] = digests_folder()
        variables["OPCOV_STARTED"] = str(time.time_ns())
    return variables


def trusted(survey: Survey | None) -> Survey | None:
    """The survey, unless it has a doubt, which the user is then told."""
    if survey and survey.doubt:
        _going_without_cache(survey.doubt)
        return None
    return survey


def _going_without_cache(why: str) -> None:
    print(printable(f"opcov: going on without the cache: {why}"), file=sys.stderr)


class DevicePool(Pool):
    """Workers that may turn out to run on an accelerator."""

    def __init__(self, server: Server, resources: Resources) -> None:
        count = resources.worker_count()
        super().__init__(server, Limits(count, resources.timeout, resources.memory_bytes(count)))
        self._resources = resources
        self.later = Later(time.time_ns())

    def run(
        self,
        batches: Iterable[Sequence[Any]],
        single_use: bool = False,
        tag: Callable[[Any], Hashable] | None = None,
        later: list[Any] | None = None,
    ) -> Iterator[Done]:
        """Takes in what a job loaded before handing on its result, which may be cached."""
        for done in super().run(batches, single_use, tag, later):
            for note in (note for note in done.notes if isinstance(note, Loaded)):
                self.later.roots.update(note.roots)
                if note.doubt and not self.later.is_in_doubt:
                    self.later.is_in_doubt = True
                    _going_without_cache(note.doubt)
            yield replace(done, notes=[n for n in done.notes if not isinstance(n, Loaded)])

    def runs_on(self, backend: str, platform: str) -> None:
        asked = _asked_platform(backend)
        if asked and _platform(platform) != _platform(asked[1]):
            raise OpcovError(
                f"{backend} runs on {platform}, and {asked[0]} asks for {asked[1]}. "
                f"Install its support for that platform, or unset {asked[0]}."
            )
        if platform != "cpu":
            _on_accelerators.add(self)
            # An accelerator may admit only one process, and each restart has to open it again.
            count = self._resources.workers or 1
            memory = self._resources.memory_bytes(count)
            self.limits = replace(
                self.limits, workers=count, memory_bytes=memory, recycle_bytes=memory
            )

    def leave_device(self) -> None:
        _on_accelerators.discard(self)

    def _spawn(self) -> Worker:
        for other in _on_accelerators - {self}:
            other.retire_idle()
        return super()._spawn()


class LocalWorkers(DevicePool):
    """Starts importing the backend at once, so that this overlaps with tracing."""

    def __init__(
        self, spec: BackendSpec, scope: Scope, resources: Resources, scratch: Path
    ) -> None:
        super().__init__(Server(scratch), resources)
        is_cached = resources.cache and not resources.scheduler
        self._memo = Memo(spec.python, f"{spec.adapter} {spec.name}", scope, is_cached)
        # What an earlier run found, until a worker has to start and can be asked.
        self._known = self._memo.recall()
        self._name = spec.name
        self._is_cached = resources.cache
        handler = ("opcov.worker.jobs:Checker", spec.adapter, spec.name, scope.settings)
        try:
            variables = worker_variables(spec, scratch, resources.cache)
            # The memo does not go by these, so nothing that it vouches for may.
            variables |= dict.fromkeys(VOLATILE, "")
            self._server.execute(spec.python, variables, *handler)
        except OSError as error:
            self.close()
            raise OpcovError(f"Cannot run {spec.python}: {error.strerror}.") from None

    def close(self) -> None:
        self.leave_device()
        self._memo.close()
        self._server.close()

    def run(
        self,
        batches: Iterable[Sequence[Any]],
        single_use: bool = False,
        tag: Callable[[Any], Hashable] | None = None,
        later: list[Any] | None = None,
    ) -> Iterator[Done]:
        batches = list(filter(None, batches))
        if batches or later:
            self._confirm()
        return super().run(batches, single_use, tag, later)

    def preload(self, modules: Iterable[str]) -> None:
        # A library may open an accelerator as it is imported, and no fork could use it after that.
        if (self._known or self._idle) and self.describe().platform == "cpu":
            if self._is_cached:
                # The survey is of the backend alone, whichever models a run has.
                self._confirm()
                _ = self.surveyed
            self.retire_idle()
            self._server.preload(modules)

    def describe(self) -> BackendInfo:
        if self._known:
            return self._known[0]
        info: BackendInfo = self.greeting()
        self.runs_on(self._name, info.platform)
        return info

    def survey(self) -> Survey | None:
        found = trusted(self._known[1] if self._known else self.surveyed)
        if found and not self._known:
            self._memo.keep(self.describe(), found)
        return found and replace(found, later=self.later)

    def _confirm(self) -> None:
        """Ask a worker what the memo had said for it."""
        known, self._known = self._known, None
        if known and known != (self.describe(), self.surveyed):
            self._memo.forget()
            raise OpcovError(f"{self._name} changed while it started. Run the command again.")

    @cached_property
    def surveyed(self) -> Survey | None:
        """What a worker says, with any doubt that it has."""
        # The limit for one call says nothing about how long reading the backend may take.
        limits, self.limits = (
            self.limits,
            replace(self.limits, seconds=max(self.limits.seconds, 120)),
        )
        (done,) = self.run([[SurveyJob()]])
        self.limits = limits
        if isinstance(done.result, Lost):
            _going_without_cache(done.result.text)
            return None
        return done.result
