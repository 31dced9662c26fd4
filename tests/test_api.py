import copy
import os
import subprocess
import sys
import threading
import zipfile
from pathlib import Path

import nbclient
import nbformat
import pytest
import torch
from helpers import ROOT, check
from torch import nn

import opcov


def test_check_returns_tables_and_leaves_the_module_alone(tmp_path):
    module, inputs = nn.Sequential(nn.ReLU(inplace=True), nn.BatchNorm1d(4)), torch.randn(6, 4)
    before, random_state = copy.deepcopy((module.state_dict(), inputs)), torch.get_rng_state()
    run = opcov.check(module, (inputs,))

    assert module.training
    torch.testing.assert_close((module.state_dict(), inputs), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert not {"jax", "torchax"} & sys.modules.keys()
    assert list(run.models.status) == ["blocked", "blocked"]
    assert set(run.ops.op[run.ops["mode"] == "eager"]) == {"aten.native_batch_norm"}
    assert set(run.cases.verdict) == {"ok", "wrong"}
    assert "Sequential" in repr(run)
    run.save(tmp_path)
    assert opcov.Run.load(tmp_path).ops.equals(run.ops)
    assert (tmp_path / "guides" / "Sequential.md").read_text() == run.guide("Sequential")


def test_bad_input_raises_opcovs_own_error():
    with pytest.raises(opcov.OpcovError, match=r"must be a torch\.nn\.Module"):
        opcov.check(torch.sin, (torch.ones(1),))
    with pytest.raises(opcov.OpcovError, match="traces on the CPU"):
        opcov.check(nn.Linear(1, 1, device="meta"), torch.ones(1), backend="device:cpu")


def run_example(name):
    command = [sys.executable, ROOT / "examples" / name]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


@pytest.mark.long
def test_example_of_your_own_model(tmp_path):
    run = check(tmp_path, ROOT / "examples" / "your_own_model.py")
    assert {row["op"] for row in run["ranking"]} == {"aten.avg_pool2d", "aten.adaptive_max_pool2d"}


@pytest.mark.long
def test_example_of_the_python_api():
    assert "aten.convolution is wrong at torchax/ops/jaten.py" in run_example("python_api.py")


@pytest.mark.long
def test_example_of_two_backends():
    rows = {
        line.split()[0]: line.split()[1:] for line in run_example("two_backends.py").splitlines()
    }
    assert rows["backend"] == ["torch_xla", "torchax"]
    assert rows["torch.Tensor.exp_"] == ["ok", "missing"]
    assert rows["torch.nn.functional.adaptive_avg_pool2d"] == ["fallback", "ok"]


def test_the_wheel_holds_one_package_and_runs_alone(tmp_path):
    build = [sys.executable, "-m", "uv", "build", "--quiet", "--out-dir", tmp_path, ROOT]
    subprocess.run(build, check=True)
    (wheel,) = tmp_path.glob("*.whl")
    site = tmp_path / "site"
    zipfile.ZipFile(wheel).extractall(site)
    assert {path.name for path in site.iterdir()} == {
        "opcov",
        f"opcov-{opcov.__version__}.dist-info",
    }
    targets = (ROOT / "examples" / "your_own_model.py", "starter:vit")
    run = check(tmp_path / "out", *targets, "--backend", "device:cpu", cwd=site)
    assert {row["status"] for row in run["models"]} == {"ready"}
    sources = {path.relative_to(ROOT / "opcov") for path in files_under(ROOT / "opcov")}
    sources = {path for path in sources if "ruff" not in str(path)}
    assert sources == {path.relative_to(site / "opcov") for path in files_under(site / "opcov")}


def files_under(folder):
    walk = os.walk(folder, followlinks=True)
    return [Path(at, name) for at, _, names in walk if "__pycache__" not in at for name in names]


@pytest.mark.long
def test_the_notebook_runs_with_torchax_enabled():
    notebook = nbformat.read(ROOT / "examples" / "notebook.ipynb", 4)
    nbclient.NotebookClient(notebook, timeout=300).execute()
    (shown,) = (output for output in notebook.cells[2].outputs if "data" in output)
    assert "<table" in shown.data["text/html"]
    assert "blocked by 1 (live)" in shown.data["text/plain"]
    assert "aten.exp_" in shown.data["text/plain"]
    assert "before moving them" in notebook.cells[4].outputs[-1].text


def test_a_module_that_cannot_be_pickled_is_replayed():
    module = nn.Linear(2, 2)
    module.lock = threading.Lock()
    run = opcov.check(module, torch.ones(2), backend="device:cpu", mode="eager")
    assert (run.models.status[0], run.models.evidence[0]) == ("ready", "replay")
    assert "cannot be pickled" in repr(run)
