"""What follows from the models' blockers: rankings and what-ifs."""

import fnmatch
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from opcov.errors import OpcovError, suggestion
from opcov.records.run import Blocker, Fault, ModelRow, Ranked, RankedFallback, RunRecord, by_view
from opcov.results.families import family_of, shares
from opcov.results.hazards import hazard_order
from opcov.results.ranking import rank


def with_rankings(run: RunRecord, weights: Mapping[str, float]) -> RunRecord:
    """A model that `weights` leaves out has its share of its family's weight of 1."""
    views = [
        (models, shares(row.model for row in models if row.status != "untraced") | dict(weights))
        for models in by_view(run.models).values()
    ]
    return replace(
        run,
        weights=dict(weights),
        ranking=tuple(row for view in views for row in _fix_order(*view)),
        fallback_ranking=tuple(row for view in views for row in _fallback_order(*view)),
        hazard_ranking=tuple(row for view in views for row in hazard_order(*view)),
    )


def with_sources(run: RunRecord, locate: Callable[[str], str | None]) -> RunRecord:
    """The run with the `file:line` that `locate` finds for a blocker's id."""
    sources = {key: locate(key) for key in {row.id for row in run.ranking}}
    models = (
        replace(m, blockers=tuple(replace(b, source=sources[b.id] or b.source) for b in m.blockers))
        for m in run.models
    )
    return with_rankings(replace(run, models=tuple(models)), run.weights)


def _fix_order(models: Sequence[ModelRow], weights: Mapping[str, float]) -> Iterator[Ranked]:
    blockers: dict[str, Blocker] = {}
    users = defaultdict(list)
    failing_calls = []
    for model in models:
        for blocker in model.blockers:
            blockers.setdefault(blocker.id, blocker)
            users[blocker.id].append(model.model)
            for case in blocker.cases or [model.model]:
                failing_calls.append((model.model, case, blocker.id))
    unfixable = {key for key, blocker in blockers.items() if blocker.advice}
    for number, entry in enumerate(rank(failing_calls, weights, unfixable), start=1):
        yield Ranked(
            backend=models[0].backend,
            mode=models[0].mode,
            rank=number,
            **{key: getattr(blockers[entry.blocker], key) for key in Fault.__annotations__},
            models_blocked=entry.models_blocked,
            models_unblocked=entry.models_unblocked,
            models=tuple(users[entry.blocker]),
            families_blocked=len(set(map(family_of, users[entry.blocker]))),
        )


def _fallback_order(
    models: Sequence[ModelRow], weights: Mapping[str, float]
) -> Iterator[RankedFallback]:
    """Fallbacks cost speed and block nothing, so they rank by models, then by calls."""
    calls: dict[str, dict[str, int]] = defaultdict(dict)
    for model in models:
        for fallback in model.fallbacks:
            calls[fallback.op][model.model] = fallback.count

    def cost(op: str) -> tuple[float, int, str]:
        return -sum(weights.get(model, 1) for model in calls[op]), -sum(calls[op].values()), op

    backend, mode = models[0].view
    for number, op in enumerate(sorted(calls, key=cost), start=1):
        total, users = sum(calls[op].values()), tuple(calls[op])
        yield RankedFallback(
            backend=backend, mode=mode, rank=number, op=op, calls=total, models=users
        )


def what_if(run: RunRecord, patterns: Iterable[str]) -> list[ModelRow]:
    """The blocked models as they would be with these ops fixed. A pattern is a glob or an id."""
    blockers = [blocker for model in run.models for blocker in model.blockers]
    fixed = set()
    for pattern in patterns:
        spellings = [pattern.replace("::", "."), f"*.{pattern}"]
        found = {
            blocker.id
            for blocker in blockers
            if blocker.id == pattern or any(fnmatch.fnmatchcase(blocker.op, s) for s in spellings)
        }
        if not found:
            hint = suggestion(pattern, (blocker.op for blocker in blockers))
            raise OpcovError(f"No blocker in this run matches {pattern!r}.{hint} See ops.csv.")
        fixed |= found
    rows = []
    for model in (model for model in run.models if model.blockers):
        remaining = tuple(blocker for blocker in model.blockers if blocker.id not in fixed)
        rows.append(replace(model, blockers=remaining, status=model.status_with(remaining)))
    return rows
