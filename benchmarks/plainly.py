"""A worker that runs a case as a user would, and compares as a user would."""

import contextlib
import importlib
from collections.abc import Callable
from typing import Any

import torch

from opcov.calls import input_values
from opcov.calls.arguments import tensors_in
from opcov.calls.execute import invoke, store
from opcov.records.cases import Case
from opcov.worker.jobs import Checker


class Plainly(Checker):
    def start(self) -> None:
        self._is_jax = self.adapter.name == "torchax"
        self._device = torch.device("jax") if self._is_jax else self.adapter.package.device()

    def run(self, case: Case, notify: Callable[[Any], None]) -> str:
        expected, again = (self._results(case, torch.device("cpu")) for _ in range(2))
        try:
            with self.adapter.package.default_env() if self._is_jax else contextlib.nullcontext():
                observed = self._results(case, self._device)
        except Exception:
            return "raises"
        if not _alike(expected, again):
            return "random"
        return "agrees" if _alike(expected, observed) else "differs"

    def _results(self, case: Case, device: torch.device) -> list[torch.Tensor]:
        """The outputs, the arguments afterwards, and any gradients."""
        call, devices = case.call, {"backend": device}
        slots = {
            n: input_values.build(t).to("cpu" if t.host else device)
            for n, t in enumerate(case.tensors)
        }
        for view in case.views:
            store(view, tensors_in(invoke(view, slots, devices)), slots)

        def loss(*primals: torch.Tensor) -> torch.Tensor:
            given = slots | {s: t.clone() for s, t in zip(call.wrt, primals, strict=True)}
            outputs = tensors_in(invoke(call, given, devices)) or [given[call.inputs[0]]]
            floats = [
                t.abs() if t.is_complex() else t
                for t in outputs
                if t.dtype.is_floating_point or t.is_complex()
            ]
            ramps = (torch.linspace(1, 2, t.numel()).view(t.shape).to(device) for t in floats)
            return sum((t * ramp).sum() for t, ramp in zip(floats, ramps, strict=True))

        found, primals = [], [slots[slot].clone() for slot in call.wrt]
        if primals and device.type == "jax":
            interop, jax = map(importlib.import_module, ("torchax.interop", "jax"))
            found = interop.torch_view(jax.grad(interop.jax_view(loss), range(len(primals))))(
                *primals
            )
        elif primals and (total := loss(*(t.requires_grad_() for t in primals))).requires_grad:
            found = torch.autograd.grad(total, primals, materialize_grads=True)
        outputs = tensors_in(invoke(call, slots, devices))
        return [t.to("cpu").detach() for t in (*outputs, *slots.values(), *found)]


def _alike(expected: list[torch.Tensor], observed: list[torch.Tensor]) -> bool:
    try:
        for want, got in zip(expected, observed, strict=True):
            assert want.is_floating_point() == got.is_floating_point()
            assert (want.dtype == torch.bool) == (got.dtype == torch.bool)
            torch.testing.assert_close(
                got.to(want.dtype), want, rtol=1e-3, atol=1e-3, equal_nan=True
            )
    except (AssertionError, ValueError):
        return False
    return True
