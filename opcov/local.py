"""A backend's workers on this machine."""

import sys
from dataclasses import replace
from pathlib import Path

from opcov.environments import BackendSpec
from opcov.errors import OpcovError, printable
from opcov.messages import Survey, SurveyJob
from opcov.options import Options
from opcov.pool import Limits, Lost, Pool, Server
from opcov.records import BackendInfo


class LocalWorkers(Pool):
    """Starts importing the backend at once, so that this overlaps with tracing."""

    def __init__(self, spec: BackendSpec, options: Options, scratch: Path) -> None:
        count = options.worker_count()
        super().__init__(
            Server(scratch), Limits(count, options.timeout, options.memory_bytes(count))
        )
        self._is_count_given = options.workers is not None
        handler = ("opcov.worker.jobs:Checker", spec.adapter, spec.name, options.settings)
        try:
            self._server.execute(spec.python, spec.environment(), *handler)
        except OSError as error:
            self.close()
            raise OpcovError(f"Cannot run {spec.python}: {error.strerror}.") from None

    def close(self) -> None:
        self._server.close()

    def describe(self) -> BackendInfo:
        info: BackendInfo = self.greeting()
        if info.platform != "cpu" and not self._is_count_given:
            # An accelerator may admit only one process.
            self.limits = replace(self.limits, workers=1)
        return info

    def survey(self) -> Survey | None:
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
