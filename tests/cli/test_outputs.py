"""opcov replaces only its own files, and a failure leaves no earlier report."""

import json
import os
import shutil
import subprocess
import textwrap

import pytest
from helpers import COMMAND, ROOT, opcov

TRACE = ROOT / "tests" / "stored" / "trace-2.json"
CPU = ("--backend", "device:cpu")
REPORTS = ("--junit", "unit.xml", "--markdown=summary.md")


@pytest.fixture(scope="module")
def passed(tmp_path_factory):
    """A folder in which a check and a gate have passed."""
    folder = tmp_path_factory.mktemp("passed")
    for arguments in (
        ("check", TRACE, *CPU),
        ("gate", TRACE, *CPU, "--baseline", "known", "--update"),
        ("gate", "--baseline", "known", *REPORTS),
    ):
        done = opcov(*arguments, cwd=folder)
        assert done.returncode == 0, done.stderr
    return folder


@pytest.fixture
def folder(passed, tmp_path):
    return shutil.copytree(passed, tmp_path / "copy")


def gate_reports(folder):
    return {path.name for glob in ("*.xml", "*.md", "*/gate.*") for path in folder.glob(glob)}


@pytest.mark.parametrize(
    "arguments",
    [
        ("--baseline", "missing"),
        ("--baseline", "known", "--no-such-flag"),
        ("--workers", "many"),
        ("--mode", "eagre"),
        ("--base", "no-such-ref", "--out", "opcov-out"),
    ],
)
def test_a_gate_that_cannot_run_leaves_no_earlier_report(folder, arguments):
    assert len(gate_reports(folder)) == 5
    assert opcov("gate", *arguments, *REPORTS, cwd=folder).returncode == 2
    assert not gate_reports(folder)
    assert (folder / "opcov-out/run.json").exists()


def test_help_removes_nothing(folder):
    assert opcov("gate", *REPORTS, "--help", cwd=folder).returncode == 0
    assert len(gate_reports(folder)) == 5


def test_the_action_removes_only_the_gates_reports(folder):
    step = (ROOT / "action.yml").read_text().split("- name:")[1].partition("run: |\n")[2]
    (folder / "opcov-out/base").mkdir()
    (folder / "opcov-out/base/gate.md").write_text("my notes")
    subprocess.run(["bash", "-ec", textwrap.dedent(step)], cwd=folder, check=True)
    assert gate_reports(folder) == {"unit.xml", "summary.md"}
    assert (folder / "opcov-out/base/gate.md").exists()


def test_a_refused_command_line_leaves_a_checks_results(folder):
    assert opcov("check", "tpyo.py", cwd=folder).returncode == 2
    assert opcov("guide", "inception_pool", cwd=folder).returncode == 0


def test_a_check_that_is_killed_leaves_no_report_and_loses_no_result(folder):
    out = folder / "opcov-out"
    before = {path: path.read_bytes() for path in out.rglob("*.*")}
    os.mkfifo(folder / "begun")
    (folder / "slow.py").write_text("import time\nopen('begun', 'w').close()\ntime.sleep(60)")
    with subprocess.Popen([*COMMAND, "check", "slow.py", *CPU], cwd=folder) as process:
        (folder / "begun").read_text()
        process.kill()
    left = {path.name for path in out.rglob("*.*")}
    assert left == {"run.previous.json", "gate.json", "gate.md", "gate.xml"}
    assert opcov("report", "--run", out / "run.previous.json").returncode == 0
    assert {path: path.read_bytes() for path in out.rglob("*.*")} == before


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("models.csv", ("check", TRACE, "--out", ".")),
        ("workaround.py", ("check", TRACE, "--out", ".")),
        ("guides/inception_pool.md", ("check", TRACE, "--out", ".")),
        ("run.json", ("merge", "opcov-out", "--out", ".")),
        ("opcov-out/report.html", ("report",)),
        ("coverage.csv", ("coverage", TRACE, "--out", ".")),
        ("inception_pool.json", ("trace", TRACE, "--out", ".")),
        ("gate.json", ("gate", "--baseline", "known", "--out", ".")),
        ("README.md", ("gate", "--baseline", "known", "--markdown", "README.md")),
        ("pytest.xml", ("gate", "--baseline", "known", "--junit", "pytest.xml")),
    ],
)
def test_a_users_file_is_never_replaced(folder, name, arguments):
    if arguments[0] == "merge":
        arguments = ("merge", "shard.json", *arguments[2:])
        run = json.loads((folder / "opcov-out/run.json").read_text())
        run["shard"] = {"index": 1, "count": 1, "models": ["inception_pool"]}
        (folder / "shard.json").write_text(json.dumps(run))
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_text("mine")
    done = opcov(*arguments, cwd=folder)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert f"{name} is in the way" in done.stderr
    assert (folder / name).read_text() == "mine"


@pytest.mark.long
def test_opcovs_own_files_and_empty_ones_are_replaced(folder):
    (folder / "summary.md").write_text("")
    again = (("trace", TRACE, "--out", "traces"), ("coverage", TRACE, *CPU))
    for arguments in (*again, *again, ("gate", "--baseline", "known", *REPORTS)):
        done = opcov(*arguments, cwd=folder)
        assert done.returncode == 0, done.stderr
    assert "The gate passes" in (folder / "summary.md").read_text()


def test_a_workaround_and_a_guide_of_an_earlier_version_are_known(tmp_path):
    shutil.copy(ROOT / "tests/stored/format-1-run.json", tmp_path / "run.json")
    assert [opcov("report", "--run", tmp_path).returncode for _ in range(2)] == [0, 0]
    assert (tmp_path / "workaround.py").exists()
