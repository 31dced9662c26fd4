"""Faults that no single case shows, injected into the CPU."""

from pathlib import Path

import torch
from helpers import cpu_backend, graph_of

from opcov.records.verdicts import FAILURES
from opcov.records.wholes import GraphJob
from opcov.tracers.cases.dedupe import dedupe
from opcov.worker.judge.verdicts import check_case
from opcov.worker.replay.check import check_whole_model
from opcov.worker.replay.freerun import run_freely
from opcov.worker.replay.lockstep import LockStep

torch.manual_seed(0)
X = torch.randn(8, 8)


def run(function, **replacements):
    """The ops that cases blame, and the whole-model result with those cases on the CPU."""
    backend, graph = cpu_backend(**replacements), graph_of(function, X)
    verdicts = {use.case.id: check_case(backend, use.case) for use in dedupe(graph).uses}
    bad = frozenset(case for case, verdict in verdicts.items() if verdict.outcome in FAILURES)
    blamed = {cause.lowering.op for verdict in verdicts.values() for cause in verdict.causes}
    return blamed, check_whole_model(backend, graph, GraphJob(Path(), bad))


def found(whole):
    return [(f.cause.lowering.op, f.cause.lowering.kind) for f in whole.findings]


def test_the_model_passes_once_its_known_blockers_run_on_the_cpu():
    blamed, whole = run(lambda x: x.sin().relu_().cos(), relu_=lambda op, x: x)
    assert (blamed, whole.result) == ({"aten.relu_"}, "passed")


def test_a_fault_that_needs_the_real_values_is_found():
    def model(x):
        return x.sin(), x.flip(0).sin()

    def wrong_on_the_second(op, x):
        return op(x) * (1.01 if torch.equal(x.float(), X.flip(0)) else 1)

    blamed, whole = run(model, sin=wrong_on_the_second)
    assert (blamed, whole.result, found(whole)) == (set(), "failed", [("aten.sin", "lowering")])


def test_a_copy_that_shares_memory_is_blamed_and_not_the_call_after_it():
    def model(x):
        hidden = x * 2
        copy = hidden.clone()
        copy.add_(1)
        return hidden + copy

    blamed, whole = run(model, clone=lambda op, x, **_: x.view_as(x))
    assert (blamed, found(whole)) == (set(), [("aten.clone", "aliasing")])


def test_a_lost_write_is_found_among_more_readers_than_a_trace_keeps():
    def model(x):
        hidden = x * 2
        readers = [hidden[row] for row in range(6)] + [hidden.t()]
        hidden.add_(1)
        return [reader.sin() for reader in readers]

    blamed, whole = run(model, t=lambda op, x: op(x).clone())
    assert (blamed, found(whole)) == (set(), [("aten.t", "aliasing")])


def test_errors_that_pass_one_by_one_but_add_up_fail_the_free_run():
    def model(x):
        for _ in range(1500):
            x = x @ torch.eye(8).to(x.device)
        return x

    blamed, whole = run(model, mm=lambda op, a, b: op(a, b) * (1 + 3e-6))
    assert (blamed, whole.result) == (set(), "failed")
    assert "each call is right alone" in whole.findings[0].cause.detail


def test_amplified_rounding_is_no_failure():
    def model(x):
        x = x.sigmoid()
        for _ in range(40):
            x = 3.9 * x * (1 - x)
        return x

    def one_ulp_up(op, x):
        return op(x).nextafter(torch.ones_like(x))

    blamed, whole = run(model, sigmoid=one_ulp_up)
    assert (blamed, whole.result) == (set(), "passed")


def test_a_step_function_written_through_a_view_is_no_failure():
    def model(x):
        hidden = x * 10
        hidden[:, :2].floor_()
        return hidden + 1

    assert run(model)[1].result == "passed"


def test_noise_on_an_exact_zero_is_no_failure():
    def model(x):
        return torch.cat([x.round(), -x.round()]).sum() * 2

    assert run(model, sum=lambda op, x: op(x) + 1e-7)[1].result == "passed"


def test_a_lazy_backend_computes_what_is_read_later_with_what_is_read_now(monkeypatch):
    def model(x):
        cache, apart = x.sin(), x.tanh()
        return cache.exp().sum(0).argmax(), cache + apart

    backend, graph, batches = cpu_backend(), graph_of(model, X), []
    lock_step = LockStep(backend, graph, (), ())
    lock_step.run()
    download = backend.adapter.download
    monkeypatch.setattr(backend.adapter, "is_lazy", True)
    monkeypatch.setattr(backend.adapter, "download", lambda ts: batches.append(ts) or download(ts))
    assert run_freely(backend, graph, lock_step.plan) is None
    torch.testing.assert_close(batches[0], [X.sin().exp().sum(0), X.sin()])
