"""Faults that no single case shows, injected into the CPU and found by a replay."""

import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import Function, Replacing, cpu_backend
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from opcov.records.modes import MODES
from opcov.records.verdicts import FAILURES
from opcov.records.whole_model_jobs import GraphJob
from opcov.tracers.cases.dedupe import dedupe
from opcov.tracers.recording.eager import record_eager
from opcov.worker.judge.verdicts import check_case
from opcov.worker.model.job import check_graph

torch.manual_seed(0)
X = torch.randn(8, 8)


def run(model, x=X, mode="eager", **replacements):
    """The ops that cases blame, and the model check with those cases known."""
    module = model if isinstance(model, nn.Module) else Function(model)
    backend, graph = (
        cpu_backend(**replacements),
        record_eager(module, (x,), {}, train=mode == "train"),
    )
    verdicts = {use.case.id: check_case(backend, use.case) for use in dedupe(graph).uses}
    bad = frozenset(case for case, verdict in verdicts.items() if verdict.outcome in FAILURES)
    blamed = {cause.lowering.op for verdict in verdicts.values() for cause in verdict.causes}
    job = GraphJob(Path(), bad, mode=MODES[mode], failing=bad, silent=bad)
    return blamed, check_graph(backend, graph, job)


def found(whole):
    return list(dict.fromkeys((f.cause.lowering.op, f.cause.lowering.kind) for f in whole.findings))


def fusing(first, second, change):
    """Replacements under which `second` is wrong only on what `first` has just made."""
    made = WeakIdKeyDictionary()

    def mark(op, *args, **kwargs):
        made[result := op(*args, **kwargs)] = True
        return result

    def fused(op, *args, **kwargs):
        result = op(*args, **kwargs)
        return change(result) if args[0] in made else result

    return {first: mark, second: fused}


class Block(nn.Module):
    def __init__(self, last):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(32), nn.Linear(32, 64), nn.Linear(64, 32)
        self.last = last

    def forward(self, x):
        branch = self.down(F.gelu(self.up(self.norm(x))))
        return x + (branch.sin().tanh() if self.last else branch.tanh())


def stack(dtype, depth=12):
    """Only the middle block takes a sine."""
    torch.manual_seed(0)
    blocks = nn.Sequential(*(Block(number == depth // 2) for number in range(depth)))
    return blocks.to(dtype).eval(), torch.randn(16, 32).to(dtype)


def test_the_model_passes_once_its_known_blockers_run_on_the_cpu():
    blamed, whole = run(lambda x: x.sin().relu_().cos(), relu_=lambda op, x: x)
    assert (blamed, whole.result, whole.excused) == ({"aten.relu_"}, "passed", ())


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


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("change", [torch.zeros_like, lambda t: t * 0.8], ids=["zeros", "scaled"])
def test_a_wrong_fusion_deep_in_a_stack_is_cut_down_to_its_two_calls(dtype, change):
    blamed, whole = run(*stack(dtype), **fusing("sin", "tanh", change))
    assert (blamed, found(whole)) == (set(), [("aten.sin + aten.tanh", "subgraph")])
    assert [(f.op, f.site.module) for f in whole.findings] == [
        ("torch.Tensor.sin", "6"),
        ("torch.Tensor.tanh", "6"),
    ]
    assert {bool(f.site.source.startswith("test_whole_model.py:")) for f in whole.findings} == {
        True
    }
    assert [layer.module for layer in whole.layers if layer.is_onset] == ["6"]


LARGE = torch.randn(64, 64)


def only_on_large(result):
    """A fault that no made-up values show."""
    return result * 0.8 if result.equal(LARGE.sin().tanh()) else result


@pytest.mark.parametrize(
    "mode, build, change",
    [
        ("eager", lambda: stack(torch.float32, 4), lambda t: t * 0.8),
        ("train", lambda: stack(torch.float32, 4), lambda t: t * 0.8),
        ("eager", lambda: (lambda x: x.sin().tanh(), LARGE), only_on_large),
    ],
)
def test_a_subgraphs_repro_fails_until_the_fault_is_gone(
    tmp_path, monkeypatch, mode, build, change
):
    faults = fusing("sin", "tanh", change)
    # The repro runs both sides on the CPU here, so only its second run gets the fault.
    scope = lambda: Replacing(faults)  # noqa: E731
    monkeypatch.setattr(torch, "faulty_scope", scope, raising=False)
    dialect = cpu_backend().adapter.dialect()
    changed = type(dialect)("cpu", scope="torch.faulty_scope()")
    monkeypatch.setattr("opcov.backends.base.Adapter.dialect", lambda _: changed)
    (repro,) = run(*build(), mode=mode, **faults)[1].repros
    (script := tmp_path / "repro.py").write_text(repro.script)
    with pytest.raises(AssertionError, match="relative error"):
        runpy.run_path(script)
    faults.clear()
    runpy.run_path(script)
    assert "opcov" not in repro.script


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_deep_stack_that_only_rounds_otherwise_passes(dtype):
    def in_double(op, *args, **kwargs):
        wide = (a.double() if isinstance(a, torch.Tensor) else a for a in args)
        return op(*wide, **kwargs).to(dtype).nextafter(torch.zeros((), dtype=dtype))

    blamed, whole = run(*stack(dtype), gelu=in_double)
    assert (blamed, whole.result) == (set(), "passed")
    assert bool(whole.layers) == (dtype != torch.float32)


@pytest.mark.long
def test_errors_that_pass_one_by_one_and_add_up_name_the_layer_where_they_start():
    class Drift(nn.Module):
        def forward(self, x):
            for _ in range(150):
                x = x @ torch.eye(8).to(x.device)
            return x

    model = nn.Sequential(nn.Tanh(), nn.Tanh(), *(Drift() for _ in range(8)))
    blamed, whole = run(model, mm=lambda op, a, b: op(a, b) * (1 + 3e-6))
    assert (blamed, whole.result) == (set(), "failed")
    assert "the error builds up from `2` on" in whole.findings[0].cause.detail


def test_amplified_rounding_is_no_failure():
    def model(x):
        x = x.sigmoid()
        for _ in range(40):
            x = 3.9 * x * (1 - x)
        return x

    def one_ulp_up(op, x):
        return op(x).nextafter(torch.ones_like(x))

    assert run(model, sigmoid=one_ulp_up)[1].result == "passed"


def test_a_model_too_chaotic_to_compare_whole_still_shows_a_fault():
    def model(x):
        x = x.sin().tanh().abs()
        for _ in range(60):
            x = 3.9 * x * (1 - x)
        return x

    assert run(model, **fusing("sin", "tanh", lambda t: t * 0.9))[1].result == "failed"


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


def test_a_model_that_makes_only_zeros_shows_nothing():
    whole = run(lambda x: x * 0)[1]
    assert (whole.result, whole.findings) == ("inconclusive", ())
    assert "zero" in whole.reason


@pytest.mark.parametrize("choose", [lambda y: y.argmax(1), lambda y: y.exp().multinomial(1)])
def test_wrong_values_behind_a_choice_or_a_draw_are_found(choose):
    whole = run(lambda x: choose(x.sin().tanh()), **fusing("sin", "tanh", lambda t: t * 0.9))[1]
    assert found(whole) == [("aten.sin + aten.tanh", "subgraph")]


def test_a_near_tie_may_go_either_way():
    def model(x):
        rivals = torch.stack([x.sin(), (x + 1e-7).sin()])
        return rivals.argmax(0) + x

    def one_ulp_off(op, x):
        return op(x).nextafter(torch.randn_like(x) * 9)

    assert run(model, sin=one_ulp_off)[1].result == "passed"


def test_a_choice_that_is_wrong_only_when_fused_is_found():
    whole = run(lambda x: x.sin().argmax(1) + x, **fusing("sin", "argmax", lambda t: 7 - t))[1]
    assert found(whole) == [("aten.sin + aten.argmax", "subgraph")]


NARROW = {"cumsum": lambda op, *args, **kwargs: op(*args, **kwargs).int()}


@pytest.mark.parametrize(
    ("model", "faults", "excuses"),
    [
        (lambda x: (x > 0).int().cumsum(1).float() * x, NARROW, ["cast_away"]),
        (lambda x: x[(x > 0).int().cumsum(1)[:, :4].long()], NARROW, ["cast_away"]),
        (lambda x: (x > 0).int().cumsum(1), NARROW, []),
        (lambda x: ((x > 0).int().cumsum(1) * 2**30).float(), NARROW, []),
        (lambda x: (x.sin(), x.cos())[1], {"sin": lambda op, x: x}, ["unused"]),
        (lambda x: x.sinh().argmax(1), {"sinh": lambda op, x: x}, []),
    ],
)
def test_only_a_fault_that_cannot_reach_the_results_is_latent(model, faults, excuses):
    blamed, whole = run(model, **faults)
    assert blamed
    assert [excuse for _, excuse in whole.excused] == excuses
