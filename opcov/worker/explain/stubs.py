"""Trivial stand-ins for an op. A test that one of them passes would accept it as the fix."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from opcov.calls import operations
from opcov.calls.arguments import REFUSALS, tensors_in
from opcov.calls.execute import run_on_cpu
from opcov.records.cases import Call
from opcov.records.op_names import without_overload
from opcov.worker.judge.reference import Reference
from opcov.worker.trial import Result, Trial, is_inexact

ZEROS, INPUT = "zeros", "its input"
# Looser than any test, so that a trial which passes this check leaves its test a margin.
_NEAR = 5e-2


class Stub:
    """Stands in for the functions whose names it accepts."""

    def __init__(self, returns: str, accepts: Callable[[str], bool]) -> None:
        super().__init__()
        self.returns, self._accepts = returns, accepts
        self.was_used = False

    def call(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self._accepts(operations.name_of(func)):
            return func(*args, **kwargs)
        given = tensors_in((args, list(kwargs.values())))
        before = [tensor.detach().clone() for tensor in given]
        result = func(*args, **kwargs)
        self.was_used |= bool(given) or self.returns == ZEROS
        outputs = tensors_in(result)
        for tensor, old in zip(given, before, strict=True):
            if not torch.allclose(tensor, old, 0, 0, equal_nan=True):
                tensor.detach().copy_(old * (self.returns == INPUT))
        if self.returns == ZEROS:
            # Unlike `zeros_like`, this can still be differentiated.
            return tree_map_only(torch.Tensor, lambda t: t.masked_fill(t == t, 0), result)
        # Any further results stay right, which makes this stub the harder to tell apart.
        return tree_map_only(torch.Tensor, lambda t: given[0] if t is outputs[0] else t, result)


class _ForTheCall(Stub, TorchFunctionMode):
    __torch_function__ = Stub.call


class _ForTheOp(Stub, TorchDispatchMode):
    __torch_dispatch__ = Stub.call


def stubs(call: Call, op: str) -> Iterator[Any]:
    """Contexts with a stub in place of the whole call, or of the blamed op within it."""
    for returns in (ZEROS, INPUT):
        yield _ForTheCall(returns, call.op.__eq__)
        # Beneath autograd, a stub would keep the real op's gradient.
        if not call.vjp:
            yield _ForTheOp(returns, lambda name: without_overload(name) == op)


def fooled_by(trial: Trial, op: str) -> set[str]:
    """What the stubs return that give nearly the right result for this trial."""
    reference, found = Reference(trial), set()
    if reference.rule.comparison in ("structure", "distribution"):
        return set()
    for stub in stubs(trial.call, op):
        with contextlib.suppress(*REFUSALS):
            slots = trial.on_cpu()
            returned = run_on_cpu(trial.call, slots, log=stub)
            result = Result.of(returned, {slot: slots[slot] for slot in trial.call.inputs})
            if stub.was_used and _shapes(result) == _shapes(reference.result):
                got = reference.values(result)
                if all(_near(got[name], want) for name, want in reference.expected.items()):
                    found.add(stub.returns)
    return found


def _shapes(result: Result) -> list[torch.Size]:
    return [tensor.shape for tensor in tensors_in(result.outputs)]


def _near(got: torch.Tensor, want: torch.Tensor) -> bool:
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return False
    if not (is_inexact(want) and want.numel()):
        return torch.equal(got, want)
    scale = float(want.abs().nan_to_num(0, 0, 0).max())
    return torch.allclose(got, want, 0, _NEAR * scale, equal_nan=True)
