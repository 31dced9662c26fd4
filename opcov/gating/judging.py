"""Comparing each backend with the baseline, running what changed again, and explaining it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from opcov.errors import OpcovError, some
from opcov.formats.baseline import Baseline
from opcov.formats.files import repro_file
from opcov.gating import gate
from opcov.gating.changes import Change
from opcov.gating.gate import Comparison, Models, Side
from opcov.gating.result import Result
from opcov.records.options import Scope
from opcov.records.verdicts import FAILURES


def compare_all(
    sides: Sequence[Side],
    other: Side | None,
    models: Models,
    baseline: Baseline,
    scope: Scope,
    is_recording: bool,
) -> Result:
    result = Result([side.info for side in sides])
    if other and replace(other.info, python="") == replace(sides[0].info, python=""):
        raise OpcovError(
            f"Both builds are the one in {other.info.folder}. Give --against an interpreter "
            "that has the other, and unset PYTHONPATH if it leads there."
        )
    for side in sides:
        name = side.info.name
        if other:
            baseline = replace(
                baseline, backends={name: other.versions}, entries=other.entries(name)
            )
        result.notices += _version_notices(
            side, baseline, "the other build" if other else "the baseline"
        )
        comparison = Comparison(side, name, models, baseline, scope)
        last = first = comparison.changes()
        if is_recording:
            first = [
                change for change in first if change.after and change.after.outcome == "timeout"
            ]
        suspects = gate.changed_cases(first)
        unlike = side.run_again(suspects)
        if other:
            unlike |= other.run_again(suspects)
            baseline = replace(baseline, entries=other.entries(name))
        if is_recording:
            last = []
        elif suspects:
            comparison = Comparison(side, name, models, baseline, scope)
            last = comparison.changes()
        result.changes += [*last, *gate.flaky(first, last, unlike)]
        result.blocked |= comparison.blocked
        outcomes = [verdict.outcome for verdict in side.verdicts.values()]
        result.total += len(outcomes)
        result.cached += len(side.checker.cached)
        result.cache_notes += filter(None, [side.cache_note])
        result.failing += sum(outcome in FAILURES for outcome in outcomes)
        result.unchecked += outcomes.count("unchecked")
    result.notices += _trace_notices(models, baseline)
    recordings = ((m, t.modes.values()) for m, t in models.current.items())
    result.untraced = [model for model, found in recordings if all(each.error for each in found)]
    return result


def _version_notices(side: Side, baseline: Baseline, whose: str) -> Iterator[str]:
    before = baseline.backends.get(side.info.name, {})
    for library, now in side.versions.items():
        if before.get(library, now) != now:
            name = side.info.name if library == "version" else library
            yield f"{name} is {now} here, and {before[library]} in {whose}."


def _trace_notices(models: Models, baseline: Baseline) -> Iterator[str]:
    differing = [m for m in models.current if m in baseline.models and m not in models.same]
    if by_op := [model for model in differing if model not in models.pinned]:
        names = some(by_op)
        yield f"This opcov ships other traces of {names}, so they are compared by model and op."
    if by_shape := [model for model in differing if model in models.pinned]:
        names = some(by_shape)
        yield f"The traces of {names} are not the pinned ones, so they are compared by shape."


def explain(result: Result, sides: Sequence[Side]) -> None:
    for side in sides:
        name = side.info.name
        changes: list[Change] = [c for c in result.changes if c.backend == name and result.fails(c)]
        cases = {case: side.cases[case] for case in gate.changed_cases(changes)}
        guidance = side.checker.guidance(cases, side.verdicts, with_remedies=False)
        for (blocker, case), found in sorted(
            guidance.explanations.items(), key=lambda item: not item[1].repro
        ):
            cause = next(c for c in side.verdicts[case].causes if c.lowering.id == blocker)
            op = cause.lowering.op
            result.repros.setdefault((name, op), (repro_file(name, op, blocker, case), found))
            if cause.lowering.source:
                result.sources.setdefault((name, op), cause.lowering.source)
