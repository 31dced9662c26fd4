"""The ways in which a model can be run on a backend. Other code asks a row, never a name."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from opcov.errors import OpcovError, suggestion

# The last part of the name of a model's generation loop, and the function of its target.
GENERATE = "generate"


@dataclass(frozen=True)
class Mode:
    name: str
    # The recording that it takes its calls from.
    recording: str
    is_default: bool = False
    # The calls come from `torch.export`, run compiled, or are differentiated.
    exports: bool = False
    compiles: bool = False
    differentiates: bool = False


# A model is recorded in this order. Training changes it, and so comes last.
_TABLE = (
    Mode("eager", "eager", is_default=True),
    Mode("export", "export", is_default=True, exports=True),
    Mode("jit", "eager", compiles=True),
    Mode("train", "train", differentiates=True),
)
MODES = {mode.name: mode for mode in _TABLE}
DEFAULT_MODES = tuple(mode.name for mode in _TABLE if mode.is_default)
CONVERTER_MODES = tuple(mode.name for mode in _TABLE if mode.exports)


def in_order(names: Collection[str]) -> tuple[str, ...]:
    return tuple(name for name in MODES if name in names)


def recording_of(model: str, mode: str) -> str:
    """Nobody compiles a generation loop, only its steps, so those are recorded apart."""
    return mode if ":" in model and model.endswith(f".{GENERATE}") else MODES[mode].recording


def program_modes(trains: bool) -> tuple[str, ...]:
    """The default for a script, which has no one module to export."""
    wanted = (
        m for m in _TABLE if (m.is_default and not m.exports) or (m.differentiates and trains)
    )
    return tuple(mode.name for mode in wanted)


def parse_modes(texts: Iterable[str], default: tuple[str, ...] = DEFAULT_MODES) -> tuple[str, ...]:
    """Modes in their usual order, from texts such as `export,eager`. None at all: the default."""
    names = [name for text in texts for name in text.lower().replace(",", " ").split()]
    for name in names:
        if name not in MODES:
            hint = suggestion(name, MODES)
            raise OpcovError(f"Unknown mode {name!r}.{hint} Choose from {', '.join(MODES)}.")
    return in_order(names or default)
