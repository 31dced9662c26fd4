"""The baseline file, and what counts as a change from it."""

from dataclasses import replace

import pytest
import torch
from helpers import cases_of, opcov

from opcov import OpcovError
from opcov.formats.baseline import Baseline, Entry, Pin, read_baseline, with_remarks, write_baseline
from opcov.gate.by_models import pinned_traces
from opcov.gate.by_models.expected import Expectations
from opcov.records.backends import Settings
from opcov.records.options import Scope
from opcov.records.traces import Recording, Use
from opcov.records.verdicts import FAILURES, Cause, Lowering, State, Verdict
from opcov.tracers import targets

ODD_NAME = "a model # with, odd\ntext"
BASELINE = Baseline(
    {"torchax": {"version": "1", "jax": "2"}},
    Scope(("eager",), Settings(x64=True), whole_model=False),
    {
        ODD_NAME: Pin("0" * 16, False),
        "starter:bert": Pin("1" * 16, True, {"eager": ("torch.exp",)}),
    },
    {
        ("torchax", "eager", "abc"): Entry(
            State("wrong", ("aten.exp",)), "torch.exp", "(f[2])", (ODD_NAME,)
        )
    },
)
WHERE = ("torchax", "eager", "starter:bert")


@pytest.fixture
def path(tmp_path):
    write_baseline(BASELINE, tmp_path / "baseline")
    return tmp_path / "baseline"


@pytest.mark.parametrize(
    "saved",
    [
        lambda b: b,
        lambda b: b.replace(b"\n", b"\r\n"),
        lambda b: b"\xef\xbb\xbf" + b,
        lambda b: b.replace(b"\n", b" \n\n"),
    ],
)
def test_a_baseline_reads_the_same_however_it_was_saved(path, saved):
    path.write_bytes(saved(path.read_bytes()))
    assert read_baseline(path) == BASELINE


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda text: "", "damaged"),
        (lambda text: text[: text.index("model starter")], "damaged"),
        (lambda text: text.replace(" wrong ", " wron "), "line 10"),
        (lambda text: text.replace("\nknown", "\n<<<<<<< HEAD\nknown"), "merge conflict"),
        (lambda text: text.replace("format 1", "format 2"), "newer opcov"),
        (lambda text: text + text, "damaged"),
    ],
)
def test_a_damaged_baseline_is_refused(path, damage, words):
    path.write_text(damage(path.read_text()))
    with pytest.raises(OpcovError, match=words):
        read_baseline(path)


def test_a_missing_baseline_is_status_2(tmp_path):
    done = opcov("gate", "--baseline", tmp_path / "none")
    assert (done.returncode, done.stdout) == (2, "")
    assert "--update" in done.stderr


def test_reasons_outlive_an_update_that_changes_the_case_id(path):
    text = path.read_text().replace("\nknown", "\n# Since the start.\nknown")
    path.write_text(text.replace("text\n\nmodel", "text # see #12\n\nmodel"))
    retraced = replace(
        BASELINE, entries={("torchax", "eager", "def"): BASELINE.entries["torchax", "eager", "abc"]}
    )
    write_baseline(with_remarks(retraced, read_baseline(path)), path)
    above, line = path.read_text().split("\n\n")[2].splitlines()
    assert above == "# Since the start."
    assert " def " in line and line.endswith("# see #12")


def verdict(text):
    outcome, _, op = text.partition(" ")
    causes = (Cause(Lowering("id", op or "aten.exp"), outcome, ""),) if outcome in FAILURES else ()
    return Verdict(outcome, causes=causes)


def kinds(before, after, now=None, pinned=True):
    (case,) = cases_of(torch.exp, torch.ones(2))
    entry = Entry(verdict(before).state, "torch.exp", "", (WHERE[2],))
    baseline = replace(BASELINE, entries={} if before == "ok" else {(*WHERE[:2], case.id): entry})
    expected = Expectations(baseline).of(
        WHERE, Recording((Use(case),)) if pinned else None, now is None, None
    )
    cases = [case] if now is None else now
    pairs = expected.pairs(WHERE[:0:-1], cases, {c.id: verdict(after) for c in cases})
    return [each.change for each in pairs if each.change != "same"]


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ("ok", "ok", []),
        ("ok", "wrong", ["broken"]),
        ("ok", "imprecise", ["degraded"]),
        ("ok", "fallback", ["degraded"]),
        ("ok", "unchecked", ["unchecked"]),
        ("wrong", "wrong", []),
        ("wrong", "error", ["changed"]),
        ("wrong", "wrong aten.mul", ["changed"]),
        ("wrong", "unchecked", ["changed"]),
        ("wrong", "ok", ["fixed"]),
        ("missing", "fallback", ["host"]),
        ("fallback", "ok", ["fixed"]),
        ("imprecise", "ok", ["better"]),
    ],
)
@pytest.mark.parametrize("traces", ["same", "retraced", "replaced"])
def test_each_transition(before, after, expected, traces):
    now = None if traces == "same" else cases_of(torch.exp, torch.ones(2) * 1.001)
    assert kinds(before, after, now, pinned=traces != "replaced") == expected


def test_a_case_that_gives_way_to_another():
    other = cases_of(torch.sin, torch.ones(2))
    assert kinds("ok", "ok", other) == ["vanished"]
    assert kinds("ok", "wrong", other) == ["vanished", "new"]


def test_a_released_pin_outlives_a_recording_that_was_added_to_its_trace():
    (trace,) = targets.resolve(["torchbench:alexnet"])
    released = Pin("5eedbca1ad89dc7e", bundled=True)
    assert pinned_traces.digest_of(trace) != released.digest
    assert pinned_traces.is_pinned(trace, released, ["eager", "jit"])
    assert not pinned_traces.is_pinned(trace, released, ["eager", "train"])
