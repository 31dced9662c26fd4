"""What a difference between two verdicts amounts to, and the answer that follows."""

import pytest
import torch
import torch.nn.functional as F
from helpers import cases_of

from opcov.gate.by_diff.case_runs import CaseRun
from opcov.gate.group_findings import conclude
from opcov.gate.policy import Comparison
from opcov.gate.result import Gap, GateResult
from opcov.records.cases import Call, Case
from opcov.records.verdicts import Verdict
from opcov.worker.gate.cpu_faults import is_unreliable


def compared(before, after, **facts):
    verdicts = (Verdict(each) if isinstance(each, str) else each for each in (before, after))
    return Comparison("aten.exp", "exp(x)", facts.pop("case", None), *verdicts, **facts)


@pytest.mark.parametrize(
    ("before", "after", "change"),
    [
        *(
            ("ok", failure, "broken")
            for failure in ("missing", "error", "wrong", "crash", "timeout")
        ),
        ("ok", "ok", "same"),
        ("ok", "imprecise", "degraded"),
        ("ok", "fallback", "degraded"),
        ("ok", "unchecked", "unchecked"),
        ("ok", None, "vanished"),
        ("imprecise", "wrong", "broken"),
        ("imprecise", "ok", "better"),
        ("fallback", "ok", "fixed"),
        ("missing", "ok", "fixed"),
        ("missing", "error", "changed"),
        ("missing", "wrong", "broken"),
        ("missing", "crash", "broken"),
        ("missing", "fallback", "host"),
        ("error", "wrong", "broken"),
        ("wrong", "error", "changed"),
        ("wrong", "wrong", "same"),
        ("unchecked", "unchecked", "same"),
        ("unchecked", "wrong", "broken"),
        (None, "ok", "same"),
        (None, "wrong", "new"),
        (None, "unchecked", "unrun"),
        ("ok", Verdict("unchecked", repeatable=False), "unrun"),
    ],
)
def test_each_transition(before, after, change):
    assert compared(before, after).change == change


@pytest.mark.parametrize("before", ["ok", "missing", "error", None])
def test_old_and_new_code_are_held_to_one_standard(before):
    extreme = Case(Call("torch.exp"), probe="values of size 1e25", hostile="extreme")
    assert compared(before, "wrong", case=extreme).is_regression
    assert not compared(before, "wrong", case=extreme, cpu_is_unreliable=True).is_regression
    assert compared(before, "ok", host="pytorch").change == "pytorch"


def test_an_overflow_excuses_no_exception():
    assert compared("ok", "error", cpu_is_unreliable=True).is_regression


def test_new_code_is_not_blamed_for_an_older_op_but_code_that_was_right_is():
    assert not compared("missing", "wrong", is_inherited=True).is_regression
    assert compared("ok", "wrong", is_inherited=True).is_regression


@pytest.mark.parametrize(
    ("before", "after", "fails"), [(0.9, 1.5, False), (0.1, 2.5, True), (None, 1.5, True)]
)
def test_crossing_the_tolerance_by_a_hair_is_rounding(before, after, fails):
    assert (
        compared(Verdict("ok", margin=before), Verdict("wrong", margin=after)).is_regression
        == fails
    )


def answer(*comparisons, outdating=(), **given):
    result = GateResult(**given)
    conclude(result, "torchax", "python", comparisons, None, outdating)
    return result.answer


@pytest.mark.parametrize("kind", ["statement", "op", "budget", "unmade", "unrun", "unbuilt"])
def test_what_was_not_shown_never_passes_and_hides_no_failure(kind):
    assert answer(compared("ok", "ok"), gaps=[Gap(kind)]) == "inconclusive"
    assert answer(compared("ok", "wrong"), gaps=[Gap(kind)]) == "failed"


def test_the_three_answers():
    assert answer(compared("ok", "ok"), compared("missing", "ok")) == "passed"
    assert answer(compared("missing", "ok"), outdating=["fixed"]) == "failed"
    assert answer(compared("timeout", "timeout", is_lost=True)) == "inconclusive"
    assert answer(gaps=[Gap("statement")], untested_fails=True) == "failed"
    assert answer(gaps=[Gap("budget")], untested_fails=True) == "inconclusive"


@pytest.mark.parametrize("outcome", ["timeout", "unchecked"], ids=["the backend", "the CPU"])
@pytest.mark.parametrize(
    ("made", "is_old"),
    [({"hostile": "extreme"}, True), ({"probe": "a rank of 8"}, True), ({}, False)],
)
def test_only_a_made_up_case_that_hangs_both_builds_is_an_old_fault(made, is_old, outcome):
    case, hang = Case(Call("torch.exp"), **made), Verdict(outcome, repeatable=False)
    assert CaseRun("aten.exp", "exp(x)", case, hang, hang).hangs_anyway == is_old
    assert not CaseRun("aten.exp", "exp(x)", case, Verdict("ok"), hang).hangs_anyway


@pytest.mark.parametrize(
    ("function", "shape", "is_at_fault"),
    [
        (lambda x: F.interpolate(x, (3, 1), mode="bilinear", antialias=True), (1, 8, 4, 4), True),
        (lambda x: F.interpolate(x, (3, 2), mode="bilinear", antialias=True), (1, 8, 4, 4), False),
        (lambda x: x.as_strided((4, 2), (1, 4)), (1, 8, 4, 4), False),
        (torch.sin, (4, 4), False),
    ],
)
@pytest.mark.skipif(not torch.__version__.startswith("2.9."), reason="the CPU's fault is 2.9's")
def test_a_cpu_whose_kernels_disagree_is_no_reference(function, shape, is_at_fault):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    assert is_unreliable(cases_of(function, values)[-1]) == is_at_fault
