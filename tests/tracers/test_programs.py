"""Scripts and blocks, which name no model."""

import json
import subprocess

import pytest
import torch
from helpers import COMMAND, opcov

import opcov as package

SCRIPT = """
import argparse, torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--out")
parser.add_argument("--fail", action="store_true")
arguments = parser.parse_args()
assert torch.cuda.is_available()

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(4, 4), nn.Linear(4, 4)
    def forward(self, x, scale):
        return self.b(self.a(x).relu()) * scale

data = TensorDataset(torch.randn(4000, 4).cummax(-1).values, torch.randint(4, (4000,)))
model = Net().to("cuda")
optimizer = torch.optim.Adam(model.parameters())
while True:
    for x, y in DataLoader(data, 4, pin_memory=True):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x.cuda(), scale=2), y.to("cuda:0"))
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        print(loss.item())
if arguments.fail:
    raise ValueError("no labels")
torch.save(model.state_dict(), arguments.out)
with torch.no_grad():
    model(torch.ones(1, 4, device="cuda"), scale=1).exp_()
"""


def run(folder, *options, arguments=()):
    (folder / "train.py").write_text(SCRIPT)
    command = ("run", "--json", "--no-guides", *options, "train.py", "--out", "kept.pt", *arguments)
    done = opcov(*command, cwd=folder)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.long
def test_an_endless_training_script_is_checked_to_its_last_line(tmp_path):
    (tmp_path / "kept.pt").write_text("the user's")
    printed = run(tmp_path)
    assert [(row["model"], row["mode"]) for row in printed["models"]] == [
        ("train", "eager"),
        ("train", "train"),
    ]
    for row in printed["models"]:
        assert ([blocker["op"] for blocker in row["blockers"]], row["unchecked"]) == (
            ["aten.exp_"],
            [],
        )
        assert (row["evidence"], row["whole_model"]) == ("live", "passed")
        assert "(at train.py:34)" in row["live"][0]["reason"]
    assert "the loop at train.py:22 was stopped" in " ".join(printed["traces"][0]["notes"])
    assert (tmp_path / "kept.pt").read_text() == "the user's"
    ops = {
        row["op"] for row in json.loads((tmp_path / "opcov-out/run.json").read_text())["verdicts"]
    }
    assert "torch.Tensor.addcdiv_" in ops
    assert "torch.Tensor.cummax" not in ops


def test_a_script_that_raises_is_at_best_incomplete(tmp_path):
    (row,) = run(tmp_path, "--backend", "device:cpu", "--mode", "train", arguments=["--fail"])[
        "models"
    ]
    assert (row["status"], row["verdicts"].keys()) == ("incomplete", {"ok"})
    assert "ValueError: no labels (at train.py:31)" in row["reason"]


SPAWNS = """
import faulthandler, subprocess, sys, torch
from torch.nn.parallel import DistributedDataParallel

def work(rank, scale):
    torch.distributed.init_process_group("nccl", "file://{}/meeting", rank=rank, world_size=2)
    model = DistributedDataParallel(torch.nn.Linear(4, 4).to(rank), device_ids=[rank])
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(10**6):
        out = model(torch.randn(2, 4).to(rank)) * scale
        (out.cosh() if rank else out).mean().backward()
        optimizer.step()

if __name__ == "__main__":
    faulthandler.enable()
    sys.stderr.reconfigure(line_buffering=True)
    torch.multiprocessing.spawn(work, (float(input()),), nprocs=2)
    subprocess.run([sys.executable, "-m", "this"])
"""


def test_a_script_reads_its_input_and_its_ranks_are_recorded(tmp_path):
    (tmp_path / "train.py").write_text(SPAWNS.format(tmp_path))
    options = ("--backend", "device:cpu", "--mode", "train", "--no-guides", "--json")
    command = [*COMMAND, "run", *options, "train.py"]
    done = subprocess.run(command, cwd=tmp_path, input="0.5\n", capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (row,) = json.loads(done.stdout)["models"]
    assert row["unchecked"] == ["the program that it starts at train.py:18"]
    assert (row["whole_model"], row["verdicts"].keys()) == ("passed", {"ok"})
    verdicts = json.loads((tmp_path / "opcov-out/run.json").read_text())["verdicts"]
    assert "torch.Tensor.cosh" in {each["op"] for each in verdicts}


def test_a_block_is_recorded_and_leaves_its_process_as_it_was():
    model, state = torch.nn.Linear(3, 2), torch.get_rng_state()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    with package.record() as recording:
        model(torch.ones(2, 3)).logcumsumexp(-1).sum().backward()
        optimizer.step()
    assert torch.equal(torch.get_rng_state(), state)
    assert not torch.overrides.has_torch_function((model.weight,))
    run = recording.check(guides=False)
    assert list(run.models["mode"]) == ["eager", "train"]
    assert set(run.ops.op) == {"aten.logcumsumexp"}


@pytest.mark.parametrize(
    ("name", "message"), [("trian.py", "Did you mean 'train.py'"), ("train.py", "SyntaxError")]
)
def test_a_script_that_cannot_run_gets_one_line(tmp_path, name, message):
    (tmp_path / "train.py").write_text("def (")
    done = opcov("run", "--backend", "device:cpu", name, cwd=tmp_path)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert message in done.stderr
