import csv
import json
import subprocess
import sys

import pytest
import torch
from helpers import CASES, check, opcov, write_model

import opcov as package
from opcov.backends.registry import BUILT_IN
from opcov.tracers.target_kinds import Starter

MODEL = CASES / "plain_convnet.py"
CPU = ("--backend", "device:cpu")


def test_version_and_help_load_no_heavy_library():
    assert opcov("--version").stdout == f"opcov {package.__version__}\n"
    command = [sys.executable, "-X", "importtime", "-m", "opcov", "--help"]
    done = subprocess.run(command, capture_output=True, text=True)
    loaded = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "check" in done.stdout
    assert not loaded & {"torch", "pandas", "networkx", "numpy"}


@pytest.mark.long
def test_listings(tmp_path):
    (tmp_path / "jax.py").write_text("raise ImportError('no jaxlib')")
    (tmp_path / "onnxruntime.py").write_text("raise ImportError")
    broken = {"PYTHONPATH": str(tmp_path), "OPCOV_ENV_DIR": str(tmp_path)}
    lines = dict(line.split(None, 1) for line in opcov("backends", env=broken).stdout.splitlines())
    assert all(f"opcov env create {name}" in lines[name] for name in BUILT_IN)
    assert "no jaxlib" in lines["torchax"]
    assert set(Starter().bundled()) <= set(opcov("models").stdout.split())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("check", "--backend", "torchx"), "Did you mean 'torchax'?"),
        (("check", "--backend", "torch_xla"), "Run `opcov env create torch_xla`"),
        (("check", "--backend", "torchax@/no/python"), "not a Python interpreter"),
        (("check", "--backend", f"torch_xla@{sys.executable}"), "opcov env create torch_xla"),
        (("check", "--backend", "device:nothing"), "does not start"),
        (("check", "--mode", "eagre"), "Did you mean 'eager'?"),
        (("check", "--workers", "0"), "above zero"),
        (("check", "starter:brt"), "Did you mean 'starter:bert'?"),
        (("check", "returns_modul.py"), "Did you mean 'returns_module.py'?"),
        (("check", "torchvison:resnet18", *CPU), "Did you mean 'torchvision:resnet18'?"),
        (("check", "torchvision:resnet19", *CPU), "Did you mean 'resnet18'?"),
        (("check", "returns_module.py", *CPU), "must return (module, args)"),
        (("check", "returns_module.py:bild", *CPU), "Did you mean 'build'?"),
        (("check", "truncated.json"), "damaged"),
        (("check", "newer.json"), "Upgrade opcov"),
        (("check", MODEL, "--out", "newer.json/out"), "Cannot write to the folder"),
        (("env", "create", "xla"), "No recipe"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(tmp_path, arguments, message):
    (tmp_path / "returns_module.py").write_text("import torch\ndef build(): return torch.nn.ReLU()")
    (tmp_path / "truncated.json").write_bytes(
        Starter().bundled()["starter:bert"].read_bytes()[:999]
    )
    (tmp_path / "newer.json").write_text('{"format": 99, "models": 7}')
    done = opcov(*arguments, cwd=tmp_path, env={"OPCOV_ENV_DIR": str(tmp_path)})
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert message in done.stderr


def test_a_bad_target_does_not_cost_the_others(tmp_path):
    (tmp_path / "empty.py").write_text("")
    done = opcov("check", MODEL, "empty.py", *CPU, "--json", "--mode", "EAGER", cwd=tmp_path)
    assert done.returncode == 2
    assert [row["status"] for row in json.loads(done.stdout)["models"]] == ["ready", "untraced"]


def test_status_2_when_nothing_could_be_checked(tmp_path):
    done = opcov("check", write_model(tmp_path, "broken", "return x @ x"), *CPU, cwd=tmp_path)
    assert done.returncode == 2
    assert "Nothing could be checked" in done.stderr
    assert (tmp_path / "opcov-out" / "run.json").exists()


@pytest.mark.long
def test_trace_then_check_with_awkward_names(tmp_path):
    folder = tmp_path / "mes modèles [v2]"
    folder.mkdir()
    source = (CASES / "segmentation_neck.py").read_text()
    model = folder / "=cou [red]à.py"
    model.write_text(source.replace("\n", "\r\n"), encoding="utf-8-sig")
    assert opcov("trace", model, "--out", folder / "traces é").returncode == 0
    done = opcov("check", folder / "traces é", "--out", folder / "sortie à", "--json")

    printed = json.loads(done.stdout)
    row = printed["models"][0]
    assert (printed["format"], printed["cases"]["cached"]) == (1, 0)
    assert (row["model"], row["mode"], row["whole_model"]) == (model.stem, "eager", "not_run")
    assert len(row["blockers"]) == 3
    eager = [entry for entry in printed["ranking"] if entry["mode"] == "eager"]
    assert [(r["rank"], r["models_unblocked"]) for r in eager] == [(1, 0), (2, 0), (3, 1)]
    assert "torchax 0.0.13" in done.stderr
    with (folder / "sortie à" / "models.csv").open(encoding="utf-8-sig") as table:
        assert next(csv.DictReader(table))["model"] == f"'{model.stem}"


@pytest.mark.long
def test_every_form_of_target_and_input(tmp_path):
    (tmp_path / "zoo").mkdir()
    header = "import torch\nM = torch.nn.Bilinear(2, 2, 1); X = torch.ones(1, 2)\n"
    for name, returned in {
        "zoo/by_module": "M, (X, X)",
        "by_dict": "M, {'input1': X, 'input2': X}",
        "by_keyword": "M, [X], {'input2': X}",
    }.items():
        (tmp_path / f"{name}.py").write_text(f"{header}def make(): return {returned}\n")
    program = torch.export.export(torch.nn.Linear(2, 2), (torch.randn(3, 2),))
    torch.export.save(program, tmp_path / "saved.pt2")
    config = {"model_type": "llama", "hidden_size": 16, "intermediate_size": 32, "vocab_size": 50}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 2, "torch_dtype": "bfloat16"}
    (tmp_path / "tiny").mkdir()
    (tmp_path / "tiny" / "config.json").write_text(json.dumps(config))

    files = ("zoo.by_module:make", "by_dict.py:make", "by_keyword.py:make", "saved.pt2")
    run = check(tmp_path / "out", *files, "hf:tiny", "timm:test_vit", *CPU, cwd=tmp_path)
    statuses = {(row["model"], row["mode"]): row["status"] for row in run["models"]}
    assert statuses.pop(("saved", "eager")) == "untraced"
    assert set(statuses.values()) == {"ready"}
    names = ["by_module", "by_dict", "by_keyword", "saved"]
    names += ["hf:tiny", "hf:tiny.generate", "timm:test_vit"]
    assert [trace["model"] for trace in run["traces"]] == names
    assert "random weights" in run["traces"][-1]["notes"][0]


@pytest.mark.long
def test_resnet18_is_ready_on_torchax_and_torch_xla(tmp_path):
    backends = ("--backend", "torchax", "--backend", "torch_xla")
    run = check(tmp_path, "torchvision:resnet18", *backends, "--mode", "eager")
    assert [(row["status"], row["whole_model"]) for row in run["models"]] == [
        ("ready", "passed")
    ] * 2


@pytest.mark.long
def test_a_checkout_on_the_path_is_what_gets_checked(tmp_path, torchax_checkout):
    lowerings = torchax_checkout / "torchax" / "ops" / "jaten.py"
    lowerings.write_text(lowerings.read_text().replace("jax.nn.relu(self)", "jax.nn.relu6(self)"))
    model = write_model(tmp_path, "clipped", "return torch.relu(x * 10)")
    run = check(tmp_path / "out", model, env={"PYTHONPATH": str(torchax_checkout)})
    assert run["backends"][0]["folder"] == str(torchax_checkout / "torchax")
    assert run["backends"][0]["commit"].endswith("+edits")
    assert [entry["op"] for entry in run["ranking"]] == ["aten.relu"] * 2
