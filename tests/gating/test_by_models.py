"""The gate, on a copy of torchax that the tests edit."""

import json
import os
import shlex
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from helpers import ROOT, opcov, write_model

WRONG_TANH = "\n@op(torch.ops.aten.tanh)\ndef _edited_tanh(x):\n  return 1.01 * jnp.tanh(x)\n"
ADDED_EXP_ = (
    "\n@op(torch.ops.aten.exp_, is_jax_function=False)\n"
    "def _added_exp_(x):\n  return x.copy_(x.exp())\n"
)


def edit(checkout, text):
    with (checkout / "torchax" / "ops" / "jaten.py").open("a") as file:
        file.write(text)


def test_from_a_first_baseline_to_a_regression_and_a_fix(tmp_path, torchax_checkout):
    env = {"PYTHONPATH": str(torchax_checkout)}
    baseline = tmp_path / "opcov.baseline"

    def gate(*arguments):
        return opcov("gate", "--baseline", baseline.name, *arguments, cwd=tmp_path, env=env)

    healthy = write_model(tmp_path, "healthy", "return x.tanh() + x.sin()")
    blocked = write_model(tmp_path, "blocked", "return (x * x).exp_(), x.logcumsumexp(-1)")
    assert gate(healthy, blocked, "--mode", "eager", "--update").returncode == 0
    healthy.unlink()
    blocked.unlink()
    assert str(tmp_path) not in baseline.read_text()
    lines = baseline.read_text().splitlines()
    baseline.write_text("\r\n".join(line + " # Ours." * line.startswith("known") for line in lines))

    edit(torchax_checkout, WRONG_TANH + ADDED_EXP_)
    done = gate("--markdown", "gate.md", "--junit", "gate.xml")
    assert done.returncode == 1
    assert done.stdout.startswith(
        "The gate fails: this change breaks aten.tanh, and with it healthy; fixes aten.exp_"
    )
    assert "4 came from the cache" in done.stdout
    assert "```python" in (tmp_path / "gate.md").read_text()
    assert ElementTree.parse(tmp_path / "gate.xml").find("testsuite").get("failures") == "2"
    repro = shlex.split(done.stdout.partition("Repro:")[2].splitlines()[0])
    assert (
        subprocess.run(repro, cwd=tmp_path, env=os.environ | env, capture_output=True).returncode
        == 1
    )

    (regression,) = json.loads((tmp_path / "opcov-out" / "gate.json").read_text())["regressions"]
    assert (regression["op"], regression["kind"]) == ("aten.tanh", "wrong")
    assert regression["source"].startswith("torchax/ops/jaten.py:")

    done = gate("--op", "exp_")
    assert (done.returncode, done.stdout.splitlines()[0]) == (
        1,
        "Good news: this change fixes aten.exp_. Record that with: "
        "opcov gate --baseline opcov.baseline --op exp_ --update",
    )
    edit(torchax_checkout, "import fractions\n")
    found = json.loads(gate("--op", "exp_", "--allow-stale", "--json").stdout)
    assert (found["passed"], found["regressions"], found["untested"]) == (True, [], [])
    report = (tmp_path / "opcov-out" / "gate.md").read_text()
    assert "differed in shared code in torchax/ops/jaten.py." in report
    assert gate("--op", "exp_", "--update").returncode == 0
    (known,) = (line for line in baseline.read_text().splitlines() if line.startswith("known"))
    assert "aten.logcumsumexp error" in known and known.endswith("# Ours.")


@pytest.mark.long
def test_against_another_build(tmp_path, torchax_checkout):
    edit(torchax_checkout, WRONG_TANH + ADDED_EXP_)
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\nPYTHONPATH={torchax_checkout} exec {sys.executable} "$@"\n')
    python.chmod(0o755)
    model = write_model(tmp_path, "model", "return x.tanh(), x.logcumsumexp(-1)")
    builds = ("--backend", f"torchax@{python}", "--against", f"torchax@{sys.executable}")
    done = opcov("gate", model, "--mode", "eager", "--no-guides", *builds, cwd=tmp_path)
    assert done.returncode == 1
    assert "breaks aten.tanh, and with it model" in done.stdout
    assert "logcumsumexp" not in done.stdout


@pytest.mark.parametrize("fault", ["wrong", "hang"])
@pytest.mark.long
def test_a_fault_that_shows_once_is_flaky_and_passes(tmp_path, fault):
    env = {"PYTHONPATH": str(ROOT / "tests" / "plugin"), "ONCE_MARKER": str(tmp_path / "marker")}
    common = ("--baseline", tmp_path / "baseline", "--timeout", 3)
    model = write_model(tmp_path, "model", "return x.sinh()")
    assert (
        opcov(
            "gate", model, "--backend", "faulty", "--mode", "eager", *common, "--update", env=env
        ).returncode
        == 0
    )
    (tmp_path / "marker").write_text(fault)
    done = opcov("gate", *common, env=env)
    assert done.returncode == 0
    assert "aten.sinh is flaky" in done.stdout


@pytest.mark.long
def test_faults_that_need_an_earlier_case_do_not_confirm_each_other(tmp_path):
    env = {"PYTHONPATH": str(ROOT / "tests" / "plugin")}
    common = ("--baseline", tmp_path / "baseline", "--workers", 1, "--backend", "faulty")
    model = write_model(tmp_path, "model", "return [x.repeat(n, 1).asinh() for n in range(1, 10)]")
    assert opcov("gate", model, "--mode", "eager", *common, "--update", env=env).returncode == 0
    done = opcov("gate", *common, env=env | {"WEARS_OUT": "1"})
    assert done.returncode == 0
    assert "aten.asinh is flaky" in done.stdout
