"""`opcov gate --base` on the example plug-in, a backend of one file that opcov does not know."""

import json

import pytest
from helpers import ROOT, opcov
from repositories import commit, write

from opcov.gate.by_diff.change import Change
from opcov.gate.by_diff.run import ByDiff
from opcov.gate.by_diff.session import session
from opcov.gate.result import GateResult
from opcov.records.backends import Settings
from opcov.runtime.environments import BackendSpec, resolve_backend
from opcov.runtime.resources import Resources

FILE = "numpy_backend.py"
SOURCE = (ROOT / "examples" / "numpy_backend" / FILE).read_text()
INFO = "numpy_backend-0.dist-info"
INSTALLED = {
    f"{INFO}/METADATA": "Metadata-Version: 2.1\nName: numpy-backend\nVersion: 0\n",
    f"{INFO}/entry_points.txt": "[opcov.backends]\nnumpy = numpy_backend:NumpyAdapter\n",
}


def line_of(text):
    return SOURCE[: SOURCE.index(text)].count("\n") + 1


@pytest.fixture(scope="module")
def gate():
    python = resolve_backend("device:cpu").python
    spec = BackendSpec("numpy", "numpy", "numpy_backend:NumpyAdapter", python)
    with session(spec, None, Settings(), Resources()) as started:

        def run(old, new):
            trees = ({FILE: text.encode()} for text in (SOURCE, SOURCE.replace(old, new, 1)))
            ByDiff(started, Change("main", "", *trees), repros=False).compare(
                result := GateResult()
            )
            return result

        yield run


@pytest.mark.long
def test_a_bad_edit_fails_with_its_op_and_line(gate):
    (found,) = gate("np.maximum(x, 0)", "np.minimum(x, 0)").regressions
    assert (found.op, found.kind) == ("aten.relu", "wrong")
    assert found.source == f"{FILE}:{line_of('np.maximum')}"


def test_a_change_that_stops_it_from_importing_fails(gate):
    (found,) = gate("def start(self) -> None", "def start(self) -> Undefined").regressions
    assert (found.op, found.source) == ("import numpy", f"{FILE}:{line_of('def start')}")


def from_the_command_line(folder, edited, *options):
    commit(folder / "checkout", {FILE: SOURCE})
    write(folder, INSTALLED | {f"checkout/{FILE}": edited})
    env = {"PYTHONPATH": str(folder)}
    return opcov("gate", "--base", "main", *options, cwd=folder / "checkout", env=env)


@pytest.mark.long
def test_a_budget_that_cuts_the_plan_short_is_inconclusive(tmp_path):
    edited = SOURCE.replace("np.maximum(x, 0)", "np.maximum(0, x)")
    done = from_the_command_line(tmp_path, edited, "--budget", 1)
    assert done.returncode == 3, done.stdout + done.stderr
    assert "--budget" in done.stdout


@pytest.mark.long
def test_code_that_nothing_runs_is_status_3(tmp_path):
    edited = SOURCE + "def unused(x): return x\n"
    done = from_the_command_line(tmp_path, edited, "--json")
    assert done.returncode == 3, done.stdout + done.stderr
    found, line = json.loads(done.stdout), edited.count("\n")
    assert (found["result"], found["passed"], found["ops"]) == ("inconclusive", False, [])
    assert found["untested"] == [{"source": f"{FILE}:{line}", "last_line": line}]
