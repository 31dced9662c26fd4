"""Repros of faults injected into the CPU, against trivial stand-ins."""

import re
import unittest
from unittest import mock

import torch
from helpers import Replacing, cases_of, cpu_backend

from opcov.records.guidance import ExplainJob
from opcov.worker.explain.minimise import explain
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


def passes(test, **replacements):
    """Whether a generated test passes on the CPU, with some ops replaced on one side."""
    names = {"torch": torch, "unittest": unittest}
    exec(test, names)
    (case,) = (each for name, each in names.items() if name.startswith("Test"))
    with mock.patch("torch.no_grad", lambda: Replacing(replacements)):
        result = unittest.defaultTestLoader.loadTestsFromTestCase(case).run(unittest.TestResult())
    return result.testsRun > 0 and result.wasSuccessful()


def test_a_test_tells_all_from_any():
    found = explained(torch._is_all_true, torch.ones(2, dtype=torch.bool), "_is_all_true")
    assert passes(found.test)
    assert not passes(found.test, _is_all_true=lambda _, x: x.any())


def test_a_large_mask_does_not_keep_a_repro_from_being_written():
    def suppress(mask):
        mask[[3, 50_000]] = False

    mask = torch.rand(51_865, generator=torch.Generator().manual_seed(0)) > 0.5
    found = explained(suppress, mask, "index_put_")
    assert "[3, 50000]" in found.repro
    assert len(found.repro) < 2000


def test_a_trigger_names_the_argument_and_says_what_is_in_it():
    def softmax(_, scores, dim, *rest):
        return scores.softmax(dim)

    q, mask = torch.randn(3, 4), torch.ones(3, 3, dtype=torch.bool).tril(-1)
    attend = torch.nn.functional.scaled_dot_product_attention
    backend = cpu_backend(_safe_softmax=softmax)
    case = cases_of(lambda q, mask: attend(q, q * 2, q * 3, attn_mask=mask), q, mask)[-1]
    found = explain(backend, ExplainJob(case, check_case(backend, case).causes[0]))
    assert any(re.match(r"`attn_mask` .* hides a whole row", each) for each in found.triggers)
