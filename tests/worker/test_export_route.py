"""The backend's own export route, which gets a graph without its repeated layers."""

import pytest
import torch
from helpers import check, graph_of, write_model

from opcov.tracers.cases.dedupe import dedupe
from opcov.worker.model.repeats import repeated_steps

torch.manual_seed(0)
X = torch.randn(8, 8)
STACK = "for _ in range(6):\n    x = F.layer_norm(x.t().sin().t(), (4,)).relu_() - 0.5\n"


def remaining(function):
    graph = graph_of(function, X)
    dedupe(graph)
    repeats = repeated_steps(graph)
    kept = [step for index, step in enumerate(graph.steps) if index not in repeats]
    assert {step.case for step in kept} == {step.case for step in graph.steps}
    return [step.call.op.rpartition(".")[2] for step in kept]


def test_a_deeper_stack_leaves_no_more_steps():
    def stack(depth):
        def model(x):
            for _ in range(depth):
                x = x.sin().t().softmax(0).log().add_(2).tanh()
            return x

        return model

    assert remaining(stack(40)) == remaining(stack(10))


def test_a_view_is_kept_behind_each_call_that_feeds_it():
    def model(x):
        return [y.view(-1) for y in (x.sin(), x.sin(), x.tanh())]

    assert remaining(model) == ["sin", "tanh", "view", "view"]


def test_a_new_call_on_a_repeated_view_keeps_the_view():
    assert remaining(lambda x: (x.t(), x.t().sin())) == ["t", "t", "sin"]


@pytest.mark.long
def test_a_fault_behind_repeated_layers_fails_the_route_and_blocks_nothing(tmp_path):
    (tmp_path / "wrong_once_decomposed.py").write_text(
        "import jax.numpy as jnp, torch\n"
        "from torchax.ops import jaten, ops_registry\n"
        "table, aten = ops_registry.all_aten_ops, torch.ops.aten\n"
        "for key in {aten.sigmoid, aten.sigmoid.default} & table.keys():\n"
        "    table[key].func = jnp.tanh\n"
    )
    targets = (
        write_model(tmp_path, "healthy", STACK + "return x"),
        # silu has a lowering of its own, and decomposes to sigmoid.
        write_model(tmp_path, "gated", STACK + "return F.silu(x)"),
    )
    options = ("--mode", "export", "--import", "wrong_once_decomposed")
    run = check(tmp_path / "out", *targets, *options, env={"PYTHONPATH": str(tmp_path)})
    found = {
        row["model"]: (row["status"], [route["result"] for route in row["live"]])
        for row in run["models"]
    }
    assert found == {
        "healthy": ("ready", ["passed", "passed"]),
        "gated": ("ready", ["passed", "failed"]),
    }
