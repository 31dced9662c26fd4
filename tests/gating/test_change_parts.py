"""The parts of `opcov gate --base` that need no backend: diffs, git, C++ and the action."""

import json
import os
import re
import subprocess
import textwrap

import pytest
from helpers import ROOT, opcov

from opcov.gating import compiled
from opcov.gating.diffs import diff_of
from opcov.gating.findings import Findings, Regression, Untested
from opcov.reports.gate_change import output_of
from opcov.reports.gate_output import Places, deliver

SOURCE = '''\
import jax
LIMIT = 1

def clip(x, dim):
  """Clips."""
  if dim < 0:
    dim += 1
  return x
'''
CPP = """\
namespace torch_xla {
XLATensorPtr cumsum(XLATensorPtr x) { return MakeNode<CumSum>(x); }
XlaOpVector CumSum::Lower(Context* c) const {
  return BuildScan(c, "{");  // A remark.
}
XlaOp BuildScan(Context* c) {
  return One(c);
}
XlaOp Unused() { return 1; }
at::Tensor XLANativeFunctions::cumsum(const at::Tensor& self) {
  return tensor_methods::cumsum(self);
}
at::Tensor XLANativeFunctions::flip(const at::Tensor& self) { return self; }
}
"""


def diff(old, new):
    return diff_of({"p/a.py": SOURCE.encode()}, {"p/a.py": SOURCE.replace(old, new).encode()})


def git(folder, *arguments):
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.com")
    subprocess.run(["git", *identity, *arguments], cwd=folder, check=True, capture_output=True)


@pytest.mark.parametrize(
    ("old", "new"),
    [("Clips.", "Cuts."), ("return x", "return (\n x)  # Why."), ("x, dim", "x, dim: int")],
)
def test_comments_layout_and_annotations_are_no_change(old, new):
    assert not diff(old, new)


def test_adjacent_lines_that_never_ran_are_one_stretch():
    found = diff("  return x", "  if x:\n    a = 1\n    # Why.\n    b = 2\n  y = x\n  return y")
    missed = found.unexecuted({("p/a.py", 8), ("p/a.py", 12)})
    assert [(first.line, last.last) for first, last in missed] == [(9, 11), (13, 13)]


def test_a_deleted_guard_and_a_library_setting_are_changes():
    assert [each.line for each in diff("  if dim < 0:\n    dim += 1\n", "").scars] == [6]
    assert [each.configures for each in diff("LIMIT = 1", "jax.config.update()").changed] == [True]
    assert [each.configures for each in diff("LIMIT = 1", "LIMIT = 2").changed] == [False]


def test_a_cpp_diff_leads_to_its_ops():
    def aims(old, new):
        trees = ({"x/csrc/a.cpp": text.encode()} for text in (CPP, CPP.replace(old, new)))
        found, strays = compiled.aims_of(*trees)
        return [(aim.op, aim.source) for aim in found], strays

    assert aims("One(c)", "Two(c)") == ([("aten.cumsum", "x/csrc/a.cpp:7")], [])
    assert aims("return self;", "return {};") == ([("aten.flip", "x/csrc/a.cpp:13")], [])
    assert aims("return 1", "return 2") == ([], [("x/csrc/a.cpp", 9, 9)])
    assert aims("A remark", "Another") == ([], [])


def test_what_cannot_be_compared_is_refused(tmp_path, torchax_checkout):
    def refusal(folder, *arguments, **env):
        done = opcov("gate", "--base", *arguments, cwd=folder, env=env)
        assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1), done.stderr
        return done.stderr

    checkout, ceiling = torchax_checkout, str(tmp_path.parent)
    assert "needs a git repository" in refusal(tmp_path, "HEAD", GIT_CEILING_DIRECTORIES=ceiling)
    assert "no branch, tag or commit 'nowhere'" in refusal(checkout, "nowhere")
    assert "does not go with --base" in refusal(checkout, "HEAD", "--update")
    git(checkout, "commit", "--allow-empty", "-m", "Second")
    git(tmp_path, "clone", "--depth=1", checkout.as_uri(), "shallow")
    assert "shallow" in refusal(tmp_path / "shallow", "HEAD~")
    elsewhere = refusal(checkout, "HEAD", PYTHONPATH=str(tmp_path / "shallow"))
    assert f"Set PYTHONPATH={checkout}" in elsewhere
    (checkout / "torchax" / "new.py").write_text("def (")
    assert "torchax/new.py does not parse" in refusal(checkout, "HEAD")


def test_a_change_to_comments_passes_without_a_backend(tmp_path, torchax_checkout):
    file = torchax_checkout / "torchax" / "ops" / "jaten.py"
    file.write_text(f"# A remark.\n{file.read_text()}")
    (tmp_path / "jax.py").write_text("raise SystemExit('imported')")
    flags = ("--json", "--fail-untested", "--out", tmp_path / "out")
    env = {"PYTHONPATH": str(tmp_path)}
    done = opcov("gate", "--base", "HEAD", *flags, cwd=torchax_checkout, env=env)
    assert (done.returncode, json.loads(done.stdout)["passed"]) == (0, True)
    assert sorted(os.listdir(tmp_path / "out")) == ["gate.json", "gate.md", "gate.xml", "repro"]


def test_annotations_keep_text_as_text(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    regression = Regression("aten.a", "b,c.py:3", "error", "f()", "eager", "ok", "1%\n::stop::")
    untested = (Untested("d.py", 5, 7),)
    found = Findings("torchax", "main", "python", regressions=(regression,), untested=untested)
    deliver(output_of(found, tmp_path), Places(tmp_path, prints_json=True))
    out, err = capsys.readouterr()
    assert json.loads(out)["untested"] == [{"source": "d.py:5", "last_line": 7}]
    error, warning = err.splitlines()
    assert error.startswith("::error file=b%2Cc.py,line=3,") and error.endswith("1%25%0A::stop::")
    assert warning.startswith("::warning file=d.py,line=5,endLine=7,")


def test_untested_lines_fail_only_on_request():
    untested = (Untested("d.py", 5, 7),)
    assert not Findings("torchax", "main", "python", untested=untested).failed
    assert Findings("torchax", "main", "python", untested=untested, untested_fails=True).failed


def run_action(folder, **given):
    """The arguments of each `opcov gate` that the action's main step runs."""
    step = (ROOT / "action.yml").read_text().partition("- name: Gate")[2].partition("- name:")[0]
    head, _, script = step.partition("run: |\n")
    stub = folder / "temp" / "opcov" / "bin" / "opcov"
    stub.parent.mkdir(parents=True, exist_ok=True)
    stub.write_text('#!/bin/bash\nIFS="|"; echo "$*"\n')
    stub.chmod(0o755)
    env = dict.fromkeys(re.findall(r"(\w+): \$\{\{", head), "") | {"PYTHON": "py", **given}
    env |= {"RUNNER_TEMP": str(folder / "temp"), "GITHUB_STEP_SUMMARY": str(folder / "summary")}
    command = ["bash", "-eo", "pipefail", "-c", textwrap.dedent(script)]
    return subprocess.check_output(
        command, cwd=folder, env=os.environ | env, text=True
    ).splitlines()


def test_the_action_needs_no_inputs_and_takes_them_all(tmp_path, torchax_checkout):
    first = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=torchax_checkout, text=True)
    git(torchax_checkout, "branch", "first")
    git(torchax_checkout, "commit", "--allow-empty", "-m", "Second")
    git(tmp_path, "clone", "--depth=1", torchax_checkout.as_uri(), "shallow")
    clone = tmp_path / "shallow"
    assert run_action(clone, EVENT_BASE=first.strip()) == [
        "gate|--base|FETCH_HEAD|--backend|@py|--out|opcov-out"
    ]
    (clone / "known").write_text("backend torchax a=1\nbackend torch_xla b=2\n")
    arguments = "--op 'a b*'\n--probe $(exit)\n"
    assert run_action(clone, EVENT_BASE="abc", BASELINE="known", ARGUMENTS=arguments) == [
        "gate|--baseline|known|--backend|torchax@py|--backend|torch_xla@py|--out|opcov-out"
        "|--op|a b*|--probe|$(exit)"
    ]
