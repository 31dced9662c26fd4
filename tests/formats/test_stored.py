"""Files that earlier releases wrote."""

import json
import lzma

from helpers import ROOT

from opcov import Run
from opcov.formats.baseline import read_baseline
from opcov.formats.tracefile import read_trace
from opcov.records.verdicts import State

STORED = ROOT / "tests" / "stored"


def test_a_format_1_trace_keeps_its_case_ids():
    uses = read_trace(STORED / "format-1-trace.json").modes["eager"].uses
    verdicts = json.loads((STORED / "format-1-run.json").read_text())["verdicts"]
    assert [use.case.id for use in uses] == [row["case"] for row in verdicts]


def test_the_first_runs_open_and_render(tmp_path):
    run = Run.load(STORED / "format-1-run.json")
    run.save(tmp_path)
    assert list(run.ops.op) == ["aten.avg_pool2d"]
    assert "ceil_mode" in run.guide("inception_pool")
    assert "aten.avg_pool2d" in repr(run)
    assert run.latent.empty


def test_a_format_1_baseline():
    entries = read_baseline(STORED / "format-1.baseline").entries.values()
    assert {entry.state for entry in entries} == {State("wrong", ("aten.avg_pool2d",))}


def holds(new, old):
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == old


def released_run():
    return json.loads(lzma.decompress((STORED / "run-1.json.xz").read_bytes()))


def test_a_released_run_opens_whole(tmp_path):
    for document in (released_run(), json.loads((STORED / "run-1-shard.json").read_text())):
        Run(document).save(tmp_path)
        assert holds(json.loads((tmp_path / "run.json").read_text()), document)


def test_a_format_2_trace_keeps_its_case_ids():
    trace, verdicts = read_trace(STORED / "trace-2.json"), released_run()["verdicts"]
    for mode, recording in trace.modes.items():
        own = {v["case"] for v in verdicts if v["mode"] == mode and trace.model in v["models"]}
        assert {use.case.id for use in recording.uses} == own != set()
