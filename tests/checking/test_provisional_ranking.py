"""The provisional ranking of a large run, and what an interrupted run leaves."""

import json
import signal
import subprocess

import torch
from helpers import COMMAND, cases_of, check

from opcov.checking.provisional_ranking import ProvisionalRanking
from opcov.checking.started_backends import start_backends
from opcov.cli.output_files import PREVIOUS, set_run_aside
from opcov.records.cases import Call, Case, TensorSpec
from opcov.records.jobs import TraceJob
from opcov.records.options import Scope
from opcov.records.traces import Recording, Trace, Use
from opcov.records.verdicts import Cause, Lowering, Verdict
from opcov.runtime.environments import resolve_backend
from opcov.runtime.resources import Resources

MODELS = 20


def case(op, size):
    return Case(Call(op, [{"tensor": 0}]), (TensorSpec((size,), "float32"),))


def provisional():
    """Every model calls sin at a size of its own, and one calls cos too."""
    calls = [[case("torch.sin", n + 1), *[case("torch.cos", 1)] * (n == 0)] for n in range(MODELS)]
    recordings = (Recording(tuple(map(Use, own))) for own in calls)
    return ProvisionalRanking("x", (Trace(f"m{n}", {"eager": r}) for n, r in enumerate(recordings)))


def failure(op):
    return Verdict("missing", "", (Cause(Lowering(op, op), "missing", ""),))


def test_a_few_of_each_signature_go_first_and_the_commonest_lead():
    expected = [case("torch.sin", 1), case("torch.sin", 6), case("torch.cos", 1)]
    assert provisional().telling_cases() == [each.id for each in expected]


def test_cases_that_have_not_run_are_guessed_from_those_like_them():
    def estimates(verdicts):
        return [(cause.lowering.op, count) for cause, count in provisional().ranking(verdicts)]

    verdicts = {case("torch.sin", 1).id: failure("sin"), case("torch.cos", 1).id: failure("cos")}
    assert estimates(verdicts) == [("sin", MODELS), ("cos", 1)]
    verdicts |= {case("torch.sin", n + 1).id: Verdict("ok") for n in range(1, MODELS)}
    assert estimates(verdicts) == [("cos", 1), ("sin", 1)]


def test_an_interrupted_run_writes_what_it_has_and_spares_the_last_whole_one(tmp_path):
    check(tmp_path, "starter:vit", "--mode", "eager", "--op", "gelu")
    whole = (tmp_path / "run.json").read_bytes()
    process = subprocess.Popen(
        [*COMMAND, "check", "zoo:transformers.qwen*", "--mode", "eager", "--out", tmp_path],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    )
    next(line for line in process.stderr if line.startswith("Provisional ranking"))
    process.send_signal(signal.SIGTERM)
    assert "this run is partial" in process.stderr.read()
    assert process.wait() == 128 + signal.SIGTERM
    run = json.loads((tmp_path / "run.json").read_text())
    assert run["interrupted"]
    assert {"blocked", "incomplete"} <= {row["status"] for row in run["models"]}
    assert not any("unchecked" in r["verdicts"] for r in run["models"] if r["status"] == "ready")
    # As the next check begins.
    set_run_aside(tmp_path)
    assert (tmp_path / PREVIOUS).read_bytes() == whole


def test_tracing_alone_finds_what_is_missing_raises_or_has_another_dtype():
    x = torch.randn(3, 4)
    calls = {
        "right": (torch.tanh, x),
        "right in 32 bits": (torch.argmax, x),
        "missing": (torch._is_all_true, x > 0),
        "raises": (lambda x, w: torch.nn.functional.linear(input=x, weight=w), x, x + 1),
        "another dtype": (lambda mask: mask.sum(1, dtype=torch.float32), x > 0),
    }
    names = {cases_of(*call)[-1].id: name for name, call in calls.items()}
    jobs = [[TraceJob(cases_of(*call)[-1])] for call in calls.values()]
    with start_backends([resolve_backend("torchax")], Scope(), Resources(1)) as started:
        found = {names[done.job.case.id]: done.result for done in started.checkers[0].run(jobs)}
    assert found == {name: not name.startswith("right") for name in calls}
