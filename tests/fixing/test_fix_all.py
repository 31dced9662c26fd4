"""`opcov fix --all`, `--json` and `--check`, on the real torchax."""

import json
import shlex
import subprocess

import pytest
from helpers import check, opcov, write_model

from opcov.fixing.gate_blame import at_fault
from opcov.fixing.searching import Attempt
from opcov.gate.by_diff.change import Change
from opcov.gate.result import Difference, Gap, GateResult
from opcov.records.guidance import Candidate, Edit, Fix, FixTarget

BODY = "return torch._is_all_true(x > -9), torch._is_any_true(x > 0), torch.special.airy_ai(x)"
LOWERING = "\n\n@op(torch.ops.aten._is_all_true)\ndef _all(x):\n  return jnp.{}(x)\n"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), "checks", BODY)


@pytest.fixture(scope="module")
def run(model):
    options = ("--mode", "eager", "--no-whole-model")
    return check(model.parent / "out", model, *options, guides=True)["folder"]


def test_one_patch_has_every_fix_and_is_not_offered_twice(model, run, torchax_checkout, tmp_path):
    done = opcov("fix", "--all", "--run", run)
    assert done.returncode == 0, done.stderr
    assert "cures 2 blockers" in done.stderr
    assert "Not fixed: aten.special_airy_ai." in done.stderr
    subprocess.run(["git", "apply"], input=done.stdout, text=True, cwd=torchax_checkout, check=True)
    assert len(list(torchax_checkout.glob("test/test_is_a*.py"))) == 2
    patched = {"PYTHONPATH": str(torchax_checkout)}
    after = check(tmp_path / "out", model, "--mode", "eager", "--no-whole-model", env=patched)
    assert [row["op"] for row in after["ranking"]] == ["aten.special_airy_ai"]
    stale = json.loads((run / "run.json").read_text())
    stale["backends"][0]["folder"] = str(torchax_checkout / "torchax")
    (tmp_path / "run.json").write_text(json.dumps(stale))
    again = opcov("fix", "--all", "--run", tmp_path)
    assert (again.returncode, again.stdout) == (1, "")
    assert "_is_all_true" not in again.stderr


def test_json_has_all_that_writing_a_lowering_takes(run):
    done = opcov("fix", "special_airy_ai", "--json", "--run", run)
    found = json.loads(done.stdout)
    assert (done.returncode, found["verified"], found["op"]) == (1, False, "aten.special_airy_ai")
    assert "aten::special_airy_ai(Tensor x)" in found["schema"]
    assert found["models"] == ["checks"]
    assert found["cases"][0]["tensors"] == [{"shape": [3, 4], "dtype": "float32", "on_cpu": False}]
    assert found["test_file"] in found["patch"]
    assert "torchax/ops/jaten.py" in found["instructions"]
    assert shlex.split(found["check"]) == [
        *("opcov", "fix", "aten.special_airy_ai", "--check", "HEAD", "--run", str(run))
    ]


@pytest.mark.parametrize(
    ("function", "status", "wanted"),
    [
        (None, 1, "No code of torchax differs"),
        ("any", 1, "though the failing calls of aten._is_all_true pass"),
        pytest.param("all", 0, "Verified", marks=pytest.mark.long),
    ],
)
def test_check_decides_whether_an_edit_is_done(run, torchax_checkout, function, status, wanted):
    with (torchax_checkout / "torchax/ops/jaten.py").open("a") as file:
        file.write(LOWERING.format(function) if function else "")
    done = opcov("fix", "_is_all_true", "--check", "HEAD", "--run", run, cwd=torchax_checkout)
    assert done.returncode == status, done.stderr
    assert wanted in done.stdout


def attempt_of(**functions):
    def candidate(name, text):
        diff = "\n" + "".join(f"+{line}\n" for line in text.splitlines())
        return Candidate(Fix(name, diff), (Edit(FixTarget((f"aten.{name}.default",)), name),))

    change = Change("", "", {}, {"f.py": "".join(functions.values()).encode()})
    return Attempt({n: candidate(n, text) for n, text in functions.items()}, "", change, {})


@pytest.mark.parametrize(
    ("result", "blamed"),
    [
        (GateResult(gaps=[Gap("statement", "f.py", (4, 4))]), {"cos"}),
        (GateResult([Difference("torchax", "aten.sin_", "broken", "wrong")]), {"sin"}),
        (GateResult([Difference("torchax", "aten.tan", "broken", "wrong")]), {"sin", "cos"}),
    ],
)
def test_only_the_fix_that_the_gate_faults_is_left_out(result, blamed):
    attempt = attempt_of(sin="def sin(x):\n  return x\n", cos="def cos(x):\n  return x\n")
    assert set(at_fault(attempt, result)) == blamed


def test_an_op_that_a_fix_brings_with_it_is_put_down_to_that_fix():
    attempt = attempt_of(sin="@op(torch.ops.aten.tan)\ndef tan(x): ...\n", cos="def cos(x): ...\n")
    assert set(at_fault(attempt, GateResult(gaps=[Gap("unrun", "aten.tan")]))) == {"sin"}
