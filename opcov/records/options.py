"""What the user asked for, apart from targets and backends."""

import contextlib
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from opcov.errors import OpcovError, suggestion
from opcov.records.backends import Settings
from opcov.records.modes import ALL_MODES, MODES

MATMUL_PRECISIONS = ("default", "high", "highest")
DTYPES = ("float32", "bfloat16", "float16")
_DTYPE_ALIASES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16", "half": "float16"}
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
    dtype: str | None = None
    # The most samples to take from an OpInfo entry.
    samples: int | None = None
    torchbench: Path | None = None
    torchbench_python: str | None = None
    full_size: bool = False
    probe: bool = False
    cache: bool = True
    # Globs of the ops to check. None at all means every op.
    ops: tuple[str, ...] = ()
    scheduler: str | None = None
    # The number of this shard, from 1, and how many there are.
    shard: tuple[int, int] | None = None

    def __post_init__(self) -> None:
        precision = self.settings.matmul_precision
        if precision not in (None, *MATMUL_PRECISIONS):
            choices = ", ".join(MATMUL_PRECISIONS)
            raise OpcovError(f"Unknown matmul precision {precision!r}. Choose from {choices}.")
        for name in ("workers", "timeout", "trace_timeout", "memory_gib", "samples"):
            if (value := getattr(self, name)) is not None and not 0 < value < float("inf"):
                option = name.removesuffix("_gib").replace("_", " ")
                raise OpcovError(f"The {option} option must be above zero, not {value:g}.")

    def worker_count(self) -> int:
        has_affinity = hasattr(os, "sched_getaffinity")
        cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
        fitting = _total_memory() // _BYTES_PER_WORKER
        return self.workers or max(1, min(cores, fitting))

    def memory_bytes(self, workers: int) -> int:
        """The limit for each of so many workers."""
        if self.memory_gib is not None:
            return int(self.memory_gib * 2**30)
        return int(0.8 * _total_memory() / workers)


def _total_memory() -> int:
    """The machine's memory, or a container's share of it."""
    limits = [psutil.virtual_memory().total]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup", name).read_text()))
    return min(limits)


def parse_modes(texts: Iterable[str]) -> tuple[str, ...]:
    """Modes in their usual order, from texts such as `export,eager`. None at all: the default."""
    names = [name for text in texts for name in text.lower().replace(",", " ").split()]
    for name in names:
        if name not in ALL_MODES:
            hint = suggestion(name, ALL_MODES)
            raise OpcovError(f"Unknown mode {name!r}.{hint} Choose from {', '.join(ALL_MODES)}.")
    return tuple(mode for mode in ALL_MODES if mode in (names or MODES))


def parse_dtype(value: object) -> str | None:
    """The name of a low precision, from a text or a torch.dtype. None leaves models as they are."""
    name = str(value or "float32").strip().lower().removeprefix("torch.")
    name = _DTYPE_ALIASES.get(name, name)
    if name not in DTYPES:
        hint = suggestion(name, DTYPES)
        raise OpcovError(f"Unknown dtype {name!r}.{hint} Choose from {', '.join(DTYPES)}.")
    return None if name == "float32" else name


def parse_shard(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    found = re.fullmatch(r"\s*(\d{1,6})\s*/\s*(\d{1,6})\s*", text)
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        raise OpcovError(f"--shard takes I/N with I from 1 to N, such as 2/4, not {text!r}.")
    return int(found[1]), int(found[2])
