"""What the user asked for, apart from targets and backends."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import psutil

from opcov.errors import OpcovError, suggestion
from opcov.records import MODES, Settings

MATMUL_PRECISIONS = ("default", "high", "highest")
TIMEOUT = 120.0
TRACE_TIMEOUT = 900.0
_BYTES_PER_WORKER = 4 << 30


@dataclass(frozen=True)
class Options:
    modes: tuple[str, ...] = MODES
    settings: Settings = field(default_factory=Settings)
    whole_model: bool = True
    guides: bool = True
    weights: Mapping[str, float] = field(default_factory=dict)
    pretrained: bool = False
    workers: int | None = None
    timeout: float = TIMEOUT
    trace_timeout: float = TRACE_TIMEOUT
    memory_gib: float | None = None

    def __post_init__(self) -> None:
        precision = self.settings.matmul_precision
        if precision not in (None, *MATMUL_PRECISIONS):
            choices = ", ".join(MATMUL_PRECISIONS)
            raise OpcovError(f"Unknown matmul precision {precision!r}. Choose from {choices}.")
        for name in ("workers", "timeout", "trace_timeout", "memory_gib"):
            if (value := getattr(self, name)) is not None and not 0 < value < float("inf"):
                option = name.removesuffix("_gib").replace("_", " ")
                raise OpcovError(f"The {option} option must be above zero, not {value:g}.")

    def worker_count(self) -> int:
        has_affinity = hasattr(os, "sched_getaffinity")
        cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
        fitting = psutil.virtual_memory().total // _BYTES_PER_WORKER
        return self.workers or max(1, min(cores, fitting))

    def memory_bytes(self, workers: int) -> int:
        """The limit for each of so many workers."""
        if self.memory_gib is not None:
            return int(self.memory_gib * 2**30)
        return int(0.8 * psutil.virtual_memory().total / workers)


def parse_modes(texts: Iterable[str]) -> tuple[str, ...]:
    """Modes in their usual order, from texts such as `export,eager`. None at all means both."""
    names = [name for text in texts for name in text.lower().replace(",", " ").split()]
    for name in names:
        if name not in MODES:
            hint = suggestion(name, MODES)
            raise OpcovError(f"Unknown mode {name!r}.{hint} Choose from {', '.join(MODES)}.")
    return tuple(mode for mode in MODES if mode in names or not names)
