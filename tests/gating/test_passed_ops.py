"""Which ops the second gate of a patch may leave out. No backend is involved."""

from dataclasses import replace

import pytest

from opcov.gate.by_diff.affected_ops import AffectedOp
from opcov.gate.by_diff.bundled_calls import Calls
from opcov.gate.by_diff.case_runs import CaseRun
from opcov.gate.by_diff.passed_ops import PassedOps
from opcov.gate.by_diff.plan import plans_for
from opcov.gate.by_diff.python_diff import diff_of, spans_of
from opcov.gate.by_diff.seed_cases import Corpus
from opcov.gate.result import Gap, GateResult
from opcov.records.cases import Call, Case
from opcov.records.gate import Entry, Outline
from opcov.records.verdicts import Verdict

DIFF = diff_of({"a.py": b"def f(x):\n  return x\n"}, {"a.py": b"def f(x):\n  return -x\n"})
OP = "aten.neg"
GOOD = CaseRun(
    OP,
    "",
    Case(Call("torch.neg"), ()),
    after=Verdict("ok"),
    executed=spans_of(DIFF.changed),
    asked=frozenset({OP, "aten.mul"}),
)


def outline(*edited):
    entries = {op: Entry(op, None, str(op in edited)) for op in (OP, "aten.mul", "aten.sin")}
    return Outline(entries, Entry("", None, str("core" in edited)))


def passed(run=GOOD, gaps=(), is_finished=True):
    corpus = Corpus(Calls(**dict.fromkeys(Calls.__annotations__, ())), {"neg": (6, (OP,))})
    (plan,) = plans_for([AffectedOp(OP, (OP,), statements=tuple(DIFF.changed))], corpus, {})
    while is_finished and plan.tier is not None:
        plan.pop()
    plan.runs, found = [run], PassedOps()
    found.add([plan], outline(), GateResult(gaps=list(gaps)), DIFF, set())
    return found


@pytest.mark.parametrize(
    ("edited", "holds"), [("aten.sin", True), (OP, False), ("aten.mul", False), ("core", False)]
)
def test_a_pass_holds_while_the_code_that_its_cases_reached_is_the_same(edited, holds):
    assert passed().has(OP, outline(edited)) == holds
    assert not passed().has("aten.sin", outline())


@pytest.mark.parametrize(
    "terms",
    [
        {"run": replace(GOOD, before=Verdict("ok"), after=Verdict("wrong"))},
        {"run": replace(GOOD, executed=frozenset())},
        {"run": replace(GOOD, is_lost=True)},
        {"run": replace(GOOD, asked=None)},
        {"gaps": [Gap("unmade", OP)]},
        {"is_finished": False},
    ],
)
def test_what_was_not_shown_right_is_gated_again(terms):
    assert not passed(**terms).has(OP, outline())
