"""How a gate spends its work. No backend is involved."""

from opcov.gate.by_diff.affected_ops import AffectedOp
from opcov.gate.by_diff.batches import Batch, Tier
from opcov.gate.by_diff.bundled_calls import Calls
from opcov.gate.by_diff.case_runs import CaseRun
from opcov.gate.by_diff.plan import plans_for, share_out_work
from opcov.gate.by_diff.python_diff import diff_of, spans_of
from opcov.gate.by_diff.seed_cases import Corpus
from opcov.records.cases import Call, Case, TensorSpec
from opcov.records.gate import Program, SampleJob, VaryJob
from opcov.records.verdicts import Verdict

BEFORE = b"def div(x, y):\n  if isinstance(y, float):\n    return x / y\n  return x // y\n"
CHANGED = diff_of({"a.py": BEFORE}, {"a.py": BEFORE.replace(b"x / y", b"x * y")}).changed


def plans(count):
    corpus = Corpus(Calls(**dict.fromkeys(Calls.__annotations__, ())), {"div": (60, ("aten.div",))})
    ops = [AffectedOp("aten.div", ("aten.div",), statements=tuple(CHANGED))] * count
    return plans_for(ops, corpus, {})


def run_of(other, executed=frozenset()):
    case = Case(Call("torch.div", [{"tensor": 0}, other]), (TensorSpec((4,), "float32"),))
    return CaseRun("aten.div", "", case, reaches=True, executed=executed)


def batches_of(plan):
    while plan.tier is not None:
        yield plan.pop()


def test_a_large_change_shares_its_work_among_the_ops_that_are_still_in_doubt():
    some = plans(16)
    share_out_work(some)
    assert some[0].work == some[0].whole_work // 2
    for plan in some[8:]:
        plan.is_settled = True
    share_out_work(some)
    assert some[0].work == some[0].whole_work


def test_the_first_call_to_take_a_changed_branch_is_varied_though_the_quotas_are_spent():
    (plan,) = plans(1)
    plan.is_searching, seeds = False, Batch((), Tier.FIRST, 0)
    for first in range(0, 20, 2):
        plan.learn(seeds, [run_of(first), run_of(first + 1)])
    taken, again, missed = (
        run_of(2.5, spans_of(CHANGED)),
        run_of(3.5, spans_of(CHANGED)),
        run_of(99),
    )
    plan.learn(seeds, [taken, again, missed])
    varied = [batch.job.case for batch in batches_of(plan) if batch.variety == "dtypes"]
    assert [run.case in varied for run in (taken, again, missed)] == [True, False, False]


def test_calls_that_execute_the_change_are_varied_before_those_that_miss_it():
    (plan,) = plans(1)
    plan.is_searching, seeds = False, Batch((), Tier.FIRST, 0)
    runs = [run_of(2), run_of(3), *(run_of(each, spans_of(CHANGED)) for each in (2.5, 3.5))]
    for run in runs:
        run.programs = (Program("same", 1, 1, 1),) * 2
    plan.learn(seeds, runs)
    varied = [batch.job.case for batch in batches_of(plan) if batch.variety == "dtypes"]
    assert [case.call.args[1] for case in varied] == [2.5, 3.5, 2, 3]


def test_each_mode_of_an_op_is_lengthened_though_the_quota_is_spent():
    (plan,) = plans(1)
    plan.is_searching, modes = False, ["nearest", "linear", "cubic", "area"]
    for mode in modes:
        plan.learn(Batch((), Tier.FIRST, 0), [run_of(mode)])
    varied = [batch.job.case for batch in batches_of(plan) if batch.variety == "lengths"]
    assert [case.call.args[1] for case in varied] == modes


def test_where_every_seed_fails_other_arguments_are_tried():
    (plan,) = plans(1)
    (run := run_of(2)).after = Verdict("wrong")
    plan.learn(Batch((), Tier.FIRST, 0), [run])
    assert [batch.variety for batch in batches_of(plan) if batch.variety] == ["arguments"]


def test_the_estimate_counts_the_search_for_a_statement_that_has_not_run():
    (plan,) = plans(1)
    first, _ = plan.pop(), plan.pop()
    plan.learn(first, [run_of(2)])
    plan.spent = plan.work
    assert plan.left > 100


def test_a_plan_that_only_searches_takes_seeds_before_variations():
    (plan,) = plans(1)
    first = plan.pop()
    plan.learn(first, [run_of(2)])
    plan.spent = plan.work
    kinds = [type(batch.job) for batch in batches_of(plan)]
    assert SampleJob in kinds[: kinds.index(VaryJob)]
    assert SampleJob not in kinds[kinds.index(VaryJob) :]
