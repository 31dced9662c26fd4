"""Compiled runs, training, low precision, OpInfo, probes and coverage, on the real backends."""

import json
import subprocess
import sys

import pytest
from helpers import CASES, blockers, check, opcov, write_model

ENTRIES = [
    e for e in json.loads((CASES / "expected.json").read_text()) if e["mode"] in ("jit", "train")
]
AUTOCAST = "with torch.autocast(x.device.type, torch.bfloat16):\n    return (x @ x.T).softmax(-1)"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("modes")
    models = [*(CASES / entry["file"] for entry in ENTRIES), write_model(folder, "mixed", AUTOCAST)]
    models.append(write_model(folder, "cropped", "return x[: (x > 99).sum() + 2]"))
    return check(folder, *models, "--mode", "jit,train", guides=True)


@pytest.mark.parametrize("entry", ENTRIES, ids=lambda entry: entry["file"])
def test_verdict_and_blame(run, entry):
    row = run["by_key"][entry["file"].removesuffix(".py"), entry["backend"], entry["mode"]]
    assert row["status"] == ("ready" if entry["expect"] == "ok" else "blocked")
    assert row["whole_model"] == "passed"
    assert len(row["blockers"]) == len(entry["ops"])
    for blocker, names in zip(row["blockers"], entry["ops"], strict=True):
        assert (blocker["op"] in names, blocker["verdict"]) == (True, entry["expect"])


def test_an_untraceable_lowering_is_told_from_a_data_dependent_op(run):
    rows = {row["op"]: row for row in run["ranking"] if row["mode"] == "jit"}
    assert "depends on the data" in rows["aten.nonzero"]["advice"]
    lowering = rows["aten._embedding_bag_forward_only"]
    assert lowering["advice"] is None
    assert lowering["detail"].startswith("it cannot be traced")


def test_every_blocker_has_a_repro(run):
    in_calls = {row["id"] for row in run["ranking"] if row["kind"] != "program"}
    assert {row["id"] for row in run["guidance"]} == in_calls
    assert {bool(e["repro"]) for row in run["guidance"] for e in row["explanations"]} == {True}
    (script,) = (run["folder"] / "repro").glob("*detach*")
    assert (
        "not close"
        in subprocess.run([sys.executable, script], capture_output=True, text=True).stderr
    )


def test_autocast_is_checked(run):
    assert run["by_key"]["mixed", "torchax", "jit"]["status"] == "ready"


def test_a_slice_with_a_tensor_for_its_bound_fails_once_it_is_used(run):
    """torchax puts the slicing off, so the call alone is right."""
    (blocker,) = run["by_key"]["cropped", "torchax", "train"]["blockers"]
    assert (blocker["kind"], blocker["calls"][0]["sites"][0]["source"]) == (
        "subgraph",
        "cropped.py:6",
    )
    assert run["by_key"]["cropped", "torchax", "jit"]["status"] == "blocked"


@pytest.mark.long
def test_torch_xla_compiles_and_differentiates(tmp_path):
    run = check(
        tmp_path,
        CASES / "straight_through_rounder.py",
        "--backend",
        "torch_xla",
        "--mode",
        "jit,train",
    )
    assert [(row["status"], row["whole_model"]) for row in run["models"]] == [
        ("ready", "passed")
    ] * 2
    again = check(
        tmp_path,
        CASES / "straight_through_rounder.py",
        "--backend",
        "torch_xla",
        "--mode",
        "jit",
        "--no-whole-model",
    )
    assert again["cases"]["run"] == 0


@pytest.mark.long
def test_opinfo_entries_and_models_in_bfloat16(tmp_path):
    model = write_model(tmp_path, "model", "return x.logcumsumexp(-1)")
    targets = (model, "opinfo:tanh", "opinfo:bitwise_and", "opinfo:nn.functional.ctc_loss")
    run = check(tmp_path, *targets, "--samples", 2, "--dtype", "bf16", "--mode", "eager")
    statuses = {row["model"]: row["status"] for row in run["models"]}
    assert (statuses["opinfo:tanh"], statuses["opinfo:bitwise_and"]) == ("ready", "untraced")
    assert blockers(run["models"][0]) == {("aten.logcumsumexp", "error", "lowering")}
    assert {"bfloat16" in row["call"] for row in run["verdicts"]} == {True}


@pytest.mark.long
def test_a_probe_finds_a_latent_fault_that_blocks_nothing(tmp_path):
    model = write_model(tmp_path, "model", "return x.logcumsumexp(1)")
    run = check(tmp_path, model, "--probe", "--mode", "eager", guides=True)
    assert (run["models"][0]["status"], run["ranking"]) == ("ready", [])
    (latent,) = run["latent"]
    assert "dim=-1" in {found["probe"] for found in latent["probes"]}
    assert "saw it exit 1" in (tmp_path / "guides" / "model.md").read_text()


@pytest.mark.long
def test_coverage_puts_the_table_beside_the_evidence(tmp_path):
    calls = "x.tanh(), x.logcumsumexp(-1), x.clone().exp_(), torch.tensor([1], device=x.device)"
    model = write_model(tmp_path, "model", f"return {calls}")
    done = opcov("coverage", model, "--mode", "eager", "--json", "--out", tmp_path)
    (found,) = json.loads(done.stdout)["coverage"]
    ops = {row["op"]: (row["support"], row["seen"]) for row in found["ops"]}
    assert ops["aten.tanh"] == ("lowered", "right")
    assert ops["aten.logcumsumexp"] == ("lowered", "fails")
    assert ops["aten.exp_"] == ("absent", "fails")
    assert ops["torch.tensor"] == ("unknown", "right")
    assert ops["aten.cos"] == ("lowered", "never run")
    unreached = {row["op"] for row in found["unreached"]}
    assert "aten.cos" in unreached and "aten.logcumsumexp" not in unreached
