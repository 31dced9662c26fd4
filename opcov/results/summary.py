"""From verdicts to a run: each model's status and blockers, and every case."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from opcov import __version__
from opcov.checking.checker import Checked
from opcov.checking.repros_and_fixes import Guidance
from opcov.formats.private import private_file
from opcov.records.op_names import without_overload
from opcov.records.options import Scope
from opcov.records.run import (
    FORMAT,
    Blocker,
    Calls,
    CaseRow,
    Counts,
    Explained,
    Fallback,
    Fault,
    GuidanceRow,
    Latent,
    ModelRow,
    Place,
    Probe,
    RunRecord,
    TraceRow,
)
from opcov.records.traces import Site, Trace
from opcov.records.verdicts import FAILURES, Cause, Excuse, WholeModel
from opcov.results.hazards import lowering_hazards
from opcov.results.status import standing
from opcov.results.what_ifs import with_rankings

_SITES = 20
_EXCUSES: dict[Excuse, str] = {
    "not_made": "a call that the model makes only on the CPU",
    "not_met": "a call that fails alone, and not in the running model",
    "cast_away": "right values in another dtype, which the model casts away",
    "other_width": "right integers in another dtype, which may or may not matter to the model",
    "unused": "a result that the model never uses",
}


@dataclass(frozen=True)
class _Failure:
    """A call of a model that a blocker stands in the way of."""

    cause: Cause
    op: str
    # None when only the whole-model check saw it.
    case: str | None
    count: int
    sites: tuple[Site, ...]


def summarise(traces: Sequence[Trace], checks: Sequence[Checked], scope: Scope) -> RunRecord:
    views = [(checked, mode) for checked in checks for mode in scope.modes]
    verdicts = tuple(row for m in scope.modes for c in checks for row in _case_rows(traces, c, m))
    run = RunRecord(
        format=FORMAT,
        opcov=__version__,
        modes=scope.modes,
        backends=tuple(checked.info for checked in checks),
        traces=tuple(map(trace_row, traces)),
        models=tuple(_model_row(trace, *view) for view in views for trace in traces),
        cases=Counts.of(verdicts),
        verdicts=verdicts,
        guidance=tuple(row for c in checks for row in _guidance_rows(c.info.name, c.guidance)),
        latent=tuple(row for view in views for row in _latent_rows(traces, *view)),
        options=scope,
        weights={},
        ranking=(),
        fallback_ranking=(),
        private={
            private_file(checked.info.name, blocker): script
            for checked in checks
            for blocker, script in checked.guidance.private.items()
        },
    )
    return with_rankings(run, {})


def trace_row(trace: Trace) -> TraceRow:
    thinned = (f"{mode}: {note}" for mode, found in trace.modes.items() for note in found.notes)
    notes = (*trace.notes, *thinned)
    return TraceRow(
        trace.model, trace.versions, notes, trace.approximate, trace.group, trace.obstacle
    )


def _model_row(trace: Trace, checked: Checked, mode: str) -> ModelRow:
    recording, whole = trace.modes[mode], checked.whole_models[trace.model, mode]
    judged = [(use, checked.verdicts[use.case.id]) for use in recording.uses]
    failures, fallbacks, excused = list[_Failure](), Counter[str](), dict(whole.excused)
    for use, verdict in judged:
        op = use.case.call.op
        causes = () if use.case.id in excused else verdict.causes
        failures += (_Failure(cause, op, use.case.id, use.count, use.sites) for cause in causes)
        fallbacks.update(dict.fromkeys(verdict.fallbacks, use.count))
    failures += [_Failure(f.cause, f.op, None, 1, (f.site,)) for f in whole.findings]
    found = standing(recording, judged, whole)
    error, unchecked = found.error, found.gaps
    if error:
        whole = WholeModel("not_run", "there is no trace")
    more = f" (and {len(unchecked) - 1} more)" if len(unchecked) > 1 else ""
    blockers = tuple(map(_blocker, _grouped(failures, lambda f: f.cause.lowering.id).values()))
    return ModelRow(
        model=trace.model,
        backend=checked.info.name,
        mode=mode,
        status=found.status,
        reason=error or (f"not checked: {unchecked[0]}{more}" if unchecked else None),
        whole_model=whole.result,
        whole_model_reason=whole.reason,
        blockers=blockers,
        fallbacks=tuple(Fallback(*pair) for pair in sorted(fallbacks.items())),
        unchecked=unchecked,
        approximate=trace.approximate,
        reduced=sum(verdict.reduced is not None for _, verdict in judged),
        verdicts=dict(sorted(Counter(verdict.outcome for _, verdict in judged).items())),
        evidence=whole.evidence,
        left_out=recording.left_out,
        live=whole.routes,
        hazards=(*whole.hazards, *lowering_hazards(judged)),
        unreached=whole.unreached,
        layers=whole.layers,
        tokens=whole.tokens,
        way_out=whole.way_out,
    )


def _grouped(
    failures: Iterable[_Failure], key: Callable[[_Failure], str]
) -> dict[str, list[_Failure]]:
    groups = defaultdict(list)
    for failure in failures:
        groups[key(failure)].append(failure)
    return groups


def _fault(cause: Cause) -> Fault:
    return Fault(
        **vars(cause.lowering), verdict=cause.verdict, detail=cause.detail, advice=cause.advice
    )


def _blocker(failures: Sequence[_Failure]) -> Blocker:
    cause = min((f.cause for f in failures), key=lambda cause: FAILURES.index(cause.verdict))
    calls = (
        Calls(
            op,
            sum(f.count for f in group),
            tuple(f.case for f in group if f.case),
            tuple(dict.fromkeys(site for f in group for site in f.sites))[:_SITES],
        )
        for op, group in _grouped(failures, lambda f: without_overload(f.op)).items()
    )
    return Blocker(**vars(_fault(cause)), calls=tuple(calls))


def _latent_rows(traces: Sequence[Trace], checked: Checked, mode: str) -> list[Latent]:
    uses = [(t.model, use) for t in traces for use in t.modes[mode].uses] if checked.probes else []
    found: dict[str, list[tuple[Cause, str, Probe]]] = defaultdict(list)
    for model, use in uses:
        met = {cause.lowering.id for cause in checked.verdicts[use.case.id].causes}
        for case in checked.probes.get(use.case.id, ()):
            for cause in (c for c in checked.verdicts[case.id].causes if c.lowering.id not in met):
                probe = Probe(case.id, case.probe, case.summary)
                found[cause.lowering.id].append((cause, model, probe))
    for trace in traces:
        excuses = dict(checked.whole_models[trace.model, mode].excused)
        for case in (use.case for use in trace.modes[mode].uses if use.case.id in excuses):
            probe = Probe(case.id, _EXCUSES[excuses[case.id]], case.summary)
            for cause in checked.verdicts[case.id].causes:
                found[cause.lowering.id].append((cause, trace.model, probe))
    rows = (
        Latent(
            **vars(_fault(group[0][0])),
            backend=checked.info.name,
            mode=mode,
            models=tuple(dict.fromkeys(model for _, model, _ in group)),
            probes=tuple(dict.fromkeys(probe for _, _, probe in group)),
        )
        for group in found.values()
    )
    return sorted(rows, key=lambda row: (-len(row.probes), row.id))


def _guidance_rows(backend: str, guidance: Guidance) -> Iterator[GuidanceRow]:
    explanations = defaultdict(list)
    for (blocker, case), found in sorted(guidance.explanations.items()):
        explanations[blocker].append(Explained(case=case, **vars(found)))
    for blocker, remedy in sorted(guidance.remedies.items()):
        own = tuple(explanations[blocker])
        yield GuidanceRow(backend=backend, id=blocker, explanations=own, **vars(remedy))
    for blocker in sorted(guidance.private):
        path = private_file(backend, blocker)
        yield GuidanceRow(backend=backend, id=blocker, explanations=(), private_repro=path)


def _case_rows(traces: Sequence[Trace], checked: Checked, mode: str) -> Iterator[CaseRow]:
    cases, users = {}, defaultdict(list)
    for trace in traces:
        for use in trace.modes[mode].uses:
            cases[use.case.id] = use.case
            users[use.case.id].append(trace.model)
    probes = {probe.id: probe for case in cases for probe in checked.probes.get(case, ())}
    for case in (cases | probes).values():
        verdict = checked.verdicts[case.id]
        yield CaseRow(
            backend=checked.info.name,
            mode=mode,
            case=case.id,
            op=case.call.op,
            call=case.summary,
            arguments=case.arguments,
            verdict=verdict.outcome,
            detail=verdict.detail,
            rule=verdict.rule,
            margin=None if verdict.margin is None else float(f"{verdict.margin:.3g}"),
            lowerings=tuple(Place(each.op, each.source) for each in verdict.lowerings),
            fallbacks=verdict.fallbacks,
            blockers=tuple(cause.lowering.id for cause in verdict.causes),
            notes=verdict.notes,
            reduced=verdict.reduced,
            probe=case.probe,
            cached=case.id in checked.cached,
            seconds=round(verdict.seconds, 3),
            models=tuple(dict.fromkeys(users.get(case.id, ()))),
        )
