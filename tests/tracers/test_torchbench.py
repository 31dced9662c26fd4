"""The loader and the ledger, on a small suite with TorchBench's interface, and the bundle."""

import csv
import textwrap

import pytest
from helpers import check, opcov

from opcov.tracers import targets
from opcov.tracers.torchbench import suite

TEMPLATE = """
import pathlib, socket, time
import torch

class Model:
    DEFAULT_EVAL_BSIZE = 32

    def __init__(self, test, device, batch_size=None, extra_args=[]):
        self.module = torch.nn.Linear(4, 3)
{body}
        self.module.to(device)
        self.inputs = (torch.randn(batch_size, self.module.in_features, device=device),)

    def get_module(self):
        return self.module, self.inputs
"""
MODELS = {
    "models/plain": "pass",
    "models/downloads": "self.module.load_state_dict(torch.hub.load_state_dict_from_url('w.pt'))",
    "models/wants_cuda": "assert device == 'cuda', 'it needs CUDA'\ntorch.ones(1).cuda()",
    "models/large": "layers = (torch.nn.Linear(4096, 4096) for _ in range(64))\n"
    "self.module = torch.nn.Sequential(*layers)\nself.module.in_features = 4096",
    "models/writes_beside": "pathlib.Path(__file__).with_name('log.txt').write_text('')",
    "models/writes_inside": "pathlib.Path('README.md').write_text('')",
    "models/goes_online": "socket.create_connection(('127.0.0.1', PORT))",
    "models/no_package": "import a_package_that_nobody_has",
    "models/no_data": "open('pictures/1.jpg')",
    "models/real_gpu": "raise RuntimeError('no CUDA kernel image')",
    "models/hoards": "hoard = [torch.ones(1 << 25) for _ in range(40)]\ntime.sleep(60)",
    "canary_models/hangs": "time.sleep(600)",
}


@pytest.fixture(scope="module")
def checkout(tmp_path_factory, unused_port):
    root = tmp_path_factory.mktemp("checkout")
    for name, body in MODELS.items():
        folder = root / "torchbenchmark" / name
        folder.mkdir(parents=True)
        body = textwrap.indent(body.replace("PORT", str(unused_port)), " " * 8)
        (folder / "__init__.py").write_text(TEMPLATE.format(body=body))
    (root / "torchbenchmark" / "__init__.py").touch()
    (root / "README.md").write_text("A suite.")
    return root


def contents(root):
    return {path: path.is_file() and path.read_bytes() for path in root.rglob("*")}


@pytest.fixture(scope="module")
def run(checkout, tmp_path_factory):
    before, out = contents(checkout), tmp_path_factory.mktemp("out")
    limits = ("--trace-timeout", 20, "--memory", 2)
    run = check(
        out,
        "torchbench:*",
        "--torchbench",
        checkout,
        "--backend",
        "device:cpu",
        "--mode",
        "eager",
        *limits,
    )
    assert contents(checkout) == before
    with (out / "ledger.csv").open() as file:
        return run | {
            "ledger": {row["model"].partition(":")[2]: row for row in csv.DictReader(file)}
        }


@pytest.mark.long
def test_every_entry_is_traced_or_has_a_cause_and_a_way_out(run, checkout):
    assert {name: row["cause"] for name, row in run["ledger"].items()} == {
        **dict.fromkeys(("plain", "downloads", "wants_cuda", "large", "writes_beside"), ""),
        "writes_inside": "other",
        "goes_online": "data",
        "no_package": "missing package",
        "no_data": "data",
        "real_gpu": "CUDA",
        "hoards": "memory",
        "hangs": "time",
    }
    for row in run["ledger"].values():
        assert bool(row["error"]) == bool(row["way_out"]) == (row["traced"] == "False")
        assert str(checkout) not in row["error"]
    assert sum(row["status"] == "ready" for row in run["models"]) == 5


@pytest.mark.parametrize(
    ("model", "column", "words"),
    [
        ("plain", "notes", "a batch of 2 in place of 32"),
        ("downloads", "notes", "random weights in place of downloaded"),
        ("wants_cuda", "notes", "CUDA redirected"),
        ("large", "notes", "large weights are mapped"),
        ("goes_online", "error", "there is no network"),
        ("writes_inside", "error", "does not write into the checkout"),
        ("hangs", "group", "canary_models"),
    ],
)
@pytest.mark.long
def test_what_was_done_is_recorded(run, model, column, words):
    assert words in run["ledger"][model][column]


def test_a_folder_that_is_no_checkout_is_refused(tmp_path):
    done = opcov("check", "torchbench:*", "--torchbench", tmp_path)
    assert done.returncode == 2
    assert "not a TorchBench checkout" in done.stderr


def test_the_bundle_accounts_for_the_suite():
    traces = targets.resolve(["torchbench:*"])
    models = [trace for trace in traces if trace.group == "models"]
    assert (len(models), len(traces)) == (104, 129)
    assert sum(not trace.modes["eager"].error for trace in models) >= 100
    assert sum(not trace.modes["export"].error for trace in models) >= 65
    trained = [t for t in models if any(use.case.call.wrt for use in t.modes["train"].uses)]
    assert len(trained) >= 90
    assert {bool(trace.obstacle or trace.modes["eager"].uses) for trace in traces} == {True}
    assert len({trace.versions["torchbench"] for trace in traces}) == 1
    assert sum(path.stat().st_size for path in suite.bundled_files().values()) < 15e6


def test_a_detector_trains_on_the_labels_of_the_suites_own_step():
    (trace,) = targets.resolve(["torchbench:vision_maskrcnn"])
    losses = {mode: {use.case.call.op for use in found.uses} for mode, found in trace.modes.items()}
    assert "torch.nn.functional.smooth_l1_loss" in losses["train"] - losses["eager"]


@pytest.mark.long
def test_bundled_models_on_torchax(tmp_path):
    run = check(
        tmp_path,
        "torchbench:soft_actor_critic",
        "torchbench:lennard_jones",
        "--mode",
        "eager,train",
    )
    assert [[b["op"] for b in row["blockers"]] for row in run["models"]] == [
        ["aten._is_all_true"],
        [],
    ] * 2
