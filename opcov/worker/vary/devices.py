"""A call with one tensor left on the CPU, where PyTorch lets an accelerator take that."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from opcov.calls import python_source
from opcov.calls.execute import invoke
from opcov.worker.trial import Trial

_SLOTS = 3


def partly_on_cpu(trial: Trial) -> Iterator[tuple[str, Trial]]:
    """Such as the source of a copy, an index, or an operand that has no dimensions.

    A backend may hand its lowerings such an operand as a Python number. Beside another tensor
    without dimensions the two promote differently, and no lowering could be right for both.
    """
    if 0 not in trial.tensors or not trial.tensors[0].dim():
        return
    for slot in [slot for slot in trial.tensors if slot and slot not in trial.host][:_SLOTS]:
        if _is_allowed(mixed := replace(trial, host=trial.host | {slot})):
            yield f"{python_source.variable(slot)} on the CPU", mixed


def _is_allowed(trial: Trial) -> bool:
    """Fake tensors follow the rules for mixing devices, and need no accelerator."""
    device = torch.device("meta")
    try:
        with FakeTensorMode():
            slots = {
                slot: torch.empty(t.shape, dtype=t.dtype).to(
                    "cpu" if slot in trial.host else device
                )
                for slot, t in trial.tensors.items()
            }
            invoke(trial.call, slots, {"backend": device})
    except Exception:
        return False
    return True
