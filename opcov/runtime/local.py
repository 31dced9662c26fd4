"""A backend's workers on this machine."""

import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from opcov.cache.memo import Memo
from opcov.errors import OpcovError, printable
from opcov.records.backends import BackendInfo
from opcov.records.jobs import Survey, SurveyJob
from opcov.records.options import Scope
from opcov.runtime.environments import BackendSpec
from opcov.runtime.pool import Done, Limits, Lost, Pool, Server
from opcov.runtime.resources import Resources


class LocalWorkers(Pool):
    """Starts importing the backend at once, so that this overlaps with tracing."""

    def __init__(
        self, spec: BackendSpec, scope: Scope, resources: Resources, scratch: Path
    ) -> None:
        count = resources.worker_count()
        super().__init__(
            Server(scratch), Limits(count, resources.timeout, resources.memory_bytes(count))
        )
        self._is_count_given = resources.workers is not None
        is_cached = resources.cache and not resources.scheduler
        self._memo = Memo(spec.python, f"{spec.adapter} {spec.name}", scope, is_cached)
        # What an earlier run found, until a worker has to start and can be asked.
        self._known = self._memo.recall()
        self._name = spec.name
        handler = ("opcov.worker.jobs:Checker", spec.adapter, spec.name, scope.settings)
        try:
            # Workers are killed, so they cannot remove their own temporary files.
            variables = spec.environment() | dict.fromkeys(
                ("TMPDIR", "OPCOV_SCRATCH"), str(scratch)
            )
            self._server.execute(spec.python, variables, *handler)
        except OSError as error:
            self.close()
            raise OpcovError(f"Cannot run {spec.python}: {error.strerror}.") from None

    def close(self) -> None:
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
        if (batches or later) and (known := self._known):
            self._known = None
            if known != (self.describe(), self._survey()):
                self._memo.forget()
                raise OpcovError(f"{self._name} changed while it started. Run the command again.")
        return super().run(batches, single_use, tag, later)

    def describe(self) -> BackendInfo:
        if self._known:
            return self._known[0]
        info: BackendInfo = self.greeting()
        if info.platform != "cpu" and not self._is_count_given:
            # An accelerator may admit only one process.
            self.limits = replace(self.limits, workers=1)
        return info

    def survey(self) -> Survey | None:
        if self._known:
            return self._known[1]
        if found := self._survey():
            self._memo.keep(self.describe(), found)
        return found

    def _survey(self) -> Survey | None:
        # The limit for one call says nothing about how long reading the backend may take.
        limits, self.limits = (
            self.limits,
            replace(self.limits, seconds=max(self.limits.seconds, 120)),
        )
        (done,) = self.run([[SurveyJob()]])
        self.limits = limits
        if isinstance(done.result, Lost):
            print(
                printable(f"opcov: going on without the cache: {done.result.text}"), file=sys.stderr
            )
            return None
        return done.result
