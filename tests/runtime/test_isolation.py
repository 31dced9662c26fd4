"""A fault costs one case or one model, and nothing outlives the main process."""

import os
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest
from helpers import COMMAND, ROOT, blockers, check, write_model

PLUGIN = {"PYTHONPATH": str(ROOT / "tests" / "plugin")}
BROKEN_FILES = {
    "bad_import": ("import no_such_library", "No module named 'no_such_library'"),
    "bad_syntax": ("def build(:", "SyntaxError"),
    "bad_build": (
        "def build():\n    raise ValueError('no weights')",
        "no weights (at bad_build.py:2)",
    ),
    "exits": ("import sys\nsys.exit(3)", "SystemExit"),
    "aborts": ("import os\nos.abort()", "SIGABRT"),
    "never_built": ("import time\ntime.sleep(600)", "no answer in 20 s"),
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    write_model(folder, "fatal_ops", "return F.softmin(x, 1), x.cos(), x.tan(), x.sin()")
    write_model(folder, "fatal_later", "return x.atan(), x.flip(0).atan(), x.sin()")
    write_model(folder, "healthy", "print('noise'); return x.sin()")
    write_model(folder, "bad_forward", "return x @ x")
    for name, (source, _) in BROKEN_FILES.items():
        (folder / f"{name}.py").write_text(source)
    limits = ("--timeout", 20, "--trace-timeout", 20, "--memory", 2)
    options = ("--backend", "faulty", "--mode", "eager", *limits)
    return check(folder / "out", *sorted(folder.glob("*.py")), *options, env=PLUGIN)


def test_an_abort_a_hang_and_a_memory_overrun_cost_one_case_each(run):
    row = run["by_key"]["fatal_ops", "faulty", "eager"]
    details = {
        (blocker["op"], blocker["verdict"]): blocker["detail"] for blocker in row["blockers"]
    }
    assert "SIGABRT" in details.pop(("aten.neg", "crash"))
    assert "no answer" in details.pop(("aten.cos", "timeout"))
    assert "memory limit" in details.pop(("aten.tan", "crash"))
    assert not details
    assert (row["verdicts"]["ok"], row["whole_model"]) == (1, "passed")
    assert run["by_key"]["healthy", "faulty", "eager"]["status"] == "ready"


def test_a_crash_in_the_whole_model_check_is_a_blocker(run):
    row = run["by_key"]["fatal_later", "faulty", "eager"]
    assert (row["verdicts"].keys(), row["whole_model"]) == ({"ok"}, "failed")
    assert blockers(row) == {("aten.atan", "crash", "lowering")}


@pytest.mark.parametrize("name", [*BROKEN_FILES, "bad_forward"])
def test_a_broken_model_is_listed_with_its_cause(run, name):
    row = run["by_key"][name, "faulty", "eager"]
    assert row["status"] == "untraced"
    assert BROKEN_FILES.get(name, (None, "cannot be multiplied"))[1] in row["reason"]


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_no_worker_outlives_the_main_process(tmp_path, number):
    model, marker = write_model(tmp_path, "hangs", "return x.cos()"), tmp_path / "hanging"
    main = subprocess.Popen(
        [*COMMAND, "check", model, "--backend", "faulty", "--out", tmp_path / "out"],
        env={**os.environ, **PLUGIN, "HANG_MARKER": str(marker), "OPCOV_CACHE_DIR": str(tmp_path)},
        stderr=subprocess.PIPE,
        text=True,
        # A shell starts background jobs with this signal ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    wait_until(marker.exists)
    children = psutil.Process(main.pid).children(recursive=True)
    main.send_signal(number)
    assert "Traceback" not in main.communicate()[1]
    assert len(children) >= 3
    wait_until(lambda: all(map(is_gone, children)))
    assert (tmp_path / "out/run.json").exists() == (number == signal.SIGINT)
    if number == signal.SIGINT:
        assert main.returncode == 130
        assert not list(Path(tmp_path, "scratch").iterdir())
