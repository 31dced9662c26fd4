"""The sandbox on each kind of system, with programs that need no torch."""

import os
import signal
import subprocess
import sys

import pytest
from systems import SYSTEMS, snapshot

DRIVER = """
import subprocess, sys
from opcov.errors import OpcovError
from opcov.runtime.sandbox.session import confined, sandbox
try:
    with sandbox(sys.argv[2:]) as box:
        print(box.name, flush=True)
        words = [sys.executable, "-c", sys.argv[1], *map(box.inside, sys.argv[2:])]
        command, descriptors = confined(words, None)
        sys.exit(subprocess.run(command, pass_fds=descriptors).returncode)
except OpcovError as error:
    sys.exit(str(error))
"""
IN_THE_FOLDER = """
import multiprocessing, os, shutil, subprocess, sys
from pathlib import Path
from opcov.tracers.programs.sandbox_limits import renaming_by_copy
import sibling

assert Path("../elsewhere/data").read_text() == "data"
Path("log").open("a").write(" and more")
assert Path("log").read_text() == "log and more"
Path(sys.argv[1], "absolute").write_text("new")
Path("inward").write_text("through a link")
assert Path("out/weights").read_text() == "through a link"
with renaming_by_copy():
    os.rename("out", "out.bak")
assert not os.path.exists("out") and os.listdir("out.bak") == ["weights"]
shutil.rmtree("out.bak")
os.makedirs("out/locked/deep")
os.chmod("out/locked", 0o500)
subprocess.run("echo new > out/weights; rm log", shell=True, check=True)
with multiprocessing.Pool(1) as pool:
    assert pool.map(abs, [-1]) == [1]
"""
ELSEWHERE = """
import os, sys
from pathlib import Path
from opcov.tracers.programs.sandbox_limits import refusal

for change in (
    lambda: Path("outward").write_text("junk"),
    lambda: os.truncate(sys.argv[1], 1),
    lambda: Path(sys.argv[1] + ".new").touch(),
    lambda: os.remove(sys.argv[1]),
):
    try:
        change()
        print("done")
    except OSError as error:
        print(refusal(error, "").partition(" a write")[0])
"""


@pytest.fixture
def folder(tmp_path):
    """With the cache inside it, and a name that a mount's options could not hold."""
    folder = tmp_path / "run 1,lr:3"
    files = {"log": "log", "out/weights": "weights", "sibling.py": "", "../elsewhere/data": "data"}
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    (folder / "inward").symlink_to(folder / "out/weights")
    (folder / "outward").symlink_to(tmp_path / "elsewhere/data")
    return folder


def start(folder, system, *arguments):
    return subprocess.Popen(
        [sys.executable, "-c", DRIVER, *map(str, arguments)],
        cwd=folder,
        env=os.environ | {"OPCOV_CACHE_DIR": "cache"},
        preexec_fn=SYSTEMS[system],
        start_new_session=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def run(folder, system, *arguments):
    before = snapshot(folder.parent, but="cache")
    process = start(folder, system, *arguments)
    printed, errors = process.communicate(timeout=60)
    assert snapshot(folder.parent, but="cache") == before
    assert not any((folder / "cache/scratch").iterdir())
    return process.returncode, printed.splitlines(), errors


@pytest.mark.parametrize("system", ["as it is", "unprivileged", "no namespaces"])
def test_writes_in_the_working_folder_are_read_back_and_discarded(folder, system):
    status, _, errors = run(folder, system, IN_THE_FOLDER, folder)
    assert status == 0, errors


@pytest.mark.parametrize("system", ["as it is", "unprivileged", "no namespaces"])
def test_writes_elsewhere_are_discarded_or_refused(folder, system):
    status, (kind, *ends), errors = run(folder, system, ELSEWHERE, folder.parent / "elsewhere/data")
    assert status == 0, errors
    assert ends == [{"overlay": "done", "landlock": "opcov refused"}[kind]] * 4
    assert system != "no namespaces" or kind == "landlock"


def test_with_no_means_of_protection_nothing_runs(folder):
    status, printed, errors = run(folder, "nothing", "open('log', 'w')")
    assert (status, printed, errors.count("\n")) == (1, [], 1)
    assert "Landlock" in errors and "opcov.record()" in errors


def test_ctrl_c_leaves_no_layers(folder):
    program = "import time; open('log', 'w').write('junk'); print(flush=True); time.sleep(60)"
    process = start(folder, "unprivileged", program)
    assert process.stdout.readline() and process.stdout.readline()
    os.killpg(process.pid, signal.SIGINT)
    process.communicate(timeout=30)
    assert (folder / "log").read_text() == "log"
    assert not any((folder / "cache/scratch").iterdir())
