"""The gate on a mock accelerator: JAX's CPU under another name, which admits one process."""

import os
import sys

import pytest
from helpers import opcov, write_model

DEVICE = """
import fcntl, functools, os, jax

@functools.cache
def _open():
    global _held
    _held = open(os.environ["MOCK_DEVICE"], "a", buffering=1)
    fcntl.flock(_held, fcntl.LOCK_EX | fcntl.LOCK_NB)
    print("opened", file=_held)
    return "tpu"

if os.environ.get("MOCK_DEVICE"):
    jax.default_backend = _open
"""
COMMON = ("--import", "mock_device", "--no-guides")


@pytest.fixture
def device(tmp_path, torchax_checkout):
    """The variables under which the edited checkout runs on the device."""
    (tmp_path / "mock_device.py").write_text(DEVICE)
    lowerings = torchax_checkout / "torchax" / "ops" / "jaten.py"
    lowerings.write_text(lowerings.read_text().replace("jnp.tanh(self)", "jnp.sinh(self)"))
    paths = os.pathsep.join(map(str, (torchax_checkout, tmp_path)))
    return {"PYTHONPATH": paths, "MOCK_DEVICE": str(tmp_path / "device"), "JAX_PLATFORMS": ""}


@pytest.mark.long
def test_the_base_and_the_work_tree_take_turns(tmp_path, torchax_checkout, device):
    done = opcov("gate", "--base", "HEAD", *COMMON, cwd=torchax_checkout, env=device)
    assert done.stdout.startswith("The gate fails: this change breaks aten.tanh"), done.stderr
    assert (tmp_path / "device").read_text().count("opened") > 2


@pytest.mark.long
def test_two_builds_take_turns(tmp_path, device):
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\nPYTHONPATH={tmp_path} exec {sys.executable} "$@"\n')
    python.chmod(0o755)
    model = write_model(tmp_path, "model", "return x.tanh()")
    builds = ("--backend", f"torchax@{sys.executable}", "--against", f"torchax@{python}")
    done = opcov("gate", model, "--mode", "eager", *builds, *COMMON, cwd=tmp_path, env=device)
    assert "breaks aten.tanh, and with it model" in done.stdout, done.stderr


@pytest.mark.long
def test_a_baseline_holds_only_on_its_platform(tmp_path, device):
    baseline = tmp_path / "baseline"

    def gate(*arguments, **variables):
        arguments = ("gate", "--baseline", baseline, *arguments, *COMMON)
        return opcov(*arguments, cwd=tmp_path, env=device | variables)

    model = write_model(tmp_path, "model", "return x.sin()")
    assert gate(model, "--mode", "eager", "--update").returncode == 0
    done = gate(MOCK_DEVICE="")
    assert done.returncode == 2
    assert "torchax runs on cpu here, and the baseline is for tpu" in done.stderr
    # As a baseline was before it recorded its platform.
    baseline.write_text(baseline.read_text().replace(" platform=tpu", ""))
    assert gate(MOCK_DEVICE="").returncode == 0
