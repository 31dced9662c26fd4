"""What the CPU says that a call should give, in its own dtype and in float64."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from opcov.calls.aten_names import label
from opcov.calls.dispatch_log import UNINITIALISED, OpLog, storage_of
from opcov.calls.execute import run_on_cpu
from opcov.worker.judge import equivalent_outputs, rules
from opcov.worker.judge.repeated_indices import RepeatedWrites, repeated_writes_in
from opcov.worker.trial import HALVES, TO_DOUBLE, Result, Trial, densified, is_inexact

Values = dict[str, torch.Tensor]


class Reference:
    def __init__(self, trial: Trial, seed: int = 0) -> None:
        self.trial = trial
        call, slots = trial.call, trial.on_cpu()
        log = OpLog()
        self.result = _run(trial, slots, seed, log)
        self.undefined = log.undefined if len(log.dispatches) == 1 and not call.vjp else None
        untouched = torch.Generator().manual_seed(seed).get_state()
        drew = not torch.equal(torch.default_generator.get_state(), untouched)
        drew |= any(d.arguments.get("generator") is not None for d in log.dispatches)
        self.dispatches = log.dispatches
        self.rule = (
            rules.GRADIENT if call.vjp and not drew else rules.rule_for(log.dispatches, drew)
        )
        if trial.same_choice and any(d.family in equivalent_outputs.STEADY for d in log.dispatches):
            self.rule = replace(self.rule, form=None)
        self.label = label(call.op, log.dispatches)

        targets = {storage_of(t): name for d in log.dispatches for name, t in d.written}
        # The arguments that the call writes, with the names that they go by in reports.
        self.written: dict[int, str] = {}
        for number, slot in enumerate(call.inputs):
            if name := targets.get(storage_of(slots[slot])):
                is_telling = name != "self" and name not in self.written.values()
                self.written[slot] = name if is_telling else str(number)
        positions = [i for i, o in enumerate(self.result.outputs) if isinstance(o, torch.Tensor)]
        self.output_slots = dict(zip(positions, call.outputs, strict=False))
        if call.vjp:
            self.output_slots = {position: -1 - position for position in positions}

    def name_of(self, position: int) -> str:
        call = self.trial.call
        if call.vjp:
            return f"the gradient of argument {call.inputs.index(call.wrt[position])}"
        return "output" if len(self.result.outputs) == 1 else f"output {position}"

    def is_read(self, position: int) -> bool:
        """Whether the model uses the output at this position."""
        call, output = self.trial.call, self.result.outputs[position]
        # Its saved statistics differ by device: only the CPU's are empty in eval mode, or half.
        if position and "batch_norm" in self.label and not call.vjp and output is not None:
            output = output if output.numel() and output.dtype not in HALVES else None
        return output is not None and self.output_slots.get(position) not in call.unread

    def values(self, result: Result) -> Values:
        """What is to be compared of a result whose structure is right, by name."""
        call, count = self.trial.call, len(self.result.outputs)
        found = {
            self.name_of(position): as_tensor(result.outputs[position])
            for position in range(count)
            if self.is_read(position)
        }
        if self.rule.form:
            # Only an output that the model never reads can have another shape here.
            pairs = zip(result.outputs, self.result.outputs, strict=True)
            outputs = [
                got if getattr(got, "shape", None) == own.shape else own for got, own in pairs
            ]
            found = self.rule.form(call.op, rules.working(self.dispatches)[0], outputs)
            if self.rule.comparison == "exact" and count == 2 and not self.is_read(1):
                found = {"values": found["values"]}
        if self.undefined is not None:
            found = {name: value.masked_fill(self.undefined, 0) for name, value in found.items()}
        for slot, name in self.written.items():
            found[f"argument {name} afterwards"] = result.arguments[slot]
        if self._repeated_writes and result is not self.result:
            found = {
                name: self._repeated_writes.settled(self.expected.get(name, value), value)
                for name, value in found.items()
            }
        return found

    @cached_property
    def _repeated_writes(self) -> RepeatedWrites | None:
        return (
            None
            if self.trial.call.vjp or self.trial.same_choice
            else repeated_writes_in(self.dispatches)
        )

    @cached_property
    def expected(self) -> Values:
        return self.values(self.result)

    @cached_property
    def doubled(self) -> Trial:
        return self.trial.cast(TO_DOUBLE)

    @cached_property
    def exact(self) -> Values:
        """The float64 result. Empty where the CPU has none."""
        return self.in_double(self.doubled)

    def in_double(self, trial: Trial) -> Values:
        """The values of a variation of the call, where they line up with the expected ones."""
        try:
            with default_dtype(torch.float64):
                found = self.values(_run(trial, trial.on_cpu(), 0))
        except Exception:
            return {}
        return {
            name: value
            for name, value in found.items()
            if name in self.expected and value.shape == self.expected[name].shape
        }

    def draw(self, seed: int) -> Values:
        # A log is most of a small call's time, and few calls leave anything for it to zero.
        needs_log = any(d.name in (*UNINITIALISED, "_to_copy") for d in self.dispatches)
        log = OpLog() if needs_log else contextlib.nullcontext()
        return self.values(_run(self.trial, self.trial.on_cpu(), seed, log))

    @property
    def dtypes(self) -> set[torch.dtype]:
        everything = (*self.result.outputs, *self.trial.tensors.values())
        return {value.dtype for value in everything if isinstance(value, torch.Tensor)}

    @property
    def has_free_choice(self) -> bool:
        """Whether the model reads something of which there is more than one right version."""
        if self._repeated_writes:
            return True
        if self.rule.form is not None:
            return list(self.expected) != ["values"]
        return self.undefined is not None or self.rule.comparison in ("distribution", "structure")

    @property
    def is_discrete(self) -> bool:
        """Whether a rounding error in the inputs can change the result by a lot."""
        if not any(map(is_inexact, self.trial.tensors.values())):
            return False
        rounds = not all(map(is_inexact, self.expected.values()))
        return rounds or any(map(rules.is_jump, self.dispatches))


def _run(
    trial: Trial,
    slots: dict[int, torch.Tensor],
    seed: int,
    log: contextlib.AbstractContextManager[Any] | None = None,
) -> Result:
    returned = run_on_cpu(trial.call, slots, seed, log)
    result = Result.of(returned, {slot: slots[slot] for slot in trial.call.inputs})
    result.outputs = [densified(output) for output in result.outputs]
    return result


def as_tensor(value: Any) -> torch.Tensor:
    """Python numbers, lists and NumPy arrays compare as tensors."""
    return value if isinstance(value, torch.Tensor) else torch.from_numpy(np.array(value))


@contextlib.contextmanager
def default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)
