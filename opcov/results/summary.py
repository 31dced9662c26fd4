"""From verdicts to each model's status and blockers: run.json, less its rankings."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass

from opcov import __version__
from opcov.checking.checker import Checked
from opcov.formats.runfile import FORMAT, Row
from opcov.records.names import without_overload
from opcov.records.traces import Recording, Site, Trace
from opcov.records.verdicts import FAILURES, Cause, WholeModel

_SITES = 20


@dataclass(frozen=True)
class _Failure:
    """A call of a model that a blocker stands in the way of."""

    cause: Cause
    op: str
    # None when only the whole-model check saw it.
    case: str | None
    count: int
    sites: tuple[Site, ...]


def summarise(traces: Sequence[Trace], checks: Sequence[Checked], modes: Sequence[str]) -> Row:
    models = [_model_row(t, checked, mode) for checked in checks for mode in modes for t in traces]
    verdicts = list(_verdict_rows(traces, checks, modes))
    cached = sum(row["cached"] for row in verdicts)
    return {
        "format": FORMAT,
        "opcov": __version__,
        "modes": list(modes),
        "backends": [asdict(checked.info) for checked in checks],
        "traces": list(map(trace_row, traces)),
        "models": models,
        "cases": {"total": len(verdicts), "run": len(verdicts) - cached, "cached": cached},
        "verdicts": verdicts,
        "guidance": list(_guidance_rows(checks)),
        "latent": [row for c in checks for mode in modes for row in _latent_rows(traces, c, mode)],
    }


def trace_row(trace: Trace) -> Row:
    thinned = (f"{mode}: {note}" for mode, found in trace.modes.items() for note in found.notes)
    return {
        "model": trace.model,
        "versions": trace.versions,
        "notes": [*trace.notes, *thinned],
        "approximate": trace.approximate,
        "group": trace.group,
        "obstacle": trace.obstacle and asdict(trace.obstacle),
    }


def _model_row(trace: Trace, checked: Checked, mode: str) -> Row:
    recording = trace.modes.get(mode) or Recording(error=f"the trace has no {mode} recording")
    whole = checked.whole_models[trace.model, mode]
    judged = [(use, checked.verdicts[use.case.id]) for use in recording.uses]
    failures = [
        _Failure(cause, use.case.call.op, use.case.id, use.count, use.sites)
        for use, verdict in judged
        for cause in verdict.causes
    ]
    failures += [_Failure(f.cause, f.op, None, 1, (f.site,)) for f in whole.findings]
    unchecked = [
        f"{use.case.call.op}: {verdict.detail}"
        for use, verdict in judged
        if verdict.outcome == "unchecked"
    ]
    fallbacks = Counter[str]()
    for use, verdict in judged:
        fallbacks.update(dict.fromkeys(verdict.fallbacks, use.count))
    blockers = _blockers(failures)
    gaps = list(dict.fromkeys((*recording.gaps, *unchecked)))
    reason: str | None
    if recording.error:
        status, reason = "untraced", recording.error
        whole = WholeModel("not_run", "there is no trace")
    else:
        if not judged:
            gaps.append("the model makes no call on the backend")
        status = "blocked" if blockers else "incomplete" if gaps else "ready"
        more = f" (and {len(gaps) - 1} more)" if len(gaps) > 1 else ""
        reason = f"not checked: {gaps[0]}{more}" if gaps else None
    return {
        "model": trace.model,
        "backend": checked.info.name,
        "mode": mode,
        "status": status,
        "reason": reason,
        "whole_model": whole.result,
        "whole_model_reason": whole.reason,
        "blockers": blockers,
        "fallbacks": [{"op": op, "count": count} for op, count in sorted(fallbacks.items())],
        "unchecked": gaps,
        "approximate": trace.approximate,
        "reduced": sum(verdict.reduced is not None for _, verdict in judged),
        "verdicts": dict(sorted(Counter(verdict.outcome for _, verdict in judged).items())),
    }


def _blockers(failures: Sequence[_Failure]) -> list[Row]:
    groups: dict[str, list[_Failure]] = defaultdict(list)
    for failure in failures:
        groups[failure.cause.lowering.id].append(failure)
    rows = []
    for group in groups.values():
        cause = min((f.cause for f in group), key=lambda cause: FAILURES.index(cause.verdict))
        calls: dict[str, Row] = {}
        for failure in group:
            op = without_overload(failure.op)
            call = calls.setdefault(op, {"op": op, "count": 0, "cases": [], "sites": []})
            call["count"] += failure.count
            call["cases"] += [failure.case] if failure.case else []
            sites = (asdict(site) for site in failure.sites if len(call["sites"]) < _SITES)
            call["sites"] += [site for site in sites if site not in call["sites"]]
        described = {
            "verdict": cause.verdict,
            "detail": cause.detail,
            "advice": cause.advice,
            "calls": list(calls.values()),
        }
        rows.append(asdict(cause.lowering) | described)
    return rows


def _latent_rows(traces: Sequence[Trace], checked: Checked, mode: str) -> list[Row]:
    """Faults that only a neighbour of a model's call meets. They block no model of this run."""
    uses = [(t.model, use) for t in traces for use in t.modes[mode].uses] if checked.probes else []
    rows: dict[str, Row] = {}
    for model, use in uses:
        met = {cause.lowering.id for cause in checked.verdicts[use.case.id].causes}
        for probe in checked.probes.get(use.case.id, ()):
            for cause in (c for c in checked.verdicts[probe.id].causes if c.lowering.id not in met):
                view = {"backend": checked.info.name, "mode": mode, **asdict(cause.lowering)}
                facts = {"verdict": cause.verdict, "detail": cause.detail, "advice": cause.advice}
                row = rows.setdefault(
                    cause.lowering.id, view | facts | {"models": [], "probes": []}
                )
                found = {"case": probe.id, "probe": probe.probe, "call": probe.summary}
                row["models"] += [model] if model not in row["models"] else []
                row["probes"] += [found] if found not in row["probes"] else []
    return sorted(rows.values(), key=lambda row: (-len(row["probes"]), row["id"]))


def _guidance_rows(checks: Sequence[Checked]) -> Iterator[Row]:
    for checked in checks:
        explanations = defaultdict(list)
        for (blocker, case), found in sorted(checked.guidance.explanations.items()):
            explanations[blocker].append({"case": case, **asdict(found)})
        for blocker, remedy in sorted(checked.guidance.remedies.items()):
            row = {"backend": checked.info.name, "id": blocker, **asdict(remedy)}
            yield row | {"explanations": explanations[blocker]}


def _verdict_rows(
    traces: Sequence[Trace], checks: Sequence[Checked], modes: Sequence[str]
) -> Iterator[Row]:
    for mode in modes:
        cases, users = {}, defaultdict(list)
        for trace in traces:
            for use in trace.modes.get(mode, Recording()).uses:
                cases[use.case.id] = use.case
                users[use.case.id].append(trace.model)
        for checked in checks:
            probes = {p.id: p for case_id in cases for p in checked.probes.get(case_id, ())}
            for case_id, case in (cases | probes).items():
                verdict = checked.verdicts[case_id]
                yield {
                    "backend": checked.info.name,
                    "mode": mode,
                    "case": case_id,
                    "op": case.call.op,
                    "call": case.summary,
                    "verdict": verdict.outcome,
                    "detail": verdict.detail,
                    "rule": verdict.rule,
                    "margin": None if verdict.margin is None else float(f"{verdict.margin:.3g}"),
                    "lowerings": [
                        {"op": low.op, "source": low.source} for low in verdict.lowerings
                    ],
                    "fallbacks": list(verdict.fallbacks),
                    "blockers": [cause.lowering.id for cause in verdict.causes],
                    "notes": list(verdict.notes),
                    "reduced": verdict.reduced,
                    "probe": case.probe,
                    "cached": case_id in checked.cached,
                    "seconds": round(verdict.seconds, 3),
                    "models": users.get(case_id, []),
                }
