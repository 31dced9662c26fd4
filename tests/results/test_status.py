"""`ready` is only for what was shown, whatever became of each part of the check."""

from typing import get_args

from hypothesis import given, settings
from hypothesis import strategies as st

from opcov.records.cases import Call, Case
from opcov.records.traces import Recording, Site, Use
from opcov.records.verdicts import (
    FAILURES,
    Basis,
    Cause,
    Finding,
    Lowering,
    Outcome,
    Result,
    Verdict,
    WholeModel,
)
from opcov.results.status import standing

USES = [Use(Case(Call(f"torch.{name}"))) for name in ("sin", "cos")]
CAUSE = Cause(Lowering("op", "op"), "wrong", "")


def rarely(value, otherwise):
    return st.sampled_from([otherwise] * 3 + [value])


ids = st.frozensets(st.sampled_from([use.case.id for use in USES]))
outcomes = st.sampled_from(["ok"] * 8 + [*get_args(Outcome)])
verdicts = outcomes.map(lambda outcome: Verdict(outcome, "", (CAUSE,) * (outcome in FAILURES)))
recordings = st.builds(Recording, gaps=rarely(("a gap",), ()), error=rarely("no trace", None))
whole_models = st.builds(
    WholeModel,
    st.sampled_from(get_args(Result)),
    findings=rarely((Finding(CAUSE, "op", Site()),), ()),
    evidence=st.sampled_from(get_args(Basis)),
    excused=ids.map(lambda cases: tuple((case, "unused") for case in cases)),
    covers_gaps=st.booleans(),
    steered=ids,
    gaps=rarely(("a part is never reached",), ()),
    stopped=rarely(True, False),
)


@settings(derandomize=True, max_examples=1000, deadline=None)
@given(recordings, st.lists(verdicts, max_size=2), whole_models)
def test_a_status_claims_only_what_was_shown(recording, found, whole):
    judged = list(zip(USES, found, strict=False))
    result = standing(recording, judged, whole)
    failing = {use.case.id for use, verdict in judged if verdict.causes}
    is_faulty = bool(whole.findings or failing - dict(whole.excused).keys())
    if result.status != "untraced":
        assert (result.status == "blocked") == is_faulty
    if result.status == "incomplete":
        assert all(result.gaps) and result.gaps
    if result.status == "ready":
        assert whole.result in ("passed", "not_run")
        assert not (whole.stopped or whole.gaps)
        unchecked = {use.case.id for use, verdict in judged if verdict.outcome == "unchecked"}
        if recording.gaps or recording.error or unchecked:
            assert whole.covers_gaps and whole.evidence == "live"
        assert not unchecked & whole.steered
        assert judged or whole.evidence == "live"


def test_a_live_run_that_was_shown_right_closes_the_gaps_that_it_covered():
    whole = WholeModel("passed", evidence="live", covers_gaps=True)
    judged = [(USES[0], Verdict("unchecked", "a sparse input"))]
    assert standing(Recording(gaps=("a custom op",)), judged, whole).status == "ready"
    assert standing(Recording(), judged, whole.cut_short("it died")).status == "incomplete"
