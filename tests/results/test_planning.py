"""Weights, what-ifs, differences and rendering, on a stored run and with no backend."""

import json
import shutil
import subprocess
import sys

import pytest
from helpers import CASES, check, opcov, write_model

from opcov import OpcovError, Run
from opcov.formats.weights import read_weights
from opcov.reports.guides import code

HOSTILE = '<img src=x onerror=alert(1)> `a` | [b](c) \'""" $x'


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    hostile = write_model(folder, HOSTILE, "return x.mul(2).exp_()")
    failing = write_model(folder, "failing", "raise ValueError('</script><b id=\"b\">x</b>')")
    mixed = write_model(folder, "mixed", "return x.mul(2).exp_() + torch.arange(4)")
    shared = [
        CASES / f"{name}.py" for name in ("inception_pool", "early_exit_net", "plain_convnet")
    ]
    options = ("--mode", "eager", "--backend", "torchax", "--backend", "device:cpu")
    check(folder / "out", hostile, failing, mixed, *shared, *options, guides=True)
    return folder / "out"


@pytest.fixture
def copy(stored, tmp_path):
    return shutil.copytree(stored, tmp_path / "copy")


@pytest.mark.long
def test_weights_change_the_order_but_not_the_counts(stored):
    run = Run.load(stored)
    assert run.ops.op[0] == "aten.exp_"
    first = run.weighted({"early_exit_net": 5}).ops.iloc[0]
    assert (first.op, first.models_unblocked) == ("aten.convolution", 1)


def test_what_no_lowering_can_fix_comes_last_with_advice(stored):
    last = Run.load(stored).ops.iloc[-1]
    assert (last.op, last.models, last.kind) == ("aten.add", ["mixed"], "placement")
    assert "device=x.device" in last.advice
    assert "No lowering can fix this" in opcov("guide", "mixed", "--run", stored).stdout


def test_what_if(stored):
    rows = Run.load(stored).what_if(["exp_", "aten.avg_*"]).set_index("model")
    assert list(rows.index[rows.status == "ready"]) == [HOSTILE, "inception_pool"]
    assert rows.blockers["mixed"] == ["aten.add"]
    assert "1 of 4 blocked models" in opcov("whatif", "aten.convolution", "--run", stored).stdout


@pytest.mark.parametrize(
    "text",
    [
        "model,weight\na,2.5\nb:c,0\n",
        "a,2.5\nb:c,0",
        "\ufeffModel;Weight\r\n\r\nA;2,5\r\n;\r\nb:c;0\r\n",
        "sep=;\nmodel;weight\na;2.5\nb:c;0\n",
        "Our models\nWEIGHT\tnote\tMODEL\n2.5\tx\ta\n0\t\tb:c\n",
        '"model", "weight"\n"a", "250%"\n b:c , 0 \n',
    ],
)
def test_weights_open_as_spreadsheets_save_them(tmp_path, text):
    (tmp_path / "w.csv").write_bytes(text.encode())
    assert read_weights(tmp_path / "w.csv", ["a", "b:c"]) == {"a": 2.5, "b:c": 0}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"resnet81,1", "Did you mean 'resnet18'"),
        (b"resnet18,-1", "zero or more"),
        (b"resnet18,2,5", "expected a model and a weight"),
        (b"resnet18;1.000", "thousands or a fraction"),
        (b"resnet18,1\nresnet18,2", "line 2"),
        (b"model,weight\n", "no weights"),
        ("resnet18,1".encode("utf-16"), "not UTF-8"),
    ],
)
def test_bad_weights_are_refused(tmp_path, content, message):
    (tmp_path / "w.csv").write_bytes(content)
    with pytest.raises(OpcovError, match=message):
        read_weights(tmp_path / "w.csv", ["resnet18"])


def test_report_renders_the_same_files_without_torch(stored, tmp_path):
    shutil.copy(stored / "run.json", tmp_path)
    command = [sys.executable, "-X", "importtime", "-m", "opcov", "report", "--run", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert not {"torch", "jax"} & {line.split("|")[-1].strip() for line in done.stderr.splitlines()}

    def contents(folder):
        return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}

    assert contents(tmp_path) == contents(stored)


def test_diff_between_backends(stored):
    printed = opcov("diff", f"{stored}:torchax", f"{stored}:device:cpu").stdout
    assert "inception_pool (eager): blocked -> ready; fixed: aten.avg_pool2d" in printed
    reverse = opcov("diff", f"{stored}:device:cpu", f"{stored}:torchax").stdout
    assert "ready -> blocked; broken: aten.avg_pool2d" in reverse


def test_a_blocker_that_was_not_checked_again_is_not_fixed(stored, copy):
    run = json.loads((copy / "run.json").read_text())
    run["models"] = [row for row in run["models"] if row["model"] != "inception_pool"]
    run["verdicts"] = [row for row in run["verdicts"] if "inception_pool" not in row["models"]]
    (copy / "run.json").write_text(json.dumps(run))
    assert "blocked -> absent; no longer checked" in opcov("diff", stored, copy).stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("guide", "mixd"), "Did you mean 'mixed'?"),
        (("whatif", "aten.exp"), "Did you mean 'aten.exp_'?"),
        (("report", "--xla-source", "."), "a checkout of pytorch/xla"),
    ],
)
def test_bad_arguments_get_one_line(copy, arguments, message):
    done = opcov(*arguments, "--run", copy)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert message in done.stderr


@pytest.mark.parametrize("content", [None, "{", "[]", '{"format": 1}', '{"format": 2}'])
def test_a_missing_or_damaged_run_is_refused(tmp_path, content):
    if content:
        (tmp_path / "run.json").write_text(content)
    with pytest.raises(OpcovError, match=r"run\.json"):
        Run.load(tmp_path)


def test_names_stay_text_in_guides_and_file_names(stored):
    assert Run.load(stored).guide(HOSTILE).startswith(f"# `` {HOSTILE} ``\n")
    assert code("a\n# b") == "`a\\n# b`"
    assert {
        bool(p.stem.replace("-", "_").isidentifier()) for p in (stored / "guides").iterdir()
    } == {True}
