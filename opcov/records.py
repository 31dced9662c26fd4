"""The records that pass between tracers, workers and reports. Standard library only."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

# The modes that are on by default.
MODES = ("eager", "export")
ALL_MODES = (*MODES, "jit", "train")

Outcome = Literal[
    "ok", "fallback", "imprecise", "unchecked", "missing", "error", "wrong", "crash", "timeout"
]
FAILURES: tuple[Outcome, ...] = ("missing", "error", "wrong", "crash", "timeout")
Kind = Literal["lowering", "override", "aliasing", "placement"]
# The id of the one blocker behind every failure that 64-bit types would cure.
NARROWING = "narrowing"


@dataclass(frozen=True)
class TensorSpec:
    """A case's input tensor: its layout, and the recipe for its values."""

    shape: tuple[int, ...]
    dtype: str
    # None when contiguous, so that equivalent calls share one id.
    strides: tuple[int, ...] | None = None
    # The model keeps this tensor on the CPU even after `model.to(device)`.
    host: bool = False
    requires_grad: bool = False
    # Exact values, broadcast from `data_shape`. Beside a sketch, its non-zero entries are the
    # mask values and non-finite values to lay over the drawn ones.
    data: str | None = None
    data_shape: tuple[int, ...] = ()
    # Quantiles to draw from, with `seed`. `whole` rounds the draws to whole numbers.
    sketch: str | None = None
    seed: int = 0
    whole: bool = False


@dataclass(frozen=True)
class Call:
    """One torch call. Its tensors are numbered slots; see `opcov.calls.arguments`."""

    op: str
    args: list[Any] = field(default_factory=list)
    kwargs: dict[str, Any] = field(default_factory=dict)
    # A slot for each tensor returned, or None for one that belongs on the CPU.
    outputs: tuple[int | None, ...] = ()
    # Outputs and arguments that the model never reads after this call.
    unread: tuple[int, ...] = ()
    # The model reads the result by field name, as in `.values`.
    named: bool = False
    grad: Literal["off", "on", "inference"] = "off"
    autocast: str | None = None
    # The batch size and randomness of each vmap around the call.
    vmap: tuple[tuple[int, str], ...] = ()
    # The backend runs the call compiled.
    jit: bool = False
    # The inputs that a training step differentiates this call by.
    wrt: tuple[int, ...] = ()
    # Set only while checking: the call returns those gradients in place of its result.
    vjp: bool = False
    # Set only while checking: the dtype that a backend's autocast gave the call's inputs.
    policy: str | None = None

    @property
    def inputs(self) -> list[int]:
        """The slots among the arguments, in order and without repeats."""
        return list(dict.fromkeys(_slots([self.args, list(self.kwargs.values())])))


def _slots(encoded: Any) -> Iterator[int]:
    if isinstance(encoded, list):
        for item in encoded:
            yield from _slots(item)
    elif isinstance(encoded, dict):
        for tag, content in encoded.items():
            if tag in ("tensor", "numpy"):
                yield content
            else:
                yield from _slots(content)


@dataclass(frozen=True)
class Case:
    """One distinct call with all that is needed to run it. `tensors` fill the first slots."""

    call: Call
    tensors: tuple[TensorSpec, ...] = ()
    # The view calls that lead from `tensors` to the call's arguments.
    views: tuple[Call, ...] = ()
    # For a write that the model reads through another view: the views taken after the write,
    # and the slot that must show it.
    later_views: tuple[Call, ...] = ()
    reader: int | None = None
    # Why the tracer could not make this call repeatable.
    unchecked: str | None = None
    # The dtype that takes the place of float32, for a case that was traced in float32.
    cast: str | None = None
    # For a neighbour of a call that a model makes, what was changed.
    probe: str | None = None

    @cached_property
    def id(self) -> str:
        # Leaving defaults out keeps ids stable when a later release adds a field.
        text = json.dumps(self, default=_without_defaults, sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    @property
    def summary(self) -> str:
        dtypes = {"float32": self.cast or "float32"}
        shapes = ", ".join(f"{dtypes.get(t.dtype, t.dtype)}{list(t.shape)}" for t in self.tensors)
        return " > ".join(call.op for call in (*self.views, self.call)) + f"({shapes})"


def _without_defaults(record: Any) -> dict[str, Any]:
    return {
        name: value
        for name in record.__dataclass_fields__
        if (value := getattr(record, name)) or (value is not False and value in (0, ""))
    }


@dataclass(frozen=True)
class Site:
    """Where a model makes a call."""

    module: str = ""
    source: str = ""


@dataclass(frozen=True)
class Use:
    """A case as one model uses it."""

    case: Case
    count: int = 1
    sites: tuple[Site, ...] = ()
    # The call's aten name, and the aten ops that it dispatches to on the CPU.
    ops: tuple[str, ...] = ()


@dataclass(frozen=True)
class Recording:
    """What one tracer saw of a model."""

    uses: tuple[Use, ...] = ()
    # Parts of the model that the tracer could not see into.
    gaps: tuple[str, ...] = ()
    # Why there is no recording at all.
    error: str | None = None
    # What was left out on purpose.
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Obstacle:
    """Why a model of a suite has no trace."""

    cause: Literal["missing package", "data", "CUDA", "memory", "time", "other"]
    error: str
    way_out: str


@dataclass(frozen=True)
class Trace:
    model: str
    modes: dict[str, Recording]
    versions: dict[str, str] = field(default_factory=dict)
    # How the traced model differs from the original, such as random weights.
    notes: tuple[str, ...] = ()
    # The dtype that the model was cast to before tracing.
    dtype: str | None = None
    # The model's config was not at hand, so its sizes may differ from the original's.
    approximate: bool = False
    # The part of its suite that the model is in.
    group: str | None = None
    obstacle: Obstacle | None = None


@dataclass(frozen=True)
class Lowering:
    """A piece of the backend that implements a call."""

    id: str
    op: str
    source: str | None = None
    kind: Kind = "lowering"


@dataclass(frozen=True)
class Cause:
    """The piece of the backend behind a failure. Equal ids are one blocker."""

    lowering: Lowering
    verdict: Outcome
    detail: str
    # What to change instead, when no lowering can fix this.
    advice: str | None = None


@dataclass(frozen=True, order=True)
class State:
    """What a gate compares of a verdict. Causes go by op, which a refactoring keeps."""

    outcome: Outcome = "ok"
    causes: tuple[str, ...] = ()


_KIND_MARKS = {"aliasing": "(aliasing)", "placement": "(placement)"}


@dataclass(frozen=True)
class Verdict:
    outcome: Outcome
    detail: str = ""
    causes: tuple[Cause, ...] = ()
    lowerings: tuple[Lowering, ...] = ()
    fallbacks: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    rule: str | None = None
    # The largest error as a share of its tolerance.
    margin: float | None = None
    seconds: float = 0
    # The elements of the case's inputs and outputs, where they were counted.
    size: int = 0
    # The shapes that were run, when the case was over the size budget.
    reduced: str | None = None
    # What the backend looked for in its table of lowerings, whether or not it was there.
    asked: tuple[str, ...] = ()
    # False when this says more about the moment than about the case, as a crash may.
    repeatable: bool = True

    @property
    def state(self) -> State:
        names = {c.lowering.op + _KIND_MARKS.get(c.lowering.kind, "") for c in self.causes}
        return State(self.outcome, tuple(sorted(names)))


@dataclass(frozen=True)
class Finding:
    """A failure that showed only when the whole model ran."""

    cause: Cause
    op: str
    site: Site


@dataclass(frozen=True)
class WholeModel:
    result: Literal["passed", "failed", "not_run"]
    reason: str | None = None
    findings: tuple[Finding, ...] = ()


@dataclass(frozen=True)
class Settings:
    """Backend settings. The defaults leave the backend as its environment sets it."""

    x64: bool = False
    matmul_precision: str | None = None
    # Modules to import before the backend starts.
    imports: tuple[str, ...] = ()


@dataclass(frozen=True)
class BackendInfo:
    name: str
    version: str
    folder: str
    commit: str | None
    python: str
    platform: str
    libraries: dict[str, str]
    settings: dict[str, Any]
    # Whether what a worker ran before can change a result.
    order_matters: bool = False


@dataclass(frozen=True)
class Cure:
    """Something to register in place of an op's lowering."""

    # `twin` runs an in-place op's out-of-place form, and `detour` runs the op on the CPU.
    kind: Literal["decomposition", "twin", "detour"]
    # What it is registered for. Only a detour has more than one.
    ops: tuple[str, ...]
    # The ops that it comes down to on the backend.
    parts: tuple[str, ...] = ()


@dataclass(frozen=True)
class Remedy:
    """What is known about fixing one blocker."""

    schemas: tuple[str, ...] = ()
    registration: str | None = None
    # The first that made every failing case pass, and how many cases that was.
    cure: Cure | None = None
    verified_on: int = 0


@dataclass(frozen=True)
class Explanation:
    """One failing case, made small."""

    triggers: tuple[str, ...] = ()
    repro: str | None = None
    test: str | None = None
    test_file: str | None = None
    # Why there is no repro.
    obstacle: str | None = None
