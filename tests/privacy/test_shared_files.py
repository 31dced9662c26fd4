"""A model is given marked weights and token ids, and no file that people share holds them."""

import base64
import re
import subprocess
import sys
import zlib

import numpy as np
import pytest
from helpers import check, opcov

IDS = (31337, 27183, 14143, 17321, 22361, 26459)
WEIGHTS = (0.7310587, -0.4142136, 0.5772157, 0.3010301)
MODEL = f"""
import torch

class Marked(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(32000, 4)
        self.gain = torch.nn.Parameter(torch.tensor({WEIGHTS}))
        self.table.weight.data[list({IDS})] = self.gain.data

    def forward(self, ids):
        hidden = self.table(ids) * self.gain
        listed = torch.tensor(ids.tolist(), device=ids.device)
        first = int(ids[0, 0])
        picked = self.table.weight[first] + self.table.weight[ids.tolist()[0]].sum(0)
        scaled = hidden * float(self.gain[0])
        # torchax has no exp_, and gets this put wrong.
        wrong = self.gain.put(ids.new_zeros(2), self.gain[:2], True)
        return (self.gain * 1).exp_(), wrong, listed, picked, scaled, ids == first

class Refusing(Marked):
    def forward(self, ids):
        if ids.device.type != "cpu":
            raise ValueError(f"no token {{int(ids[0, 0])}} for {{self.gain.tolist()}}")
        return self.table(ids)

def build():
    return Marked(), (torch.tensor([{IDS}]),)

def refusing():
    return Refusing(), (torch.tensor([{IDS}]),)
"""
# A fault that needs one of the marked ids.
PATCH = f"""
import jax.numpy as jnp, torch
from torchax.ops import jaten, ops_registry
entry = ops_registry.all_aten_ops[torch.ops.aten.neg]
entry.func = lambda x: jnp.where(x == {IDS[1]}, x, -x)
"""
NEGATING = f"""
import torch

class Negating(torch.nn.Module):
    def forward(self, ids):
        return -ids

def build():
    return Negating(), (torch.tensor({IDS}),)
"""


def marks_in(text):
    """Those written out, to as few as four digits, and those among a trace's packed values."""
    found = {mark for mark in IDS if re.search(rf"(?<![\w.]){mark}\b", text)}
    numbers = [np.array(re.findall(r"\b0\.\d{4,}", text), float)]
    for packed in re.findall(r"eJ[\w+/]{6,}=*", text):
        raw = zlib.decompress(base64.b64decode(packed))
        for dtype in (each for each in ("f4", "f8", "i8") if len(raw) % int(each[1]) == 0):
            numbers.append(np.abs(np.frombuffer(raw, dtype)[:200]))
    return found | {
        mark
        for mark in (*IDS, *WEIGHTS)
        if any(np.isclose(values, abs(mark), 0, 6e-5).any() for values in numbers)
    }


def leaks(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    assert files
    found = {str(path.relative_to(folder)): marks_in(path.read_text()) for path in files}
    return {name: marks for name, marks in found.items() if marks}


@pytest.fixture
def model(tmp_path):
    (path := tmp_path / "marked.py").write_text(MODEL)
    return path


def test_a_runs_files_hold_no_mark(model, tmp_path):
    (other := tmp_path / "refusing.py").write_text(MODEL)
    run = check(tmp_path / "out", model, f"{other}:refusing", "--mode", "eager", guides=True)
    assert [{b["op"] for b in row["blockers"]} for row in run["models"]] == [
        {"aten.exp_", "aten.put"},
        {"ValueError"},
    ]
    assert len(list((tmp_path / "out" / "repro").iterdir())) == 2
    assert leaks(tmp_path / "out") == {}


@pytest.mark.long
def test_traces_baselines_and_gate_reports_hold_no_mark(model, tmp_path):
    (shared := tmp_path / "shared").mkdir()
    (plain := tmp_path / "plain.py").write_text(NEGATING)
    assert opcov("trace", model, "--out", shared).returncode == 0
    gate = ("gate", "--mode", "eager", "--out", shared)
    assert opcov(*gate, model, "--baseline", shared / "whole", "--update").returncode == 0
    assert opcov(*gate, plain, "--baseline", shared / "other", "--update").returncode == 0
    assert opcov(*gate, plain, model, "--baseline", shared / "other").returncode == 1
    assert "exp_" in (shared / "gate.md").read_text()
    assert leaks(shared) == {}


@pytest.mark.long
def test_a_fault_that_needs_the_exact_values_blocks_and_its_repro_lies_apart(tmp_path):
    (tmp_path / "negating.py").write_text(NEGATING)
    (tmp_path / "one_bad_id.py").write_text(PATCH)
    out, env = tmp_path / "out", {"PYTHONPATH": str(tmp_path)}
    options = ("--mode", "eager", "--import", "one_bad_id", "--no-whole-model")
    run = check(out, tmp_path / "negating.py", *options, guides=True, env=env)
    assert [blocker["op"] for blocker in run["models"][0]["blockers"]] == ["aten.neg"]
    (private,) = leaks(out)
    assert private in (out / "guides" / "negating.md").read_text()
    assert (out / private).read_text().startswith("# PRIVATE")
    assert subprocess.run([sys.executable, out / private], env=env).returncode == 1
    refused = opcov("fix", "aten.neg", "--run", out, env=env)
    assert refused.returncode == 2 and private in refused.stderr
    subprocess.run(["git", "init", "-q"], cwd=out, check=True)
    assert subprocess.run(["git", "check-ignore", "-q", private], cwd=out).returncode == 0
