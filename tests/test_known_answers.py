"""Models whose fate on the real backends is known."""

import json

import pytest
from helpers import CASES, blockers, check

from opcov.records import MODES

ENTRIES = [e for e in json.loads((CASES / "expected.json").read_text()) if e["mode"] in MODES]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    def run(backend, *others):
        files = sorted({CASES / e["file"] for e in ENTRIES if others or e["backend"] == backend})
        options = [part for name in (backend, *others) for part in ("--backend", name)]
        return check(tmp_path_factory.mktemp("out"), *files, *options)

    return {"torchax": run("torchax", "device:cpu"), "torch_xla": run("torch_xla")}


@pytest.mark.parametrize("entry", ENTRIES, ids=lambda e: f"{e['file']}-{e['backend']}-{e['mode']}")
def test_verdict_and_blame(runs, entry):
    backend = entry["backend"]
    row = runs[backend]["by_key"][entry["file"].removesuffix(".py"), backend, entry["mode"]]
    assert row["whole_model"] == "passed"
    if entry["expect"] in ("ok", "fallback"):
        assert row["status"] == "ready"
        named = row["fallbacks"]
    else:
        assert row["status"] == "blocked"
        assert len(row["blockers"]) == len(entry["ops"])
        assert entry["expect"] in {blocker["verdict"] for blocker in row["blockers"]}
        named = row["blockers"]
    for names in entry["ops"]:
        assert {item["op"] for item in named} & set(names)


def test_the_cpu_control_passes_everything(runs):
    run = runs["torchax"]
    assert {v["verdict"] for v in run["verdicts"] if v["backend"] == "device:cpu"} == {"ok"}
    rows = [row for row in run["models"] if row["backend"] == "device:cpu"]
    others = [(row["model"], row["mode"]) for row in rows if row["status"] != "ready"]
    assert others == [("early_exit_net", "export")]


def test_a_model_that_does_not_export_says_why(runs):
    row = runs["torchax"]["by_key"]["early_exit_net", "torchax", "export"]
    assert (row["status"], row["whole_model"]) == ("untraced", "not_run")
    assert "torch.export failed" in row["reason"]


def test_composites_that_fail_in_one_lowering_are_one_blocker(runs):
    ranking = [r for r in runs["torchax"]["ranking"] if r["mode"] == "eager"]
    (convolution,) = [row for row in ranking if row["op"] == "aten.convolution"]
    assert convolution["models"] == ["early_exit_net", "segmentation_neck"]


def test_a_blocker_points_at_its_source_and_its_call(runs):
    run = runs["torchax"]
    (blocker,) = run["by_key"]["inception_pool", "torchax", "eager"]["blockers"]
    file, line = blocker["source"].split(":")
    lines = (CASES / run["backends"][0]["folder"] / ".." / file).read_text().splitlines()
    assert "avg_pool" in lines[int(line) - 1]
    (call,) = blocker["calls"]
    assert call["op"] == "torch.nn.functional.avg_pool2d"
    assert call["sites"][0]["module"] == "pool"
    assert call["sites"][0]["source"].startswith("inception_pool.py:")


def test_torch_xla_names_its_counter(runs):
    row = runs["torch_xla"]["by_key"]["integral_image", "torch_xla", "eager"]
    assert blockers(row) == {("aten.cumsum", "wrong", "lowering")}
    assert row["blockers"][0]["source"] == "xla::cumsum"
