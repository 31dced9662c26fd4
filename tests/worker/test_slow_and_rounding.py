"""Lowerings that are slow by their make, and matmuls that round as an accelerator's do."""

import pytest
from helpers import ROOT, blockers, check, write_model

from opcov import Run

MODELS = {
    "slow": "return x.sinh(), (x + 1).sinh(), x.tan(), x.cosh(), x.atan()",
    "also_slow": "return x.atan(), x.cumsum(1), x.unbind(1)",
    "multiplies": "h = F.conv1d(F.linear(x, x * 1.7)[None], x[:2, :3, None])\nreturn h.softmax(-1)",
    "meets_a_fault": "return torch.bmm(x[None], x.t()[None])",
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slow")
    files = [write_model(folder, *pair) for pair in MODELS.items()]
    imports = ("--import", "slow_lowerings", "--import", "rounding_matmuls")
    env = {"PYTHONPATH": str(ROOT / "tests" / "plugin")}
    return check(folder / "out", *files, *imports, "--mode", "eager", env=env)


@pytest.mark.long
def test_slow_lowerings_are_named_and_block_nothing(run):
    row = run["by_key"]["slow", "torchax", "eager"]
    assert row["status"] == "ready"
    assert {(h["op"], h["kind"], h["count"]) for h in row["hazards"]} == {
        ("aten.sinh", "host_compute", 2),
        ("aten.tan", "host_compute", 1),
        ("aten.cosh", "host_compute", 1),
        ("aten.atan", "unrolled", 1),
    }
    assert {bool(h["site"].startswith("slow_lowerings.py:")) for h in row["hazards"]} == {True}


@pytest.mark.long
def test_they_are_ranked_by_models_and_then_by_calls(run):
    assert [row["op"] for row in run["hazard_ranking"]][:2] == ["aten.atan", "aten.sinh"]
    loaded = Run.load(run["folder"])
    assert list(loaded.hazards.query("model == 'also_slow'")["rank"]) == [1]
    assert "aten.atan slows slow and also_slow by unrolled" in repr(loaded)


@pytest.mark.long
def test_rounding_matmuls_are_imprecise_and_the_model_runs_at_the_highest_precision(run):
    row = run["by_key"]["multiplies", "torchax", "eager"]
    assert (row["status"], row["evidence"], row["verdicts"]["imprecise"]) == ("ready", "live", 2)
    assert "highest matmul precision" in row["whole_model_reason"]


@pytest.mark.long
def test_a_fault_smaller_than_that_rounding_is_still_caught(run):
    row = run["by_key"]["meets_a_fault", "torchax", "eager"]
    assert blockers(row) == {("aten.bmm", "wrong", "lowering")}
