"""What `opcov gate --base` reads from a git checkout, and what it takes for a change."""

import json
import os
import shutil

import pytest
from helpers import opcov
from repositories import commit, git, write

from opcov.gate.by_diff.affected_ops import SHARED_CODE, affected_by
from opcov.gate.by_diff.change import change_of
from opcov.gate.by_diff.checkout import Repository
from opcov.records.gate import Outline

PROJECT = '[project]\nversion = "1"\ndependencies = ["jax"]\n[tool.ruff]\nline-length = 1\n'
FILES = {
    "p/__init__.py": "import beside\nA = 1\n",
    "p/table.txt": "a\nb\n",
    "beside.py": "B = 1\n",
    "apart.py": "C = 1\n",
    "pyproject.toml": PROJECT,
    "codegen/ops.yaml": "supported:\n  - abs\n",
}


@pytest.fixture
def folder(tmp_path):
    commit(tmp_path, FILES)
    return tmp_path.resolve()


def change(folder, is_python=True):
    return change_of(Repository(folder), folder / "p", "main", is_python)


def test_a_branch_is_not_blamed_for_what_main_has_since_gained(folder):
    git(folder, "branch", "topic")
    commit(folder, {"p/__init__.py": "import beside\nA = 2\n"})
    git(folder, "checkout", "topic")
    commit(folder, {"p/own.py": "D = 1\n"})
    found = change(folder)
    assert found.python.files == ["p/own.py"] and found.base.startswith("the merge base with main")
    git(folder, "merge", "--no-commit", "main")
    assert change(folder).python.files == ["p/own.py"]


@pytest.mark.parametrize(
    "files",
    [
        {"p/.__init__.py.swp": "x", "p/__init__.py~": "x", "p/README.md": "x"},
        {"apart.py": "C = 2\n", "tests/setup.py": "x", "docs/a.cpp": "x"},
        {"pyproject.toml": PROJECT.replace("1", "2")},
    ],
)
def test_what_is_neither_built_nor_run_is_no_change(folder, files):
    write(folder, files)
    assert not change(folder)


def test_line_endings_that_git_wrote_are_no_change(folder):
    git(folder, "config", "core.autocrlf", "true")
    shutil.rmtree(folder / "p")
    git(folder, "checkout", ".")
    assert b"\r\n" in (folder / "p/table.txt").read_bytes()
    assert not change(folder)


@pytest.mark.parametrize(
    ("file", "text", "needs_building"),
    [
        ("p/table.txt", "c\n", False),
        ("p/new.json", "{}", False),
        ("beside.py", "B = 2\n", False),
        ("pyproject.toml", PROJECT.replace("jax", "jax>1"), True),
        ("p/kernel.c", "int a;", True),
    ],
)
def test_what_is_built_or_run_is_one(folder, file, text, needs_building):
    write(folder, {file: text})
    found = change(folder)
    assert found and found.needs_building == [file] * needs_building


@pytest.mark.parametrize(
    ("file", "text", "named"),
    [
        ("codegen/ops.yaml", "supported:\n  - cumsum\n", ["aten.abs", "aten.cumsum"]),
        ("p/csrc/BUILD", "cc_library()", []),
        ("WORKSPACE", "xla_hash = 'b'", []),
        ("p/csrc/ops.cpp", "PTXLA_UNARY_OP(Abs, at::aten::abs, xla::Neg);", ["aten.abs"]),
    ],
)
def test_all_that_goes_into_a_compiled_backend_may_bear_on_any_op(folder, file, text, named):
    write(folder, {file: text})
    found = affected_by(change(folder, False), Outline(), Outline(), {"abs", "cumsum"}, True)
    assert [each.op for each in found.ops] == [SHARED_CODE, *named] and found.has_modules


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
    git(
        tmp_path / "shallow",
        "fetch",
        "--depth=1",
        "origin",
        git(checkout, "rev-parse", "HEAD~").strip(),
    )
    assert "too shallow" in refusal(tmp_path / "shallow", "FETCH_HEAD")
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
