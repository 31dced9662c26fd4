"""What follows from the models' blockers: rankings, what-ifs and differences between runs."""

import fnmatch
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from opcov.errors import OpcovError, suggestion
from opcov.formats.runfile import Row, by_view
from opcov.records.verdicts import FAILURES
from opcov.results.ranking import rank

_COPIED = ("id", "op", "kind", "verdict", "source", "detail", "advice")


def with_rankings(document: Row, weights: Mapping[str, float]) -> Row:
    views = by_view(document["models"]).values()
    return document | {
        "weights": dict(weights),
        "ranking": [row for models in views for row in _fix_order(models, weights)],
        "fallback_ranking": [row for models in views for row in _fallback_order(models, weights)],
    }


def _fix_order(models: Sequence[Row], weights: Mapping[str, float]) -> Iterator[Row]:
    blockers: dict[str, Row] = {}
    users = defaultdict(list)
    failing_calls = []
    for model in models:
        for blocker in model["blockers"]:
            blockers.setdefault(blocker["id"], blocker)
            users[blocker["id"]].append(model["model"])
            for call in blocker["calls"]:
                for case in call["cases"] or [f"{model['model']} {call['op']}"]:
                    failing_calls.append((model["model"], case, blocker["id"]))
    unfixable = {key for key, blocker in blockers.items() if blocker["advice"]}
    for number, entry in enumerate(rank(failing_calls, weights, unfixable), start=1):
        yield {
            "backend": models[0]["backend"],
            "mode": models[0]["mode"],
            "rank": number,
            **{key: blockers[entry.blocker][key] for key in _COPIED},
            "models_blocked": entry.models_blocked,
            "models_unblocked": entry.models_unblocked,
            "models": users[entry.blocker],
        }


def _fallback_order(models: Sequence[Row], weights: Mapping[str, float]) -> Iterator[Row]:
    """Fallbacks cost speed and block nothing, so they rank by models, then by calls."""
    calls: dict[str, dict[str, int]] = defaultdict(dict)
    for model in models:
        for fallback in model["fallbacks"]:
            calls[fallback["op"]][model["model"]] = fallback["count"]

    def cost(op: str) -> tuple[float, int, str]:
        return -sum(weights.get(model, 1) for model in calls[op]), -sum(calls[op].values()), op

    for number, op in enumerate(sorted(calls, key=cost), start=1):
        view = {key: models[0][key] for key in ("backend", "mode")}
        yield view | {
            "rank": number,
            "op": op,
            "calls": sum(calls[op].values()),
            "models": list(calls[op]),
        }


def what_if(document: Row, patterns: Iterable[str]) -> list[Row]:
    """The blocked models as they would be with these ops fixed. A pattern is a glob or an id."""
    blockers = [blocker for model in document["models"] for blocker in model["blockers"]]
    fixed = set()
    for pattern in patterns:
        spellings = [pattern.replace("::", "."), f"*.{pattern}"]
        found = {
            blocker["id"]
            for blocker in blockers
            if blocker["id"] == pattern
            or any(fnmatch.fnmatchcase(blocker["op"], s) for s in spellings)
        }
        if not found:
            hint = suggestion(pattern, (blocker["op"] for blocker in blockers))
            raise OpcovError(f"No blocker in this run matches {pattern!r}.{hint} See ops.csv.")
        fixed |= found
    rows = []
    for model in document["models"]:
        if model["blockers"]:
            remaining = [b["op"] for b in model["blockers"] if b["id"] not in fixed]
            status = "blocked" if remaining else "incomplete" if model["unchecked"] else "ready"
            row = {key: model[key] for key in ("model", "backend", "mode")}
            rows.append(row | {"status": status, "blockers": remaining})
    return rows


def differences(before: Row, old: str, after: Row, new: str) -> list[Row]:
    """What changed for each model between backend `old` of one run and `new` of another."""

    def models(document: Row, backend: str) -> dict[tuple[str, str], Row]:
        return {(r["mode"], r["model"]): r for r in document["models"] if r["backend"] == backend}

    def outcomes(document: Row, backend: str) -> dict[str, str]:
        return {r["case"]: r["verdict"] for r in document["verdicts"] if r["backend"] == backend}

    sides = models(before, old), models(after, new)
    verdicts = outcomes(before, old), outcomes(after, new)
    rows = []
    for key in dict.fromkeys((*sides[0], *sides[1])):
        first, second = (side.get(key, {"status": "absent", "blockers": []}) for side in sides)
        fixed, lost = _gone(first, second, verdicts[1])
        broken, found = _gone(second, first, verdicts[0])
        if fixed or lost or broken or found or first["status"] != second["status"]:
            row = {
                "mode": key[0],
                "model": key[1],
                "before": first["status"],
                "after": second["status"],
            }
            rows.append(row | {"fixed": fixed, "broken": broken, "unchecked": lost, "new": found})
    return rows


def _gone(model: Row, other: Row, verdicts: Mapping[str, str]) -> tuple[list[str], list[str]]:
    """Blockers of `model` that `other` lacks: those shown to be right there, and the rest."""
    right, unknown = list[str](), list[str]()
    for blocker in model["blockers"]:
        if any(blocker["op"] == kept["op"] for kept in other["blockers"]):
            continue
        seen = [verdicts.get(case) for call in blocker["calls"] for case in call["cases"]]
        if seen and None not in seen:
            passes = not {*FAILURES, "unchecked"}.intersection(seen)
        else:
            # The model was traced again, or only the whole-model check saw this.
            checked = other["status"] in ("ready", "blocked") and not other["unchecked"]
            passes = checked and (bool(seen) or other["whole_model"] != "not_run")
        (right if passes else unknown).append(blocker["op"])
    return right, unknown
