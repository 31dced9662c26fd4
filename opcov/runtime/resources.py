"""How much of the machine a run may use."""

import os
from dataclasses import dataclass

import psutil

from opcov.records.options import TIMEOUT, TRACE_TIMEOUT, require_positive
from opcov.runtime import cgroups

_BYTES_PER_WORKER = 4 << 30


@dataclass(frozen=True)
class Resources:
    workers: int | None = None
    timeout: float = TIMEOUT
    trace_timeout: float = TRACE_TIMEOUT
    memory: float | None = None
    cache: bool = True
    scheduler: str | None = None

    def __post_init__(self) -> None:
        for name in ("workers", "timeout", "trace_timeout", "memory"):
            require_positive(name, getattr(self, name))

    def worker_count(self) -> int:
        has_affinity = hasattr(os, "sched_getaffinity")
        cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
        fitting = _total_memory() // _BYTES_PER_WORKER
        return self.workers or max(1, min(cores, fitting, *cgroups.core_limits()))

    def memory_bytes(self, workers: int) -> int:
        """The limit for each of so many workers."""
        if self.memory is not None:
            return int(self.memory * 2**30)
        return int(0.8 * _total_memory() / workers)

    def memory_for_a_model(self) -> int:
        """What its check can count on, however many other models there are."""
        return self.memory_bytes(self.worker_count())


def _total_memory() -> int:
    """The machine's memory, or the share of it that a container or a batch job has."""
    return min([psutil.virtual_memory().total, *cgroups.memory_limits()])
