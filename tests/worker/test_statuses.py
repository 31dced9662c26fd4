"""`ready` and `blocked` on the real backends, for models whose calls alone would mislead."""

import subprocess
import sys
import textwrap

import pytest
from helpers import ROOT, check

HEAD = """\
import os, sys, torch
import torch.nn.functional as F
from torch import nn

def off(x):
    return x.device.type != "cpu"

class Block(nn.Module):
    def __init__(self, skips=False):
        super().__init__()
        self.skips, self.norm = skips, nn.LayerNorm(16)
        self.up, self.down = nn.Linear(16, 32), nn.Linear(32, 16)
    def forward(self, x):
        if self.skips and off(x):
            return x
        return x + self.down(F.gelu(self.up(self.norm(x))))

def stack(skipped=None):
    return nn.Sequential(*(Block(number == skipped) for number in range(24)))

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(16, 16)
        {init}
    def forward(self, x):
{body}

def build():
    torch.manual_seed(0)
    return Model().eval().to(torch.{dtype}), (torch.randn(8, 16).to(torch.{dtype}),)
"""
DEEP = "self.blocks = stack()"
SAMPLE = "return (y.float() - torch.rand_like(y.float()).log().neg().log()).argmax(-1)"
MODELS = {
    "deep": (DEEP, "return self.fc(self.blocks(x))", "bfloat16"),
    "skipped": ("self.blocks = stack(12)", "return self.fc(self.blocks(x))", "bfloat16"),
    "zeros": (DEEP, "y = self.fc(self.blocks(x))\nreturn y * 0 if off(x) else y", "bfloat16"),
    "samples": ("", f"y = self.fc(x)\n{SAMPLE}", "float32"),
    "samples_wrongly": ("", f"y = self.fc(x) * (0.9 if off(x) else 1.0)\n{SAMPLE}", "float32"),
    "eight_bits": (
        "self.register_buffer('w', torch.randn(16, 16).to(torch.float8_e4m3fn))",
        "return self.fc(x) @ self.w.float()",
        None,
    ),
    "half_reached": (
        "self.audio = nn.Conv1d(4, 4, 3)",
        "return self.fc(x) if x.dim() == 2 else self.audio(x)",
        "float32",
    ),
    "spare_layer": ("self.spare = nn.Conv1d(4, 4, 3)", "return self.fc(x)", "float32"),
    "dies": ("", "if off(x):\n    os._exit(1)\nreturn self.fc(x)", "float32"),
    "positions": ("", "m = (x > 0).int()\nreturn self.fc(x) * m.cumsum(1).type_as(m)", "float32"),
    "filled_once": (
        "self.register_buffer('first', None)",
        "if self.first is None:\n    self.first = x.mean(0)\n    return x\n"
        "return self.fc(self.first)",
        "float32",
    ),
    "spectral": (
        "self.gain = nn.Parameter(torch.randn(9, dtype=torch.complex64))",
        "return torch.fft.irfft(torch.fft.rfft(self.fc(x)) * self.gain, 16)",
        None,
    ),
    "in_a_thread": (
        "from concurrent.futures import ThreadPoolExecutor; Model.pool = ThreadPoolExecutor",
        "with self.pool(1) as pool:\n"
        "    return pool.submit(lambda: self.fc(x).detach().float()).result()",
        "bfloat16",
    ),
    "fused": ("", "return F.gelu(self.fc(x)).sin()", "float32"),
}
RUNS = {
    ("torchax", "eager"): "deep skipped zeros samples eight_bits half_reached spare_layer dies",
    ("torchax", "jit"): "filled_once",
    ("torchax", "train"): "spectral",
    ("torch_xla", "eager"): "in_a_thread",
    ("torch_xla", "jit"): "samples samples_wrongly positions",
}


def write(folder, name):
    init, body, dtype = MODELS[name]
    text = HEAD.format(init=init, body=textwrap.indent(body, " " * 8), dtype=dtype)
    (folder / f"{name}.py").write_text(text.replace(".to(torch.None)", ""))
    return folder / f"{name}.py"


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    class Rows(dict):
        def __missing__(self, key):
            folder, (_, backend, mode) = tmp_path_factory.mktemp("statuses"), key
            files = [write(folder, name) for name in RUNS[backend, mode].split()]
            run = check(folder / "out", *files, "--backend", backend, "--mode", mode)
            self.update({key: row | {"run": run} for key, row in run["by_key"].items()})
            return self[key]

    return Rows()


@pytest.mark.parametrize(
    ("model", "backend", "mode", "status"),
    [
        ("deep", "torchax", "eager", "ready"),
        ("skipped", "torchax", "eager", "blocked"),
        ("zeros", "torchax", "eager", "blocked"),
        ("samples", "torchax", "eager", "ready"),
        ("eight_bits", "torchax", "eager", "ready"),
        ("spectral", "torchax", "train", "ready"),
        pytest.param("in_a_thread", "torch_xla", "eager", "ready", marks=pytest.mark.long),
        pytest.param("samples", "torch_xla", "jit", "ready", marks=pytest.mark.long),
        pytest.param("samples_wrongly", "torch_xla", "jit", "blocked", marks=pytest.mark.long),
    ],
)
def test_the_status_is_the_models_fate(rows, model, backend, mode, status):
    row = rows[model, backend, mode]
    assert (row["status"], row["evidence"]) == (status, "live")


def test_a_skipped_layer_is_named_in_the_plot_and_the_guide(rows):
    row = rows["skipped", "torchax", "eager"]
    assert [layer["module"] for layer in row["layers"] if layer["is_onset"]] == ["blocks.12"]
    guide = (row["run"]["folder"] / "guides" / "skipped.md").read_text()
    (line,) = (line for line in guide.splitlines() if line.endswith("<- starts here"))
    assert line.startswith("blocks.12 ") and line.index("|") < line.index("#")


def test_a_part_that_the_inputs_never_reach_is_named(rows):
    half, spare = (rows[name, "torchax", "eager"] for name in ("half_reached", "spare_layer"))
    assert (half["status"], half["whole_model"]) == ("incomplete", "passed")
    assert "never reach `audio`" in half["reason"]
    assert (spare["status"], spare["unreached"]) == ("ready", ["spare"])


def test_a_check_that_dies_is_incomplete(rows):
    row = rows["dies", "torchax", "eager"]
    assert (row["status"], row["whole_model"]) == ("incomplete", "inconclusive")
    assert "the check stopped" in row["reason"]


@pytest.mark.long
def test_a_narrow_integer_that_is_cast_at_once_is_latent(rows):
    row = rows["positions", "torch_xla", "jit"]
    assert row["status"] == "ready"
    assert [(each["op"], each["models"]) for each in row["run"]["latent"]] == [
        ("aten.cumsum", ["positions"])
    ]
    assert "aten.cumsum" not in [each["op"] for each in row["run"]["ranking"]]


def test_a_buffer_first_filled_while_compiling_is_a_lost_update(rows):
    (blocker,) = rows["filled_once", "torchax", "jit"]["blockers"]
    assert (blocker["op"], blocker["verdict"]) == ("a lost update", "wrong")
    assert "`first`" in blocker["advice"]


def test_a_wrong_fusion_gets_its_lines_and_a_repro_that_stands_alone(tmp_path):
    faulty = {"PYTHONPATH": str(ROOT / "benchmarks" / "model_faults")}
    faulty["PLANTED_FAULT"] = "wrong_fusion"
    options = ("--mode", "eager", "--import", "planted_fault")
    run = check(tmp_path / "out", write(tmp_path, "fused"), *options, env=faulty, guides=True)
    (blocker,) = run["models"][0]["blockers"]
    assert blocker["kind"] == "subgraph"
    assert [(call["op"], call["sites"][0]["source"]) for call in blocker["calls"]] == [
        ("torch.nn.functional.linear", "fused.py:27"),
        ("torch.nn.functional.gelu", "fused.py:27"),
    ]
    (script,) = (tmp_path / "out" / "repro").iterdir()
    for fault, status in (("wrong_fusion", 1), ("", 0)):
        done = subprocess.run([sys.executable, script], env=faulty | {"PLANTED_FAULT": fault})
        assert done.returncode == status


def test_a_fault_of_the_compiler_is_not_the_programs(tmp_path):
    (tmp_path / "breaks_the_compiler.py").write_text(
        "import torchax\n"
        "whole = torchax.compile\n"
        "def compile(module):\n"
        "    if len(list(module.parameters())) > 1:\n"
        "        raise RuntimeError('too many operands')\n"
        "    return whole(module)\n"
        "torchax.compile = compile\n"
    )
    options = ("--mode", "jit", "--import", "breaks_the_compiler")
    env = {"PYTHONPATH": str(tmp_path)}
    (row,) = check(tmp_path / "out", write(tmp_path, "fused"), *options, env=env)["models"]
    assert [(b["kind"], b["op"], b["advice"]) for b in row["blockers"]] == [
        ("subgraph", "torchax.compile", None)
    ]
