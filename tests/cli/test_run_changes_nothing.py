"""`opcov run` in a folder that holds the script's earlier outputs."""

import json
import subprocess

import numpy
import pytest
from helpers import COMMAND
from systems import SYSTEMS, snapshot

LAYERS = """
import torch

class Net(torch.nn.Linear):
    def forward(self, x):
        with open("train.log", "a") as log:
            log.write("forward")
        return super().forward(x).relu()
"""
PLAIN = """
import os, pathlib, shutil, subprocess, sys
import numpy, safetensors.torch, torch
from layers import Net

data = torch.from_numpy(numpy.load("data.npy"))
model = Net(4, 2)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for epoch in range(1000):
    for x in torch.utils.data.DataLoader(data, 4, num_workers=1):
        model(x).sum().backward()
        optimizer.step()
    torch.save(model.state_dict(), f"epoch-{epoch}.pt")
with open("model.pt", "wb") as file:
    torch.save(model.state_dict(), file)
model.load_state_dict(torch.load("model.pt"))
safetensors.torch.save_file(model.state_dict(), "model.safetensors")
numpy.save("losses.npy", numpy.zeros(3))
os.replace("epoch-0.pt", "best.pt")
os.rename("out", "out.bak")
shutil.rmtree("out.bak")
subprocess.run(["rm", "data.npy"], check=True)
(pathlib.Path(__file__).parent / "metrics.json").write_text("junk")
pathlib.Path(sys.argv[1]).write_text("junk")
"""
TRAINER = """
import torch
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

config = BertConfig(
    vocab_size=32, hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8
)
rows = [{"input_ids": torch.randint(32, (6,)), "labels": n % 2} for n in range(8)]
arguments = TrainingArguments(
    "out", per_device_train_batch_size=4, num_train_epochs=2, save_steps=2, save_total_limit=1
)
trainer = Trainer(BertForSequenceClassification(config), arguments, train_dataset=rows)
trainer.train()
trainer.save_model("final")
BertForSequenceClassification.from_pretrained("final")
"""


def run(folder, script, earlier, *arguments, system="as it is"):
    for name in earlier:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"the earlier {name}")
    (folder / "train.py").write_text(script)
    before = snapshot(folder.parent, but="opcov-out")
    options = ("--backend", "device:cpu", "--no-guides", "--json")
    done = subprocess.run(
        [*COMMAND, "run", *options, "train.py", *arguments],
        cwd=folder,
        preexec_fn=SYSTEMS[system],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert snapshot(folder.parent, but="opcov-out") == before
    assert (folder / "opcov-out/report.html").exists()
    printed = json.loads(done.stdout)
    assert "discarded" in printed["traces"][0]["notes"][0]
    assert [row["mode"] for row in printed["models"]] == ["eager", "train"]
    assert {bool(row["verdicts"].keys() == {"ok"}) for row in printed["models"]} == {True}
    return printed


@pytest.mark.parametrize("system", ["as it is", "no namespaces"])
def test_a_plain_script(tmp_path, system):
    (folder := tmp_path / "work").mkdir()
    (folder / "layers.py").write_text(LAYERS)
    numpy.save(folder / "data.npy", numpy.linspace(-1, 1, 32, dtype="float32").reshape(8, 4))
    earlier = "model.pt model.safetensors losses.npy best.pt out/a.pt metrics.json train.log ../log"
    printed = run(folder, PLAIN, earlier.split(), tmp_path / "log", system=system)
    for row in printed["models"]:
        assert row["live"][0]["result"] == "passed"
        if "copy of the working folder" in printed["traces"][0]["notes"][0]:
            assert row["status"] == "incomplete"
            assert "opcov refused a write" in row["reason"] and "train.py:24" in row["reason"]
        else:
            assert (system, row["status"]) == ("as it is", "ready")


@pytest.mark.long
def test_a_hugging_face_trainer(tmp_path):
    earlier = ("out/checkpoint-900/model.safetensors", "final/model.safetensors")
    printed = run(tmp_path / "work", TRAINER, (*earlier, "final/config.json"))
    assert [row["status"] for row in printed["models"]] == ["ready", "ready"]


@pytest.mark.long
def test_no_node_of_a_cluster_runs_the_scripts_module(tmp_path):
    distributed = pytest.importorskip("distributed")
    (tmp_path / "layers.py").write_text(LAYERS.replace("train.log", str(tmp_path / "train.log")))
    (tmp_path / "train.py").write_text(
        "import torch, layers\nlayers.Net(4, 2)(torch.ones(1, 4)).sum().backward()"
    )
    options = {"n_workers": 1, "threads_per_worker": 1, "dashboard_address": None}
    with distributed.LocalCluster(host="127.0.0.1", **options) as cluster:
        where = ("--backend", "device:cpu", "--scheduler", cluster.scheduler_address)
        done = subprocess.run(
            [*COMMAND, "run", *where, "train.py"], cwd=tmp_path, capture_output=True, text=True
        )
    assert done.returncode == 0, done.stderr
    assert "ready (calls)" in done.stdout and "was not run on the cluster" in done.stdout
    assert not (tmp_path / "train.log").exists()
