"""What the main process and a tracing process say to each other. Standard library only."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from opcov.errors import suggestion
from opcov.records.traces import Recording, Trace

STARTER = "starter"
TORCHBENCH = "torchbench"
OPINFO = "opinfo"
LIBRARIES = ("torchvision", "timm", "hf")
OPINFO_MODULE = "torch.testing._internal.common_methods_invocations"
STARTER_FOLDER = Path(__file__).parent / STARTER


@dataclass(frozen=True)
class Target:
    """A model that has yet to be traced."""

    name: str
    # `file`, `module`, `pt2`, `object`, a suite, or one of LIBRARIES.
    kind: str
    location: str = ""
    function: str = "build"


@dataclass(frozen=True)
class Job:
    target: Target
    modes: tuple[str, ...]
    pretrained: bool = False
    # Where to store Graphs for the whole-model check.
    graphs: Path | None = None
    dtype: str | None = None
    # The most samples to take from an OpInfo entry.
    samples: int | None = None
    scratch: Path | None = None


@dataclass(frozen=True)
class Progress:
    """Sent once the model is built and after each mode, so that a later crash loses neither."""

    mode: str | None = None
    recording: Recording | None = None
    graph: Path | None = None
    # All of the trace but its recordings.
    head: Trace | None = None
    # Without a mode, why there is no model. With one, why there is no graph.
    error: str | None = None
    bad_input: bool = False


def unknown_target(text: str) -> str:
    _, colon, rest = text.partition(":")
    spelled: Iterable[str] = (f"{STARTER}:{path.stem}" for path in STARTER_FOLDER.iterdir())
    if colon:
        spelled = (f"{kind}:{rest}" for kind in (*LIBRARIES, STARTER, TORCHBENCH, OPINFO))
    return f"Unknown target {text!r}.{suggestion(text, spelled)} See `opcov models` for the forms."
