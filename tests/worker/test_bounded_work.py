"""Thinning families of calls, reducing large cases, and probing around small ones."""

import pytest
import torch
import torch.nn.functional as F
from helpers import cases_of, check, cpu_backend, graph_of, write_model

from opcov.records.jobs import ProbeJob
from opcov.tracers.cases.case_maker import Detail
from opcov.tracers.cases.dedupe import dedupe
from opcov.worker.judge import size_reduction
from opcov.worker.judge.verdicts import check_case
from opcov.worker.vary.cases import run_probes


def neighbours(case):
    return [probe for probe in run_probes(cpu_backend(), ProbeJob(case)) if not probe.hostile]


def test_a_family_keeps_a_spread_with_its_extremes():
    graph = graph_of(
        lambda x: [torch.ones(n, device=x.device) for n in range(10, 110)], torch.ones(1)
    )
    recording = dedupe(graph, Detail(family=8))
    lengths = sorted(use.case.call.args[0] for use in recording.uses)
    assert (len(lengths), lengths[0], lengths[-1]) == (8, 10, 109)
    assert sum(use.count for use in recording.uses) == 100
    assert {step.case for step in graph.steps} == {use.case.id for use in recording.uses}
    assert recording.notes[0].startswith("92 of 100")


def test_calls_that_differ_in_more_than_a_length_are_all_kept():
    pools = lambda x: [F.avg_pool1d(x, k, s) for k in range(1, 6) for s in range(1, 6)]  # noqa: E731
    assert len(dedupe(graph_of(pools, torch.randn(1, 20)), Detail(family=2)).uses) == 25


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (F.linear, [(2, 301, 768), (3072, 768)]),
        (lambda x, w: F.conv2d(x, w, groups=256), [(2, 256, 57, 57), (256, 1, 3, 3)]),
        (lambda x: x.view(2, 1024, 12, 64), [(2, 1024, 768)]),
        (lambda x: x.split(768, 2), [(2, 512, 2304)]),
        (lambda w: F.embedding(torch.tensor([5, 29999]), w), [(30000, 64)]),
    ],
)
def test_a_large_case_runs_smaller_and_says_so(function, shapes):
    case = cases_of(function, *map(torch.randn, shapes))[-1]
    assert size_reduction.size_of(size_reduction.reduced(case)) <= size_reduction.BUDGET
    verdict = check_case(cpu_backend(), case)
    assert (verdict.outcome, verdict.reduced) == ("ok", size_reduction.reduced(case).summary)


def test_a_fault_of_large_sizes_needs_full_size_and_one_of_small_sizes_is_no_alarm():
    (case,) = cases_of(torch.tanh, torch.randn(1024, 1024))
    when_large = cpu_backend(tanh=lambda op, x: op(x) + (x.numel() > 10**5))
    when_small = cpu_backend(tanh=lambda op, x: op(x) + (x.numel() < 10**5))
    assert check_case(when_large, case).reduced
    assert check_case(when_large, case, full_size=True).outcome == "wrong"
    verdict = check_case(when_small, case)
    assert (verdict.outcome, verdict.reduced) == ("ok", None)


def test_probes_are_valid_neighbours_of_every_kind():
    cases = cases_of(lambda x, y: (x.sum(1), x + y), torch.randn(3, 4), torch.randn(3, 4))
    probes = [probe for case in cases for probe in neighbours(case)]
    assert {probe.probe for probe in probes} >= {
        "dim=-1",
        "keepdim=True",
        "a size of 0 in x0.shape[1]",
        "a size of 1 in x0.shape[0]",
        "a non-contiguous x0",
        "x1 in int32",
    }
    assert {check_case(cpu_backend(), probe).outcome for probe in probes} == {"ok"}


@pytest.mark.long
def test_the_larger_budget_of_a_whole_model_stays_out_of_other_runs(tmp_path):
    model = write_model(tmp_path, "model", "return x.repeat(300, 300).tanh(), x.sin()")
    env = {"OPCOV_CACHE_DIR": str(tmp_path / "cache")}

    def run(*flags):
        options = ("--backend", "device:cpu", "--mode", "eager", *flags)
        rows = check(tmp_path / "out", model, *options, env=env)["verdicts"]
        return {row["op"].rpartition(".")[2]: (bool(row["reduced"]), row["cached"]) for row in rows}

    assert run()["tanh"] == (False, False)
    alone = run("--no-whole-model")
    assert (alone["tanh"], alone["sin"]) == ((True, False), (False, True))
    assert run()["tanh"] == (False, True)


def test_a_probe_never_leaves_the_backend():
    (case,) = cases_of(lambda x: torch.ones(3, dtype=x.dtype, device=x.device), torch.ones(1))
    assert {probe.probe for probe in neighbours(case)} & {"dtype left out", "device left out"} == {
        "dtype left out"
    }


@pytest.mark.parametrize("start", [-2048, -1500])
def test_a_bound_from_the_end_stays_within_its_reduced_axis(start):
    (case,) = cases_of(lambda x: x[start:], torch.randn(2048, 2048))

    def strict(op, x, dim, first, *rest):
        assert first >= -x.shape[dim]
        return op(x, dim, first, *rest)

    assert check_case(cpu_backend(slice=strict), case).reduced


def test_a_negative_dim_is_no_bound():
    (case,) = cases_of(lambda x: x.transpose(-4, -1), torch.randn(12, 12, 12, 12))
    assert size_reduction.reduced(case, budget=64).call.args == case.call.args
