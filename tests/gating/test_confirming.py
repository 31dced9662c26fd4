"""A regression must repeat in fresh workers. The builds are fakes, with the fault put in."""

from types import SimpleNamespace

import pytest

from opcov.gate.by_diff.affected_ops import AffectedOp
from opcov.gate.by_diff.blame_lines import Locator
from opcov.gate.by_diff.case_runs import CaseRun
from opcov.gate.by_diff.python_diff import Diff
from opcov.records.cases import Call, Case, TensorSpec
from opcov.records.gate import Examination
from opcov.records.verdicts import Verdict


class FreshBuild:
    root = ""

    def __init__(self, outcome):
        self.answer = Examination(verdict=Verdict(outcome), is_lost=outcome == "timeout")

    def rest(self):
        pass

    def describe(self):
        return SimpleNamespace(order_matters=False)

    def run(self, batches, single_use):
        return [SimpleNamespace(job=job, result=self.answer) for own in batches for job in own]


class OnePlan:
    op, is_settled = AffectedOp("aten.neg", ("aten.neg",)), True

    def __init__(self, run):
        self.runs = [run]


def suspected():
    case = Case(Call("torch.neg", [{"tensor": 0}]), (TensorSpec((4,), "float32"),))
    return OnePlan(CaseRun("aten.neg", "", case, Verdict("ok"), Verdict("wrong")))


def test_a_base_that_gives_no_second_answer_clears_nothing():
    plan = suspected()
    Locator(FreshBuild("timeout"), FreshBuild("wrong"), Diff(), [plan]).confirm()
    assert plan.runs[0].change == "unrun"


@pytest.mark.parametrize(
    ("base", "head", "holds"),
    [("ok", "wrong", True), ("ok", "ok", False), ("wrong", "wrong", False)],
)
def test_a_regression_holds_only_if_both_builds_repeat_themselves(base, head, holds):
    plan = suspected()
    goes_on = Locator(FreshBuild(base), FreshBuild(head), Diff(), [plan]).confirm()
    assert (plan.runs[0].is_regression, plan.is_settled, goes_on) == (holds, holds, not holds)
