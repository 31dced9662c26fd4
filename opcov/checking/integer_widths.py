"""Calls of a stored trace that give the right integers in another dtype.

Whether that harms a model depends on what it does with them next, which such a trace does not say.
Most cast them or index by them, and run right. So the call is no blocker, and the model is not
`ready` either.
"""

from collections.abc import Mapping
from dataclasses import replace

from opcov.records.traces import Recording
from opcov.records.verdicts import OTHER_WIDTH, Excuse, Verdict, WholeModel


def with_widths_excused(
    whole: WholeModel, recording: Recording, verdicts: Mapping[str, Verdict]
) -> WholeModel:
    cases = [use.case for use in recording.uses if OTHER_WIDTH in verdicts[use.case.id].notes]
    excuse: Excuse = "other_width"
    gaps = (
        f"whether it matters that {case.call.op} gives the right integers in another dtype; "
        "check the model itself, in place of its stored trace"
        for case in cases
    )
    excused = tuple((case.id, excuse) for case in cases)
    return replace(whole, excused=excused, gaps=tuple(dict.fromkeys(gaps))) if cases else whole
