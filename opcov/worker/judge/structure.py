"""Comparing all but the computed values: counts, devices, shapes, dtypes and bystanders."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from opcov.calls.arguments import short_name
from opcov.worker.judge.reference import Reference, as_tensor
from opcov.worker.trial import Result, is_inexact

NARROWED = {
    torch.int64: torch.int32,
    torch.uint64: torch.uint32,
    torch.float64: torch.float32,
    torch.complex128: torch.complex64,
}


@dataclass(frozen=True)
class Difference:
    text: str
    # False when the model never reads what differs.
    matters: bool = True
    is_placement: bool = False


def differences(reference: Reference, result: Result, narrows: bool) -> Iterator[Difference]:
    expected, call = reference.result, reference.trial.call
    count = len(expected.outputs)
    if count and (len(result.outputs) != count or result.is_sequence != expected.is_sequence):
        yield Difference(f"expected {_count(expected)}, observed {_count(result)}")
        return
    if call.named and not result.has_fields:
        yield Difference("the model reads the result by field name, but it is a plain tuple")
    for position, (wanted, found) in enumerate(zip(expected.outputs, result.outputs, strict=False)):
        name, matters = reference.name_of(position), reference.is_read(position)
        device = result.misplaced.get(position)
        # A CPU scalar mixes with the backend's tensors, so the model carries on.
        harmless = device == "cpu" and (
            reference.output_slots.get(position) is None or not found.dim()
        )
        if device and not harmless:
            text = f"{name} is on the {device} device, not on the backend"
            yield Difference(text, matters, is_placement=True)
        elif wanted is not None and (problem := _form_problem(wanted, found, narrows)):
            yield Difference(f"{name}: {problem}", matters)
    for number, slot in enumerate(call.inputs):
        wanted, found = expected.arguments[slot], result.arguments[slot]
        problem = _form_problem(wanted, found, narrows)
        if problem is None and slot not in reference.written and not same_values(wanted, found):
            problem = "its values changed, and PyTorch leaves them alone"
        if problem:
            matters = slot in reference.written or slot not in call.unread
            yield Difference(f"argument {number} afterwards: {problem}", matters)


def narrowings(reference: Reference, result: Result) -> list[str]:
    pairs = {
        f"{short_name(wanted.dtype)} comes back as {short_name(found.dtype)}"
        for wanted, found in zip(reference.result.outputs, result.outputs, strict=False)
        if isinstance(wanted, torch.Tensor) and isinstance(found, torch.Tensor)
        if NARROWED.get(wanted.dtype) == found.dtype
    }
    return sorted(pairs)


def differs_only_in_dtype(reference: Reference, result: Result) -> bool:
    """Whether the outputs are the CPU's integers, though some are of another dtype."""

    def is_real(tensor: torch.Tensor) -> bool:
        return not (tensor.is_complex() or tensor.dtype == torch.bool)

    def is_integer(tensor: torch.Tensor) -> bool:
        return is_real(tensor) and not tensor.is_floating_point()

    pairs = list(zip(reference.result.outputs, result.outputs, strict=False))
    if reference.written or result.misplaced or len(pairs) != len(reference.result.outputs):
        return False
    if not all(isinstance(each, torch.Tensor) for pair in pairs for each in pair):
        return False
    recast = [is_integer(a) and a.dtype != b.dtype and is_real(b) for a, b in pairs]
    return any(recast) and all(
        torch.equal(a.long(), b.long()) and torch.equal(a.double(), b.double())
        if is_recast
        else same_values(a, b)
        for (a, b), is_recast in zip(pairs, recast, strict=True)
    )


def same_values(wanted: torch.Tensor, found: torch.Tensor) -> bool:
    """Whether `found` is what a transfer of `wanted` would give, narrowed or not."""
    if wanted.shape != found.shape or found.dtype not in (wanted.dtype, NARROWED.get(wanted.dtype)):
        return False
    wanted = wanted.to(found.dtype)
    return torch.equal(wanted, found) or not unequal(wanted, found).any()


def unequal(wanted: torch.Tensor, found: torch.Tensor) -> torch.Tensor:
    """Where two tensors differ. NaN equals NaN, and XLA may flush a subnormal to zero."""
    if not is_inexact(found):
        return wanted != found.to(wanted.dtype)
    wide = torch.complex128 if found.is_complex() else torch.float64
    tiny = min(torch.finfo(found.dtype).tiny, torch.finfo(torch.float32).tiny)
    return ~torch.isclose(found.to(wide), wanted.to(wide), rtol=0, atol=tiny, equal_nan=True)


def _form_problem(wanted: Any, found: Any, narrows: bool) -> str | None:
    if not isinstance(wanted, torch.Tensor):
        return _python_problem(wanted, found)
    if not isinstance(found, torch.Tensor):
        return f"expected a tensor, observed {type(found).__name__}"
    if wanted.shape != found.shape:
        return f"expected shape {tuple(wanted.shape)}, observed {tuple(found.shape)}"
    if found.dtype != wanted.dtype and not (narrows and NARROWED.get(wanted.dtype) == found.dtype):
        return f"expected {short_name(wanted.dtype)}, observed {short_name(found.dtype)}"
    return None


def _python_problem(wanted: Any, found: Any) -> str | None:
    try:
        left, right = as_tensor(wanted), as_tensor(found)
    except (TypeError, ValueError):
        return f"expected {type(wanted).__name__}, observed {type(found).__name__}"
    if left.shape != right.shape or is_inexact(left) != is_inexact(right):
        return f"expected {wanted!r:.60}, observed {found!r:.60}"
    return None


def _count(result: Result) -> str:
    if result.is_sequence:
        return f"a sequence of {len(result.outputs)}"
    return "one value" if result.outputs else "None"
