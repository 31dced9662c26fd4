"""Judging gradients, with faults injected into the CPU's backward ops."""

import pytest
import torch
import torch.nn.functional as F
from helpers import Function, cpu_backend

from opcov.tracers.cases.dedupe import dedupe
from opcov.tracers.recording.eager import record_eager
from opcov.worker.judge.differentiation import KINK
from opcov.worker.judge.verdicts import check_case


def recorded(function, *args):
    tracked = tuple(arg.clone().requires_grad_(arg.is_floating_point()) for arg in args)
    return dedupe(record_eager(Function(function), tracked, {}, train=True))


def verdict_of(function, *args, **replacements):
    return check_case(cpu_backend(**replacements), recorded(function, *args).uses[-1].case)


@pytest.fixture
def x():
    return torch.randn(6, 6, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    "function",
    [
        torch.tanh,
        torch.linalg.svd,
        F.dropout,
        torch.detach,
        lambda x: F.layer_norm(x, (6,)),
        lambda x: x.sort(0),
        lambda x: (x * 2).mul_(x),
    ],
)
def test_right_gradients_pass(x, function):
    assert verdict_of(function, x).outcome == "ok"


def test_a_gradient_that_is_a_thousandth_too_large_fails(x):
    verdict = verdict_of(torch.tanh, x, tanh_backward=lambda op, *args: 1.001 * op(*args))
    assert verdict.outcome == "wrong"
    assert verdict.detail.startswith("the gradient of argument 0")
    assert verdict.causes[0].lowering.op == "aten.tanh"


@pytest.mark.parametrize(("slope", "outcome"), [(1.0, "ok"), (50.0, "wrong"), (torch.nan, "wrong")])
def test_at_a_kink_only_a_subgradient_is_a_note(slope, outcome):
    values = torch.tensor([-2.0, 0.0, 3.0])
    verdict = verdict_of(torch.abs, values, sgn=lambda op, t: op(t).masked_fill(t == 0, slope))
    assert verdict.outcome == outcome
    assert (KINK in verdict.notes) == (outcome == "ok")


def test_a_fault_at_a_zero_where_the_function_is_smooth_is_no_kink():
    values = torch.tensor([-2.0, 0.0, 3.0])
    verdict = verdict_of(torch.tanh, values, tanh_backward=lambda op, g, y: op(g, y) * (y != 0))
    assert verdict.outcome == "wrong"


@pytest.mark.parametrize(
    ("finish", "is_checked"), [(lambda t: t, True), (torch.detach, False), (torch.argmax, False)]
)
def test_no_grad_matters_only_where_a_gradient_could_leak(x, finish, is_checked):
    def function(x):
        with torch.no_grad():
            target = x.sin()
        return x * finish(target)

    (sine,) = (use.case for use in recorded(function, x).uses if use.case.call.op.endswith("sin"))
    assert bool(sine.call.wrt) == is_checked


def test_the_true_derivative_of_a_write_to_a_repeated_index_passes():
    def write(values):
        return values.new_zeros(3).scatter(0, torch.tensor([1, 1]).to(values.device), values)

    def scaled(factors):
        return {"gather": lambda op, *args: op(*args) * torch.tensor(factors)}

    assert verdict_of(write, torch.tensor([2.0, 3.0]), **scaled([0, 1])).outcome == "ok"
    assert verdict_of(write, torch.tensor([2.0, 3.0]), **scaled([1, 0])).outcome == "wrong"


def test_a_custom_backward_is_a_gap(x):
    class Reversal(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x * 1)
        backward = staticmethod(lambda context, gradient: -gradient)

    assert recorded(lambda x: Reversal.apply(x).sin(), x).gaps == (
        "the custom backward of Reversal",
    )
