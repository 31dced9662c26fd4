"""A stored trace is checked with the calls that its library makes on an accelerator."""

import pytest
from helpers import in_a_worker

from opcov.checking.selection import as_checked
from opcov.records.backends import Settings
from opcov.records.options import Scope
from opcov.tracers import targets


def histogram_of(mode="eager", is_stored=True):
    (trace,) = targets.resolve(["zoo:transformers.mixtra[l]"])
    uses = as_checked(trace, Scope(modes=(mode,)), is_stored).modes[mode].uses
    (case,) = (use.case for use in uses if "histc" in use.case.call.op)
    return case


def test_an_exported_program_and_a_live_model_keep_their_own_calls():
    stored, live = histogram_of(), histogram_of(is_stored=False)
    assert stored.call.off_cpu == "int32"
    assert stored.baseline_id == live.id != stored.id
    assert histogram_of("export").call.off_cpu is None


@pytest.mark.parametrize(
    ("backend", "outcome"), [("torch_xla", "error"), ("torchax", "ok"), ("device:cpu", "ok")]
)
def test_only_an_accelerator_gets_the_integers(backend, outcome):
    (verdict,) = in_a_worker([histogram_of()], Settings(), backend)
    assert verdict.outcome == outcome
