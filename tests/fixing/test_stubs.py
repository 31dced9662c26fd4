"""Repros of faults injected into the CPU, against trivial stand-ins."""

import torch
from helpers import cases_of, cpu_backend

from opcov.records.guidance import ExplainJob
from opcov.worker.explain.search import explain
from opcov.worker.judge.verdicts import check_case


def explained(function, value, op):
    def refuse(*_, **__):
        raise RuntimeError("no kernel")

    backend, case = cpu_backend(**{op: refuse}), cases_of(function, value)[-1]
    return explain(backend, ExplainJob(case, check_case(backend, case).causes[0]))


def inputs_of(found):
    names = {}
    exec(found.repro, names)
    return names["input0"]


def test_shrinking_stops_before_the_op_becomes_the_identity():
    def pool(x):
        return torch.nn.functional.adaptive_max_pool2d(x, 2)

    found = explained(pool, torch.randn(3, 16, 16), "adaptive_max_pool2d")
    assert found.fooled_by == ()
    assert 4 < inputs_of(found)[0].numel() < 20


def test_values_on_which_a_stub_is_right_are_replaced():
    for values in (torch.rand(5) + 1, -torch.rand(5)):
        found = explained(torch.relu, values, "relu")
        assert found.fooled_by == ()
        assert inputs_of(found).min() < 0 < inputs_of(found).max()


def test_a_repro_owns_up_to_a_stub_that_is_always_right():
    assert explained(torch.zeros_like, torch.rand(3), "zeros_like").fooled_by == ("zeros",)
