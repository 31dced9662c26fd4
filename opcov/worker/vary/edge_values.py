"""Values that break careless formulas, put in place of a trial's own.

Each kind makes a case of its own, so that a known fault on one does not hide a new one on another.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Literal

import torch

from opcov.records.cases import Hostility
from opcov.records.op_groups import STRUCTURED
from opcov.worker.judge.reference import Reference
from opcov.worker.trial import Trial

# From a tensor's values and noise between 0 and 1, both in float64, to other values.
Change = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
_INF, _NAN = torch.inf, torch.nan


def _sprinkled(*values: float) -> Change:
    def change(old: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
        ranks = noise.flatten().argsort().argsort().view(old.shape)
        count = max(old.numel() // 5, len(values))
        return old.where(ranks >= count, torch.tensor(values).double()[ranks % len(values)])

    return change


def _between(low: float, high: float) -> Change:
    return lambda _, noise: low + (high - low) * noise


def _around(size: float) -> Change:
    """Both signs, and one order of magnitude."""
    return lambda _, noise: size * (2 * noise - 1 + 0.25 * (noise - 0.5).sign())


def _masked_row(old: torch.Tensor, _: torch.Tensor) -> torch.Tensor:
    row = old.shape[-1] if old.dim() else 1
    return old.masked_fill(torch.arange(old.numel()).view(old.shape) < row, -_INF)


_FLOATS: tuple[tuple[str, Hostility, Change], ...] = (
    ("ties and halves", "mild", lambda _, noise: (noise * 11 - 5.5).round() / 2),
    ("signed zeros", "mild", _sprinkled(0.0, -0.0)),
    ("all zeros", "mild", lambda old, _: torch.zeros_like(old)),
    ("equal values", "mild", lambda old, _: torch.ones_like(old)),
    ("values between 0 and 1", "mild", _between(0.01, 0.99)),
    ("values above 1", "mild", _between(1.01, 9)),
    ("negative values", "mild", _between(-9, -0.01)),
    ("values around 25", "mild", _between(12, 40)),
    ("values around -25", "mild", _between(-40, -12)),
    ("values around 200", "mild", _between(90, 300)),
    ("values around -200", "mild", _between(-300, -105)),
    ("NaN", "special", _sprinkled(_NAN)),
    ("infinity", "special", _sprinkled(_INF)),
    ("minus infinity", "special", _sprinkled(-_INF)),
    ("a row of minus infinity", "extreme", _masked_row),
    ("values close to 1", "extreme", _between(0.999, 1)),
    ("values close to 10,000", "extreme", _between(9998, 10002)),
    ("values of size 1e-4", "extreme", _around(1e-4)),
    ("values of size 1e-9", "extreme", _around(1e-9)),
    ("values of size 1e-25", "extreme", _around(1e-25)),
    ("values of size 1e10", "extreme", _around(1e10)),
    ("values of size 1e25", "extreme", _around(1e25)),
    ("mixed magnitudes", "extreme", lambda old, noise: old.sign() * 10 ** (12 * noise - 8)),
)
# These keep a matrix definite and a sequence sorted.
_SCALED: tuple[tuple[str, Hostility, Change], ...] = (
    ("whole numbers", "mild", lambda old, _: old.round()),
    ("values scaled by 1e-6", "extreme", lambda old, _: old * 1e-6),
    ("values scaled by 1e10", "extreme", lambda old, _: old * 1e10),
)
_INTEGERS: tuple[tuple[str, Hostility, Change], ...] = (
    ("small integers", "mild", lambda _, noise: (noise * 4).floor()),
    ("negative integers", "mild", lambda _, noise: -1 - (noise * 9).floor()),
    ("integers of both signs", "mild", lambda _, noise: _around(9)(noise, noise).round()),
    # float32 holds only the even ones, and JAX's int32 holds them all.
    ("integers above 2**24", "extreme", lambda _, noise: 2**24 + 1 + (noise * 8).floor()),
    ("integers of size 2**29", "extreme", lambda _, noise: _around(2**29)(noise, noise).round()),
)
_BOOLS: tuple[tuple[str, Hostility, Change], ...] = (
    ("all true", "mild", lambda old, _: torch.ones_like(old)),
    ("all false", "mild", lambda old, _: torch.zeros_like(old)),
    ("true and false", "mild", lambda _, noise: noise.round()),
)
_Sort = Literal["float", "integer", "bool"]


def variations(reference: Reference) -> Iterator[tuple[str, Hostility, Trial]]:
    trial, slots = reference.trial, _slots(reference)
    is_structured = trial.call.op in STRUCTURED
    floats = _SCALED if is_structured else _FLOATS
    if trial.call.wrt:
        # Far out, any two right formulas for a gradient overflow at different places.
        floats = tuple(row for row in floats if row[1] == "mild")
    integers = [row for row in _INTEGERS if _takes_integers(reference, slots, row[1])]
    if integers and (limits := torch.iinfo(trial.tensors[slots["integer"][0]].dtype)).bits < 32:
        integers.append(("integers of its whole range", "mild", _between(limits.min, limits.max)))
    for rows, own in zip((floats, integers, _BOOLS), slots.values(), strict=True):
        for text, hostility, change in rows if own else ():
            yield text, hostility, _changed(trial, own, change)
            if len(own) > 1:
                yield f"{text} in x{own[0]}", hostility, _changed(trial, own[:1], change)
    # A negative offset means nothing, though a CPU kernel may slice by it.
    has_offsets = any({"offs", "offsets"} & each.arguments.keys() for each in reference.dispatches)
    if not has_offsets and (indices := [slot for slot in slots["integer"] if slot]):
        yield "negative indices", "mild", _changed(trial, indices, lambda t, _: t - t.max() - 1)
        if any(dispatch.arguments.get("accumulate") for dispatch in reference.dispatches):
            yield "repeated indices", "mild", _changed(trial, indices, lambda t, _: t * 0)


def around(reference: Reference, number: float) -> Iterator[tuple[str, Hostility, Trial]]:
    """Values at a number that the code under test names, and to either side of it."""
    trial, slots, size = reference.trial, _slots(reference), abs(float(number))
    hostility: Hostility = "mild" if 1e-3 <= size <= 1e3 else "extreme"
    is_data = _takes_integers(reference, slots, hostility) and 1 <= size < 2**30
    own = slots["float"] or slots["integer"] * is_data
    rows = (
        (f"values of exactly {size:g}", _sprinkled(size, -size)),
        (f"values just above {size:g}", _between(size, 2 * size)),
        (f"values just below {size:g}", _between(size / 2, size)),
        (f"values around {-size:g}", _between(-2 * size, -size / 2)),
    )
    for text, change in rows if own and trial.call.op not in STRUCTURED else ():
        yield text, hostility, _changed(trial, own, change)


def _slots(reference: Reference) -> dict[_Sort, list[int]]:
    trial = reference.trial
    slots: dict[_Sort, list[int]] = {"float": [], "integer": [], "bool": []}
    if reference.rule.comparison not in ("distribution", "structure"):
        for slot, tensor in trial.tensors.items():
            if tensor.numel() and not tensor.is_complex() and slot not in trial.host:
                slots[_sort(tensor)].append(slot)
    return slots


def _takes_integers(reference: Reference, slots: dict[_Sort, list[int]], sort: Hostility) -> bool:
    """Beside floats, integers are indices or counts. A large count would fill the memory."""
    if slots["float"] or not slots["integer"] or reference.trial.call.op in STRUCTURED:
        return False
    return sort == "mild" or not any(each.depends_on_data for each in reference.dispatches)


def _sort(tensor: torch.Tensor) -> _Sort:
    if tensor.is_floating_point():
        return "float"
    return "bool" if tensor.dtype == torch.bool else "integer"


def _changed(trial: Trial, slots: list[int], change: Change) -> Trial:
    generator, tensors = torch.Generator().manual_seed(0), dict(trial.tensors)
    for slot in slots:
        old = tensors[slot]
        noise = torch.rand(old.shape, generator=generator, dtype=torch.float64)
        new = change(old.double().contiguous(), noise)
        # Only between integers is a cast defined for a value that does not fit.
        tensors[slot] = (new.long() if _sort(old) == "integer" else new).to(old.dtype)
    return replace(trial, tensors=tensors)
