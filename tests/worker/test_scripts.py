"""A script itself on the backend, beside the same script on the CPU."""

import json
import os
import socket
import subprocess
import sys

import pytest
import torch
from helpers import COMMAND, ROOT, opcov

from opcov.worker.model.comparison import Comparison, Difference
from opcov.worker.model.result_keys import Key
from opcov.worker.model.token_divergence import compare_tokens


def run(folder, script, *options, **more):
    (folder / "script.py").write_text(script)
    done = opcov("run", "--json", *options, "script.py", cwd=folder, **more)
    assert done.returncode == 0, done.stderr
    return {row["mode"]: row for row in json.loads(done.stdout)["models"]}


TRAINS = """
import contextlib, os, socket, torch
from torch import nn

os.mkdir("checkpoints")
assert not os.path.exists("checkpoints/last.pt")
with contextlib.suppress(OSError):
    socket.create_connection(("127.0.0.1", {port})).close()
data = torch.utils.data.TensorDataset(torch.randn(8, 4), torch.randint(3, (8,)))
model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.5), nn.Linear(8, 3))
optimizer = torch.optim.Adam(model.parameters(), float(input()))
for epoch in range(1000):
    for x, y in torch.utils.data.DataLoader(data, 4, shuffle=True, num_workers=int(not epoch)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
torch.save(model.state_dict(), "checkpoints/last.pt")
"""


def test_each_run_of_a_script_starts_as_the_first_did_and_only_that_one_uploads(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        (tmp_path / "script.py").write_text(TRAINS.format(port=server.getsockname()[1]))
        command = [*COMMAND, "run", "--backend", "device:cpu", "--json", "script.py"]
        done = subprocess.run(command, cwd=tmp_path, input="0.01\n", capture_output=True, text=True)
        server.setblocking(False)
        server.accept()[0].close()
        with pytest.raises(BlockingIOError):
            server.accept()
    assert done.returncode == 0, done.stderr
    rows = json.loads(done.stdout)["models"]
    assert [(row["status"], row["evidence"]) for row in rows] == [("ready", "live")] * 2
    assert not (tmp_path / "checkpoints").exists()


DECODES = """
import torch

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Embedding(11, 8), torch.nn.Tanh(), torch.nn.Linear(8, 11))
tokens = torch.tensor([1, 2])
with torch.no_grad():
    for step in range(5):
        tokens = model(tokens).argmax(-1)
"""


@pytest.mark.long
def test_a_fault_that_only_the_running_script_has_is_told_from_a_near_tie(tmp_path):
    plugins = {"PYTHONPATH": str(ROOT / "tests" / "plugin")}
    options = ("--import", "wrong_after_a_while", "--no-guides")
    row = run(tmp_path, DECODES, *options, env=plugins)["eager"]
    assert (row["status"], row["verdicts"].keys()) == ("blocked", {"ok"})
    assert (row["tokens"]["step"], row["tokens"]["cause"]) == (4, "fault")


def generation(logits, own_logits):
    """Values as a steered run leaves them, for steps of one row."""

    def values(steps):
        return {
            Key(role, "torch.argmax (float[1, 3])", turn): value
            for turn, scores in enumerate(map(torch.tensor, steps))
            for role, value in (("given", scores[None]), ("chosen", scores[None].argmax(-1)))
        }

    return values(logits), values(own_logits)


def test_the_first_other_token_is_a_near_tie_if_its_own_logits_are_right():
    expected, found = generation(
        [[3.0, 1, 0], [1.0, 1.01, 0], [0.0, 5, 0]], [[3.0, 1, 0], [1.01, 1, 0], [9.0, 0, 0]]
    )
    late = Difference(Key("given", "torch.argmax (float[1, 3])", 2), "wrong")
    tokens = compare_tokens(expected, found, Comparison("wrong", "", (late,)), {3})
    assert (tokens.steps, tokens.step, tokens.cause, tokens.gap) == (3, 2, "near tie", 0.01)
    assert compare_tokens(expected, expected, Comparison("right"), {3}).step is None
    assert compare_tokens(expected, found, Comparison("right"), {50}) is None


INDEXES = """
import torch

model = torch.nn.Linear(4, 6)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
x = torch.randn(3, 4)
scores = model(x)
scores.square().mean().backward()
optimizer.step()
with torch.no_grad():
    scores = model(x)
    scores[[0, 2]] = 0.0
    scores[1:][:, scores[0] == 0] = 1.0
    end = (scores[0] == 0).sum() - 2
    head = scores[:, :end]
    print(torch.cat([head, head]).sum().item(), (head == 1).sum().item())
"""
PORTED = "import torch, torchax, workaround\ntorch.manual_seed(0)\n" + INDEXES.replace(
    "optimizer = ",
    "x = torch.randn(3, 4)\ntorchax.enable_globally()\nmodel.to('jax')\noptimizer = ",
).replace("0.1)\nx = torch.randn(3, 4)", "0.1)\nx = x.to('jax')")


def test_faults_of_indexing_are_blamed_there_and_the_workaround_ports_the_script(tmp_path):
    row = run(tmp_path, INDEXES, "--mode", "eager")["eager"]
    calls = {b["id"]: sorted(each["op"] for each in b["calls"]) for b in row["blockers"]}
    assert calls == {
        "torchax/tensor.py:Tensor.__setitem__": ["torch.Tensor.__setitem__"],
        "torchax/view.py:View.__setitem__": ["torch.Tensor.__setitem__"],
        "torchax/view.py:NarrowInfo.transform_tensor": ["torch.Tensor.__eq__", "torch.cat"],
    }
    assert row["way_out"] == {"changes": [], "workaround": ["lowering", "backward"]}
    assert "replaces the faulty lowerings" in (tmp_path / "opcov-out/guides/script.md").read_text()

    printed = [
        subprocess.check_output(
            [sys.executable, "-c", script],
            env=os.environ | {"PYTHONPATH": str(tmp_path / "opcov-out")},
        ).split()
        for script in ("import torch\ntorch.manual_seed(0)\n" + INDEXES, PORTED)
    ]
    assert list(map(float, printed[1])) == pytest.approx(list(map(float, printed[0])), rel=1e-5)

    row = run(tmp_path, INDEXES, "--mode", "eager", "--workaround")["eager"]
    assert (row["status"], row["evidence"]) == ("ready", "live")
    assert "def _index_parts(" in (tmp_path / "opcov-out/workaround.py").read_text()


def test_the_workaround_needs_a_check_to_come_from(tmp_path):
    done = opcov("check", "starter:bert", "--workaround", cwd=tmp_path)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "without --workaround first" in done.stderr


STALE = """
import torch

model = torch.nn.Linear(3, 2)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
model.cuda()
model(torch.randn(2, 3).cuda()).square().mean().backward()
optimizer.step()
"""


@pytest.mark.long
def test_an_optimizer_that_was_made_before_the_move_is_blamed(tmp_path):
    (blocker,) = run(tmp_path, STALE, "--mode", "train")["train"]["blockers"]
    assert (blocker["op"], blocker["source"]) == ("a stale optimizer", "script.py:8")


GENERATES = """
import torch
from transformers import LlamaConfig, LlamaForCausalLM

sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "vocab_size": 40}
model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=2, eos_token_id=None, **sizes)).eval()
ids = torch.tensor([[0, 0, 5, 6], [3, 4, 5, 6]])
model.generate(ids, attention_mask=(ids > 0).long(), max_new_tokens=500, pad_token_id=0)
"""


@pytest.mark.long
def test_a_setting_of_the_library_is_preferred_to_the_workaround(tmp_path):
    row = run(tmp_path, GENERATES)["eager"]
    assert [blocker["op"] for blocker in row["blockers"]] == ["aten.scaled_dot_product_attention"]
    assert (row["tokens"]["step"], row["tokens"]["cause"]) == (1, "fault")
    (change,) = row["way_out"]["changes"]
    assert 'attn_implementation="eager"' in change
    assert not row["way_out"]["workaround"]


TAKES = """
import torch

with torch.no_grad():
    scores = torch.nn.Linear(4, 6)(torch.randn(3, 4))
    print(scores.take_along_dim(scores.topk(2).indices, 1).sum().item())
"""


@pytest.mark.long
def test_the_cpus_choice_comes_in_the_backends_dtype(tmp_path):
    """torchax's `topk` gives int32 even with 64-bit types on, so those are no way out."""
    row = run(tmp_path, TAKES)["eager"]
    assert (row["status"], row["live"][0]["result"], row["way_out"]) == ("blocked", "failed", None)
