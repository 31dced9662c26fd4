"""The rule for a model's status. It is `ready` only if all of it was shown to be right."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from opcov.records.run import Status, status_of
from opcov.records.traces import Recording, Use
from opcov.records.verdicts import Verdict, WholeModel


@dataclass(frozen=True)
class Standing:
    status: Status
    # All that was not shown, and why there is nothing to go by at all.
    gaps: tuple[str, ...]
    error: str | None


def standing(
    recording: Recording, judged: Sequence[tuple[Use, Verdict]], whole: WholeModel
) -> Standing:
    excused = dict(whole.excused)
    causes = [c for use, verdict in judged if use.case.id not in excused for c in verdict.causes]
    blockers = [*causes, *whole.findings]
    # The recorder can fail on a model that runs.
    error = None if whole.evidence == "live" else recording.error
    gaps = tuple(dict.fromkeys(_gaps(recording, judged, whole, bool(blockers), error)))
    return Standing(status_of(not error, blockers, gaps), gaps, error)


def _gaps(
    recording: Recording,
    judged: Sequence[tuple[Use, Verdict]],
    whole: WholeModel,
    is_blocked: bool,
    error: str | None,
) -> Iterator[str]:
    # What a blocker hides is the blocker's doing, and is looked at again once that is fixed.
    is_unshown = whole.result in ("inconclusive", "failed") and not is_blocked
    if (whole.stopped or is_unshown) and not error:
        yield f"the whole model: {whole.reason or 'it was not shown to be right'}"
    yield from whole.gaps
    is_covered = whole.covers_gaps and whole.evidence == "live"
    if not is_covered:
        yield from recording.gaps
        yield from [f"its calls: {recording.error}"] * bool(recording.error and not error)
    for use, verdict in judged:
        if verdict.outcome == "unchecked" and (not is_covered or use.case.id in whole.steered):
            yield f"{use.case.call.op}: {verdict.detail}"
    if not (judged or error or whole.evidence == "live"):
        yield "the model makes no call on the backend"
