"""report.html: one file that needs no network."""

from collections import Counter, defaultdict
from importlib.resources import files
from itertools import accumulate
from urllib.parse import quote

import jinja2

from opcov.records.run import CaseRow, ModelRow, Ranked, by_view
from opcov.reports import ledger
from opcov.reports.layout import Layout

_ASSETS = files("opcov.reports")
# For each op, the page holds its failing cases and this many of those nearest their tolerance.
_CASES_PER_OP = 50
_FAILING_PER_OP = 200


def page(layout: Layout) -> str:
    run = layout.run
    ranking, verdicts = by_view(run.ranking), by_view(run.verdicts)
    fallbacks = by_view(run.fallback_ranking)
    latent = by_view(run.latent)
    views = [
        _view(layout, key, models, ranking.get(key, []), verdicts.get(key, []))
        | {"fallbacks": fallbacks.get(key, []), "latent": latent.get(key, [])}
        for key, models in by_view(run.models).items()
    ]
    traces = [vars(trace) | {"guide": quote(layout.guides[trace.model])} for trace in run.traces]
    environment = jinja2.Environment(autoescape=True)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "default": vars}
    assets = {name: (_ASSETS / f"page.{name}").read_text("utf-8") for name in ("html", "css", "js")}
    data: dict[str, object] = {"views": views, "backends": run.backends, "traces": traces}
    data["ledger"] = list(ledger.totals(run.traces))
    template = environment.from_string(assets["html"])
    return template.render(data=data, version=run.opcov, css=assets["css"], js=assets["js"])


def _view(
    layout: Layout,
    key: tuple[str, str],
    models: list[ModelRow],
    ranking: list[Ranked],
    verdicts: list[CaseRow],
) -> dict[str, object]:
    statuses = Counter(model.status for model in models)
    # A model that also has unchecked calls becomes incomplete, not ready.
    last_fix = Counter(
        max(layout.ranks[(*key, blocker.id)].rank for blocker in model.blockers)
        for model in models
        if model.blockers and model.status_with(()) == "ready"
    )
    steps = [last_fix[row.rank] for row in ranking if not row.advice]
    return {
        "backend": key[0],
        "mode": key[1],
        "statuses": statuses,
        "curve": list(accumulate(steps, initial=statuses["ready"])),
        "ranking": ranking,
        "models": [
            {
                name: getattr(model, name)
                for name in ("model", "status", "reason", "whole_model", "unchecked")
            }
            | {"blockers": {blocker.id: blocker.verdict for blocker in model.blockers}}
            for model in models
        ],
        "ops": _ops(verdicts),
    }


def _remarks(row: CaseRow) -> tuple[str, ...]:
    probe = row.probe and f"a probe: {row.probe}"
    reduced = row.reduced and f"ran at a reduced size: {row.reduced}"
    return (row.detail, *row.notes, probe or "", reduced or "")


def _ops(verdicts: list[CaseRow]) -> list[object]:
    by_op = defaultdict(list)
    for row in verdicts:
        by_op[row.op].append(row)
    ops = list[object]()
    for op, rows in by_op.items():
        rows.sort(key=lambda row: (row.verdict == "ok", -(row.margin or 0)))
        counts = Counter(row.verdict for row in rows)
        shown = rows[: min(len(rows) - counts["ok"], _FAILING_PER_OP) + _CASES_PER_OP]
        ops.append(
            {
                "op": op,
                "counts": counts,
                "total": len(rows),
                "models": len({model for row in rows for model in row.models}),
                "margin": max((r.margin for r in rows if r.margin is not None), default=None),
                "cases": [
                    [
                        r.call,
                        r.verdict,
                        r.margin,
                        r.rule,
                        "; ".join(filter(None, _remarks(r))),
                    ]
                    for r in shown
                ],
            }
        )
    return ops
