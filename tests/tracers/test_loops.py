"""Which of a script's loops are ended, and what is reached or named before that."""

import textwrap

import pytest
import torch

from opcov.tracers.cases.dedupe import dedupe
from opcov.tracers.programs import loops
from opcov.tracers.programs.recorder import ProgramRecorder
from opcov.tracers.programs.rewriting import HELPERS, rewritten

HEAD = """\
import torch
model, verbose, x = torch.nn.Linear(2, 2), False, torch.ones(1, 2)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
"""
FOREVER = "for step in range(1, 10**9):\n    model(x).sum().backward()\n    optimizer.step()\n"


@pytest.fixture
def record(tmp_path, monkeypatch):
    monkeypatch.setattr(loops, "_SPARE_CALLS", 0)
    monkeypatch.setattr(loops, "_SEARCH_CALLS", 400)

    def run(source):
        (path := tmp_path / "s.py").write_text(HEAD + source)
        recorder, names = ProgramRecorder(), dict(HELPERS)
        monkeypatch.setattr(loops, "watches", [watch := loops.Watch(recorder)])
        with torch.random.fork_rng(devices=()), recorder.watching():
            exec(rewritten(path, tmp_path), names)
        graph = recorder.captured.graph
        ops = {use.case.call.op.rpartition(".")[2] for use in dedupe(graph).uses}
        return names | {"ops": ops, "gaps": list(watch.gaps()), "calls": len(graph.steps)}

    return run


@pytest.mark.parametrize(
    "body",
    [
        "if step % 30 == 0:\n    model(x).exp()",
        "if not step % 30:\n    model(x).exp()",
        "if step // 30 > 0:\n    model(x).exp()",
        "is_due = step % 30 == 0\nif is_due:\n    model(x).exp()",
        "if step < 30:\n    continue\nmodel(x).exp()",
        "def later(n):\n    return model(x).exp() if n == 30 else None\nlater(step)",
    ],
)
def test_a_branch_of_every_nth_step_is_reached_and_the_steps_before_it_are_forgotten(record, body):
    found = record(FOREVER + textwrap.indent(body, "    "))
    assert "exp" in found["ops"] and found["gaps"] == []
    assert found["step"] < 36 and found["calls"] < 50


@pytest.mark.parametrize(
    "body",
    [
        "if verbose:\n    model(x).exp()",
        "if step % 10**6 == 0:\n    print(f'step {step}')",
        "if step > 10**6:\n    break",
    ],
)
def test_options_and_branches_without_tensor_work_keep_no_loop_going(record, body):
    found = record(FOREVER + textwrap.indent(body, "    "))
    assert found["step"] < 6 and found["gaps"] == []


@pytest.mark.parametrize("condition", ["step == 10**6", "model(x).isnan().any()"])
def test_a_branch_that_is_out_of_reach_is_named(record, condition):
    assert record(f"{FOREVER}    if {condition}:\n        model(x).exp()")["gaps"] == [
        "a branch at s.py:7, which the loop at s.py:4 had not reached when it was stopped"
    ]


def test_a_loop_goes_on_until_an_optimizer_that_a_library_drives_has_stepped(record):
    found = record(
        "steps = [lambda: None] * 20 + [optimizer.step] * 10**4\n"
        "for step in steps:\n    model(x).sum().backward()\n    step()"
    )
    assert "add_" in found["ops"] and found["gaps"] == []


def test_a_loop_that_collects_predictions_runs_to_its_end(record):
    found = record(
        "found = []\nfor _ in range(50):\n    found.append(model(x).argmax(1))\n"
        "right = (torch.cat(found) == torch.zeros(50)).sum()"
    )
    assert len(found["found"]) == 50 and {"cat", "sum"} <= found["ops"]
