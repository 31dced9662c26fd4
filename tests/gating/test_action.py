"""The GitHub action's main step, with a stub in place of opcov."""

import os
import re
import subprocess
import textwrap

import pytest
from helpers import ROOT
from repositories import commit, git

STUB = """#!/bin/bash
IFS="|"; echo "$*"
if [ "$2" = --base ]; then git merge-base "$3" HEAD; fi
mkdir -p opcov-out; echo report > opcov-out/gate.md
exit "${STATUS:-0}"
"""


def run_action(folder, **given):
    step = (ROOT / "action.yml").read_text().partition("- name: Gate")[2].partition("- name:")[0]
    head, _, script = step.partition("run: |\n")
    stub = folder / "temp" / "opcov" / "bin" / "opcov"
    stub.parent.mkdir(parents=True, exist_ok=True)
    stub.write_text(STUB)
    stub.chmod(0o755)
    env = dict.fromkeys(re.findall(r"(\w+): \$\{\{", head), "") | {"PYTHON": "py", **given}
    env |= {"RUNNER_TEMP": str(folder / "temp"), "GITHUB_STEP_SUMMARY": str(folder / "summary")}
    command = ["bash", "-eo", "pipefail", "-c", textwrap.dedent(script)]
    return subprocess.run(command, cwd=folder, env=os.environ | env, text=True, capture_output=True)


@pytest.fixture
def commits(tmp_path):
    """A pull request that began at `first`, and GitHub's merge of it into `second`."""
    origin = tmp_path / "origin"
    first = commit(origin, {"a": "1"})
    git(origin, "checkout", "-b", "topic")
    topic = commit(origin, {"b": "1"})
    git(origin, "checkout", "main")
    second = commit(origin, {"a": "2"})
    git(origin, "checkout", "-b", "merged")
    git(origin, "merge", "topic", "-m", "Merge")
    return {"first": first, "second": second, "topic": topic}


def clone(tmp_path, branch):
    git(tmp_path, "clone", "--depth=1", "--branch", branch, (tmp_path / "origin").as_uri(), "clone")
    return tmp_path / "clone"


@pytest.mark.parametrize(("branch", "base"), [("merged", "second"), ("topic", "first")])
def test_a_pull_request_is_compared_with_what_it_was_merged_into(tmp_path, commits, branch, base):
    folder = clone(tmp_path, branch)
    # This is how git's own tests stand in for a container's other user.
    more = {"GIT_TEST_ASSUME_DIFFERENT_OWNER": "1", "GIT_CONFIG_GLOBAL": str(tmp_path / "global")}
    for trusted in (tmp_path / "origin", tmp_path / "origin" / ".git"):
        git(tmp_path, "config", "-f", more["GIT_CONFIG_GLOBAL"], "--add", "safe.directory", trusted)
    done = run_action(folder, BASE_BRANCH="main", EVENT_HEAD=commits["topic"], **more)
    expected = ["gate|--base|origin/main|--backend|@py|--out|opcov-out", commits[base]]
    assert done.stdout.splitlines() == expected, done.stderr


def test_a_push_is_compared_with_the_commit_before_it(tmp_path, commits):
    done = run_action(clone(tmp_path, "main"), EVENT_BASE=commits["first"])
    assert done.stdout.splitlines()[1] == commits["first"]


def test_a_checkout_without_the_pull_request_is_refused(tmp_path, commits):
    event = {"GITHUB_EVENT_NAME": "pull_request_target", "EVENT_HEAD": commits["topic"]}
    done = run_action(clone(tmp_path, "main"), BASE_BRANCH="main", **event)
    assert (done.returncode, done.stdout) == (2, "") and "Run on pull_request" in done.stderr


def test_a_ref_and_a_baseline_are_one_gate_whose_arguments_stay_text(tmp_path, commits):
    folder, arguments = clone(tmp_path, "topic"), "--op 'a b*'\n--probe $(exit)\n"
    done = run_action(folder, BASE="main", BASELINE="known", ARGUMENTS=arguments, STATUS="3")
    assert done.stdout.splitlines() == [
        "gate|--base|FETCH_HEAD|--baseline|known|--backend|@py|--out|opcov-out"
        "|--op|a b*|--probe|$(exit)",
        commits["first"],
    ]
    assert (done.returncode, (folder / "summary").read_text()) == (3, "report\n")
