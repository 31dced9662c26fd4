"""Shards, a Dask cluster on loopback, and backends from other packages."""

import json
import os
import shutil
import subprocess
import sys
import time
from dataclasses import replace

import psutil
import pytest
import uv
from distributed import Client
from helpers import COMMAND, ROOT, blockers, check, opcov, write_model

from opcov import OpcovError
from opcov.formats.runfile import read_run
from opcov.records.options import Scope
from opcov.results.merging import merge

PLUGIN = {"PYTHONPATH": str(ROOT / "tests" / "plugin")}
OPTIONS = ("--backend", "faulty", "--mode", "eager")


@pytest.fixture(scope="module")
def traces(tmp_path_factory):
    folder = tmp_path_factory.mktemp("traces")
    bodies = {
        "many": "return [(x * n).cosh() for n in range(1, 40)]",
        "crashes": "return -x",
        "plain": "return x * 1",
    }
    models = [write_model(folder, name, body) for name, body in bodies.items()]
    assert opcov("trace", *models, "--mode", "eager", "--out", folder).returncode == 0
    return folder


@pytest.fixture(scope="module")
def local(traces, tmp_path_factory):
    return check(tmp_path_factory.mktemp("local"), traces, *OPTIONS, env=PLUGIN)


def essence(run):
    verdicts = {(row["case"], row["verdict"], *sorted(row["models"])) for row in run["verdicts"]}
    return verdicts, run["models"], run["ranking"], run["cases"]


@pytest.mark.long
def test_shards_merge_into_the_whole_run(traces, local, tmp_path):
    for i in (1, 2):
        check(tmp_path / str(i), traces, *OPTIONS, "--shard", f"{i}/2", env=PLUGIN)
    shards = [read_run(tmp_path / name) for name in "12"]
    done = opcov("merge", tmp_path / "2", tmp_path / "1", "--out", tmp_path)
    assert done.returncode == 0
    assert essence(json.loads((tmp_path / "run.json").read_text())) == essence(local)
    for given, words in (
        ({"a": shards[0]}, "incomplete"),
        ({"a": shards[0], "b": shards[0]}, "both shard 1"),
        ({"a": shards[0], "b": replace(shards[1], modes=("jit",))}, "differ in their modes"),
        (
            {"a": shards[0], "b": replace(shards[1], options=Scope(("eager",), pretrained=True))},
            "differ in their options",
        ),
        ({"a": shards[0], "b": read_run(local["folder"])}, "not a shard"),
    ):
        with pytest.raises(OpcovError, match=words):
            merge(given)


@pytest.fixture
def cluster(tmp_path, unused_port):
    """Yields the scheduler's address, and a function that starts a worker and waits for it."""
    address, processes = f"tcp://127.0.0.1:{unused_port}", []

    def start(*arguments, **env):
        command = [
            sys.executable,
            "-m",
            "dask",
            *arguments,
            "--host",
            "127.0.0.1",
            "--no-dashboard",
        ]
        processes.append(
            subprocess.Popen(
                command, env=os.environ | PLUGIN | env, cwd=tmp_path, stderr=subprocess.DEVNULL
            )
        )
        return processes[-1]

    def add_worker(**env):
        before = len(client.nthreads())
        worker = start(
            "worker",
            address,
            "--nthreads",
            "1",
            "--no-nanny",
            "--dashboard-address",
            "127.0.0.1:0",
            **env,
        )
        client.wait_for_workers(before + 1, 60)
        return worker

    try:
        start("scheduler", "--port", str(unused_port), "--dashboard-address", "127.0.0.1:0")
        with Client(address, timeout=60) as client:
            yield address, add_worker
    finally:
        for process in processes:
            process.kill()
            process.wait()


@pytest.mark.long
def test_a_cluster_that_loses_a_worker_gives_the_local_verdicts(traces, local, cluster, tmp_path):
    address, add_worker = cluster
    marker = tmp_path / "busy"
    survivor, victim = add_worker(), add_worker(STALL_MARKER=str(marker))
    command = [
        *COMMAND,
        "check",
        traces,
        *OPTIONS,
        "--no-guides",
        "--scheduler",
        address,
        "--out",
        tmp_path,
    ]
    with subprocess.Popen(command, env=os.environ | PLUGIN, stdout=subprocess.DEVNULL) as run:
        while not marker.exists() and run.poll() is None:
            time.sleep(0.1)
        assert run.poll() is None
        victim.kill()
        assert run.wait(300) == 0
    assert essence(json.loads((tmp_path / "run.json").read_text())) == essence(local)
    assert survivor.poll() is None
    assert not psutil.Process(survivor.pid).children()

    add_worker(FAULTY_VERSION="2")
    done = opcov("check", traces, *OPTIONS, "--scheduler", address, "--out", tmp_path, env=PLUGIN)
    assert done.returncode == 2
    assert "The nodes' backends differ" in done.stderr


def test_the_example_plug_in(tmp_path):
    source = shutil.copytree(ROOT / "examples" / "numpy_backend", tmp_path / "source")
    install = [
        uv.find_uv_bin(),
        "pip",
        "install",
        "--quiet",
        "--no-build-isolation",
        "--python",
        sys.executable,
    ]
    subprocess.run([*install, "--target", tmp_path / "site", source], check=True)
    model = write_model(tmp_path, "model", "return (x @ x.t()).tanh().exp()")
    run = check(
        tmp_path,
        model,
        "--backend",
        "numpy",
        "--mode",
        "eager",
        env={"PYTHONPATH": str(tmp_path / "site")},
    )
    assert blockers(run["models"][0]) == {("aten.exp", "missing", "lowering")}
    assert run["models"][0]["whole_model"] == "passed"


def test_a_module_is_imported_before_the_device_starts(traces, tmp_path):
    (tmp_path / "registers.py").write_text("raise ImportError('no such accelerator')")
    options = ("--backend", "device:cpu", "--import", "registers", "--out", tmp_path)
    done = opcov("check", traces, *options, env={"PYTHONPATH": str(tmp_path)})
    assert done.returncode == 2
    assert "no such accelerator" in done.stderr
