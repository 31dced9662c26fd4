"""The bundled set, as `make report` runs it."""

import json
import os
import subprocess
import sys

import msgspec
import pytest
from helpers import ROOT, check, opcov

from opcov.records.traces import Site
from opcov.runtime.environments import resolve_backend


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    done = opcov("check", cwd=folder)
    assert done.returncode == 0, done.stderr
    return done.stdout, json.loads((folder / "opcov-out" / "run.json").read_text())


def reproduced(backend):
    command = [
        resolve_backend(backend).python,
        ROOT / "tests/checking/starter_failures.py",
        backend,
    ]
    env = {**os.environ, **resolve_backend(backend).environment()}
    lines = subprocess.run(command, capture_output=True, text=True, env=env).stdout.splitlines()
    return {line.split(":")[0] for line in lines if not line.endswith(": right")}


@pytest.mark.long
def test_the_summary_fits_one_screen(report):
    lines = report[0].splitlines()
    assert len(lines) <= 40
    assert any(line.startswith("fix next") for line in lines)


@pytest.mark.long
def test_every_blocker_reproduces_without_opcov(report):
    assert {entry["op"] for entry in report[1]["ranking"]} == reproduced("torchax")


@pytest.mark.long
def test_the_blocker_on_torch_xla_reproduces_without_opcov(tmp_path):
    run = check(tmp_path, "starter:tacotron2", "--backend", "torch_xla")
    assert {entry["op"] for entry in run["ranking"]} == reproduced("torch_xla")


@pytest.mark.long
def test_under_one_percent_is_unchecked(report):
    verdicts = [row["verdict"] for row in report[1]["verdicts"]]
    assert verdicts.count("unchecked") < len(verdicts) / 100


@pytest.mark.long
def test_the_cpu_control_passes_every_case(tmp_path):
    run = check(tmp_path, "--backend", "device:cpu")
    assert {row["verdict"] for row in run["verdicts"]} == {"ok"}


@pytest.mark.long
def test_the_detection_benchmark_runs():
    command = [
        sys.executable,
        ROOT / "benchmarks/call_faults/run.py",
        "--model",
        "vit",
        "--op",
        "*norm",
    ]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "Caught: wrong epsilon" in printed
    assert "missed" not in printed
    assert "false alarm:" not in printed


@pytest.mark.long
def test_every_blocker_has_a_repro(report):
    explanations = [found for row in report[1]["guidance"] for found in row["explanations"]]
    assert len(explanations) >= len(report[1]["ranking"])
    assert [found["obstacle"] for found in explanations if not found["repro"]] == []


def test_a_site_has_both_keys_though_a_trace_leaves_out_defaults():
    read = msgspec.json.decode(b'{"source": "model.py:3"}', type=Site)
    assert json.loads(msgspec.json.encode(read)) == {"module": "", "source": "model.py:3"}
