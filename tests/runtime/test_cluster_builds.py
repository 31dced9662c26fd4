"""A cluster tests the build that the user chose on the client, or the run is refused."""

import os
import subprocess
import sys

import pytest
from distributed import Client
from helpers import opcov, write_model

from opcov.records.backends import Settings
from opcov.runtime import cluster_builds


@pytest.fixture
def edited(torchax_checkout):
    lowerings = torchax_checkout / "torchax" / "ops" / "jaten.py"
    text = lowerings.read_text()
    assert "jax.nn.relu(self)" in text
    lowerings.write_text(text.replace("jax.nn.relu(self)", "jax.nn.relu(self) + 1"))
    return torchax_checkout


@pytest.fixture
def address(edited, tmp_path, unused_port):
    """A cluster whose one node has the edited torchax."""
    address = f"tcp://127.0.0.1:{unused_port}"
    local = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")
    roles = (("scheduler", "--port", str(unused_port)), ("worker", address, "--no-nanny"))
    env = os.environ | {"PYTHONPATH": str(edited)}
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "dask", *role, *local],
            env=env,
            cwd=tmp_path,
            stderr=subprocess.DEVNULL,
        )
        for role in roles
    ]
    try:
        with Client(address, timeout=60) as client:
            client.wait_for_workers(1, 60)
        yield address
    finally:
        for process in processes:
            process.kill()
            process.wait()


@pytest.mark.long
def test_a_node_with_another_build_is_refused(address, edited, tmp_path):
    model = write_model(tmp_path, "model", "return x.relu()")
    assert opcov("trace", model, "--mode", "eager", "--out", tmp_path / "traces").returncode == 0

    def run(**env):
        options = ("--mode", "eager", "--no-guides", "--scheduler", address)
        return opcov("check", tmp_path / "traces", *options, "--out", tmp_path / "out", env=env)

    done = run(PYTHONPATH=str(edited))
    assert done.returncode == 0 and "1 wrong" in done.stdout, done.stderr
    done = run()
    assert done.returncode == 2
    assert "site-packages/torchax" in done.stderr and str(edited) in done.stderr
    done = run(PYTHONPATH=str(edited), XLA_FLAGS="--xla_cpu_enable_fast_math=true")
    assert done.returncode == 2 and "XLA_FLAGS" in done.stderr


def test_what_the_client_has_chosen(edited, tmp_path, monkeypatch):
    plain = cluster_builds.sources("torchax", Settings())
    assert set(plain) == {"opcov", "torchax"} and not plain["torchax"].binaries
    assert set(cluster_builds.sources("torchax@/only/on/the/nodes", Settings())) == {"opcov"}

    monkeypatch.chdir(edited)
    here = cluster_builds.sources("torchax", Settings())["torchax"]
    assert here.place == str(edited / "torchax") and here.python != plain["torchax"].python

    monkeypatch.chdir(tmp_path)
    for name in ("patch", "helper", "sitecustomize"):
        (edited / f"{name}.py").touch()
    monkeypatch.setenv("PYTHONPATH", str(edited))
    found = cluster_builds.sources("torchax", Settings(imports=("patch",)))
    assert found["torchax"] == here
    assert found["patch"].is_needed and found["start-up code"].is_needed
    assert not found["helper"].is_needed


def test_a_client_without_the_backend_leaves_it_to_the_nodes(tmp_path, monkeypatch):
    monkeypatch.setenv("OPCOV_ENV_DIR", str(tmp_path))
    assert set(cluster_builds.sources("torch_xla", Settings())) == {"opcov"}


def test_variables_that_describe_the_client_machine_are_its_own(monkeypatch):
    for name in ("CUDA_VISIBLE_DEVICES", "PYTORCH_VERSION", "JAX_COMPILATION_CACHE_DIR", "JAX_X"):
        monkeypatch.setenv(name, "1")
    assert [name for name, value in cluster_builds.variables().items() if value == "1"] == ["JAX_X"]
