"""`opcov fix`, from a run to a patch in a checkout."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest
import torch
from helpers import COMMAND, check, opcov, write_model

from opcov import OpcovError, Run
from opcov.fixing.blockers_by_name import defects_named, failing_cases
from opcov.fixing.line_endings import fitted
from opcov.formats.runfile import read_run
from opcov.gate.by_diff.checkout import read_tree
from opcov.records.cases import Call
from opcov.reports.run_layout import Layout
from opcov.worker.trial import Trial
from opcov.worker.vary.trial_edits import resized, shrunk

BODY = """\
pooled = torch.special.airy_ai(x)
triple = x.mul(3)
whole = triple - triple.type_as(pooled.long())
rows = x.mul(2)[torch.tensor([2, 0])]
scaled = x.mul(4)
scaled.narrow(1, 0, 2).mul_(2)
return x.mul(2).erfc_(), pooled, whole, rows, scaled, torch.full_like(x, 2, layout=torch.strided)"""
# Registers a stub, then runs the tests in a folder.
WITH_STUBS = """
import sys, unittest, jax.numpy as jnp, torch, torchax
env = torchax.default_env()
def passes():
    tests = unittest.defaultTestLoader.discover("test")
    assert tests.countTestCases() > 1
    return unittest.TextTestRunner().run(tests).wasSuccessful()
def right(x):
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        return jnp.asarray(torch.special.airy_ai(env.j2t_copy(x)).numpy())
# The last is right near zero, as a short series would be.
stubs = [lambda x: x, jnp.zeros_like, lambda x: right(x.clip(-2, 2))]
results = [passes()]
for lowering in (*stubs, right):
    op = torch.ops.aten.special_airy_ai.default
    env._ops[op] = torchax.ops.ops_registry.Operator(op, lowering, True, False, False, False)
    results.append(passes())
print(results)
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fixing")
    model = write_model(folder, "several", BODY)
    return check(folder / "out", model, "--mode", "eager", "--no-whole-model", guides=True)


@pytest.fixture(scope="module")
def layout(run):
    return Layout(read_run(run["folder"]))


def apply(patch, checkout):
    subprocess.run(["git", "apply"], input=patch, text=True, cwd=checkout, check=True)


@pytest.mark.long
def test_a_verified_patch_holds_the_fix_and_a_test(run, torchax_checkout):
    done = opcov("fix", "erfc_", "--run", run["folder"], cwd=torchax_checkout)
    assert done.returncode == 0, done.stderr
    assert "passes the gate" in done.stdout
    status = ["git", "status", "--porcelain", "--ignored"]
    assert subprocess.check_output(status, cwd=torchax_checkout) == b""
    apply(done.stdout, torchax_checkout)
    entry = "  torch.ops.aten.erfc_: op_base.InplaceOp(torch.ops.aten.erfc),\n"
    assert entry in (torchax_checkout / "torchax/ops/jaten.py").read_text()
    assert len(list(torchax_checkout.glob("test/test_erfc_*.py"))) == 1


def test_without_a_fix_the_patch_holds_a_test_that_no_stub_passes(run, torchax_checkout):
    done = opcov("fix", "torch.special.airy_ai", "--run", run["folder"])
    assert done.returncode == 1, done.stderr
    for wanted in ("aten::special_airy_ai(Tensor x", "torchax/ops/jaten.py"):
        assert wanted in done.stdout
    assert done.stdout.count("diff --git") == 1
    apply(done.stdout, torchax_checkout)
    printed = subprocess.check_output([sys.executable, "-c", WITH_STUBS], cwd=torchax_checkout)
    assert printed.decode().strip() == "[False, False, False, False, True]"


@pytest.mark.parametrize(
    ("op", "edit"),
    [
        ("aten.full_like", "layout=None"),
        ("aten.type_as", "-  def type_as(self, other):"),
        ("aten.index", "+def _index_parts("),
    ],
)
def test_kinds_of_fix(layout, torchax_checkout, op, edit):
    fix = layout.by_op["torchax", op].remedy.fix
    assert edit in fix.diff
    apply(fix.diff, torchax_checkout)


def test_blame_lands_where_the_edit_belongs(run, layout):
    assert "lowering of `aten.slice`" in Run.load(run["folder"]).guide("several")
    assert defects_named(layout, "aten.slice", None)[0].first.op == "aten.narrow"
    index = layout.by_op["torchax", "aten.index"]
    assert "def getitem(" in index.remedy.pieces[0].text
    assert index.remedy.suffices


def test_no_stub_passes_any_repro(layout):
    found = [each for defect in layout.defects.values() for each in defect.explanations]
    assert len(found) == 6
    assert all(each.repro and each.expected and not each.fooled_by for each in found)


@pytest.mark.parametrize(
    "name", ["aten::erfc_", "torch.ops.aten.erfc_.default", "torch.Tensor.erfc_"]
)
def test_an_op_goes_by_any_of_its_names(layout, name):
    assert defects_named(layout, name, None)[0].first.op == "aten.erfc_"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["aten.erfc"], "is not a blocker in this run. The nearest: aten.erfc_, "),
        ([], "Name one blocker"),
        (["erfc_", "--all"], "Name one blocker"),
        (["--all", "--check", "HEAD"], "Leave out --all"),
        (["erfc_", "--backend", "torch_xla"], "It has torchax."),
    ],
)
def test_bad_usage(run, arguments, message):
    done = opcov("fix", *arguments, "--run", run["folder"])
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert message in done.stderr


def test_a_run_without_guides_has_no_cases_to_go_by(run, tmp_path):
    document = json.loads((run["folder"] / "run.json").read_text())
    (tmp_path / "run.json").write_text(json.dumps(document | {"guidance": []}))
    bare = Layout(read_run(tmp_path))
    with pytest.raises(OpcovError, match="without --no-guides"):
        failing_cases(bare, bare.by_op["torchax", "aten.erfc_"])


def test_a_shrunk_case_keeps_its_offsets_in_range():
    tensors = torch.ones(24, 8), torch.ones(4, 8, 8), torch.tensor([0, 0, 9, 24], dtype=torch.int32)
    call = Call("torch._grouped_mm", [{"tensor": slot} for slot in range(3)])
    trial = Trial(call, dict(enumerate(tensors)))
    assert resized(trial, [(0, 0)], 6).tensors[2].tolist() == [1, 3, 4, 6]
    assert resized(trial, [(1, 0), (2, 0)], 2).tensors[2].tolist() == [12, 24]
    assert resized(trial, [(1, 2)], 4).tensors[2].tolist() == [0, 0, 9, 24]


def test_a_shrunk_case_keeps_its_lengths_and_indices_in_range():
    call = Call("torch._pack_padded_sequence", [{"tensor": 0}, {"tensor": 1}, False])
    for lengths, wanted in (([16, 9], [2, 2]), ([14, 9], [1, 1])):
        trial = Trial(call, {0: torch.ones(16, 2, 5), 1: torch.tensor(lengths)})
        assert shrunk(trial, [(0, 0)], 2).tensors[1].tolist() == wanted


@pytest.mark.long
def test_the_test_of_a_random_op_passes_once_it_is_fixed(tmp_path):
    model = write_model(tmp_path, "draws", "return torch.empty_like(x).exponential_(2)")
    run = check(tmp_path / "out", model, "--mode", "eager", "--no-whole-model", guides=True)
    done = opcov("fix", "exponential_", "--run", run["folder"])
    assert done.returncode == 0, done.stderr
    assert "def test_exponential_matches_cpu" in done.stdout


def with_crlf(checkout):
    subprocess.run(["git", "config", "core.autocrlf", "true"], cwd=checkout, check=True)
    shutil.rmtree(checkout / "torchax")
    subprocess.run(["git", "checkout", "-q", "."], cwd=checkout, check=True)
    return checkout


@pytest.mark.parametrize("autocrlf", ["true", "false"])
def test_a_diff_is_fitted_to_files_with_crlf(layout, torchax_checkout, autocrlf):
    checkout = with_crlf(torchax_checkout)
    diff = fitted(
        layout.by_op["torchax", "aten.full_like"].remedy.fix.diff, read_tree(checkout, ["torchax"])
    )
    command = ["git", "-c", f"core.autocrlf={autocrlf}", "apply", "--whitespace=error"]
    subprocess.run(command, input=diff.encode(), cwd=checkout, check=True)
    edited = (checkout / re.search(r"^--- a/(.*)", diff, re.MULTILINE)[1]).read_bytes()
    assert edited.count(b"\n") == edited.count(b"\r\n") > 0


@pytest.mark.long
def test_a_patch_verifies_and_applies_under_autocrlf(tmp_path, torchax_checkout):
    checkout = with_crlf(torchax_checkout)
    model, env = write_model(tmp_path, "m", "return (x * 2).erfc_()"), {"PYTHONPATH": str(checkout)}
    check(tmp_path / "out", model, "--mode", "eager", "--no-whole-model", guides=True, env=env)
    command = [*COMMAND, "fix", "erfc_", "--run", tmp_path / "out"]
    patch = subprocess.check_output(command, cwd=checkout, env=os.environ | env)
    subprocess.run(["git", "apply"], input=patch, cwd=checkout, check=True)
    assert (
        b"InplaceOp(torch.ops.aten.erfc),\r\n" in (checkout / "torchax/ops/jaten.py").read_bytes()
    )
