"""A worker that only runs each case on the backend, and answers with the time that this took."""

import time
from collections.abc import Callable
from typing import Any

from opcov.worker.backend import Backend
from opcov.worker.jobs import Checker
from opcov.worker.judge.reduction import reduced
from opcov.worker.trial import Trial


class Floor(Checker):
    def run(self, job: Any, notify: Callable[[Any], None]) -> float:
        if job.case.unchecked:
            return 0.0
        trial = Trial.of(reduced(job.case) or job.case)
        start = time.perf_counter()
        Backend(self.adapter).attempt(trial, trial.call.op)
        return time.perf_counter() - start
