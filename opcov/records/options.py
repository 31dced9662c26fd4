"""What the user asked for, apart from targets and backends."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from opcov.errors import OpcovError, suggestion
from opcov.records.backends import Settings
from opcov.records.modes import DEFAULT_MODES

MATMUL_PRECISIONS = ("default", "high", "highest")
# A model cannot be cast to these, but many of its calls can.
DISCRETE_DTYPES = ("int64", "bool")
DTYPES = ("float32", "bfloat16", "float16", *DISCRETE_DTYPES)
_DTYPE_ALIASES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16", "half": "float16"}
_DTYPE_ALIASES |= {"long": "int64", "i64": "int64"}
TIMEOUT = 120.0
TRACE_TIMEOUT = 900.0


@dataclass(frozen=True)
class Scope:
    """What is checked. Runs, shards and baselines record it, and the cache is keyed by it."""

    modes: tuple[str, ...] = DEFAULT_MODES
    settings: Settings = field(default_factory=Settings)
    dtype: str | None = None
    # The most samples to take from an OpInfo entry.
    samples: int | None = None
    pretrained: bool = False
    full_size: bool = False
    probe: bool = False
    # Globs of the ops to check. None at all means every op.
    ops: tuple[str, ...] = ()
    whole_model: bool = True
    # Whether a hub model is built in its config's dtype. Any --dtype, float32 too, turns that off.
    own_dtype: bool = True

    def __post_init__(self) -> None:
        precision = self.settings.matmul_precision
        if precision not in (None, *MATMUL_PRECISIONS):
            choices = ", ".join(MATMUL_PRECISIONS)
            raise OpcovError(f"Unknown matmul precision {precision!r}. Choose from {choices}.")
        require_positive("samples", self.samples)

    @property
    def model_dtype(self) -> str | None:
        """What a whole model is cast to before it is traced."""
        return None if self.dtype in DISCRETE_DTYPES else self.dtype


@dataclass(frozen=True)
class Sources:
    """Where a suite's models come from, when not from the bundled traces."""

    torchbench: Path | None = None
    torchbench_python: str | None = None


def require_positive(name: str, value: float | None) -> None:
    if value is not None and not 0 < value < float("inf"):
        raise OpcovError(f"The {name.replace('_', ' ')} option must be above zero, not {value:g}.")


def parse_dtype(value: object) -> str | None:
    """The name of a dtype, from a text or a torch.dtype. None leaves models as they are."""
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
