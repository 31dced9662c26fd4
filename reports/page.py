"""report.html: one file that needs no network. Its scripts draw each view from the data here."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import fields
from importlib.resources import files
from itertools import accumulate
from typing import Any
from urllib.parse import quote

import jinja2

from opcov.records.run import Blocker, CaseRow, Fault, ModelRow, TraceRow, View, by_view
from opcov.records.verdicts import FAILURES
from opcov.reports import fix_instructions, layer_plot, ledger, patches, status_sentences
from opcov.reports.run_layout import Defect, Layout

_ASSETS = files("opcov.reports")
_SCRIPTS = (
    "page_parts.js",
    "page_search.js",
    "page_lists.js",
    "page_layers.js",
    "page_details.js",
    "page.js",
)
# An object for the page's scripts.
Json = dict[str, object]


def page(layout: Layout, files_beside: Iterable[str]) -> str:
    run = layout.run
    verdicts, cases = by_view(run.verdicts), _failing_cases(layout)
    data = {
        "views": [
            _view(layout, view, rows, verdicts.get(view, []))
            for view, rows in by_view(run.models).items()
        ],
        "defects": [_defect(layout, defect, cases[key]) for key, defect in layout.defects.items()],
        "models": [_model(layout, trace) for trace in run.traces],
        "backends": run.backends,
        "files": list(files_beside),
        "ledger": list(ledger.totals(run.traces)),
    }
    environment = jinja2.Environment(autoescape=True)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "default": _fields}
    return environment.from_string(_read("page.html")).render(
        data=data, version=run.opcov, css=_read("page.css"), js="\n".join(map(_read, _SCRIPTS))
    )


def _fields(record: Any) -> Json:
    """`vars` lacks the defaults of a record that was read from an older file."""
    return {field.name: getattr(record, field.name) for field in fields(record)}


def _read(name: str) -> str:
    return (_ASSETS / name).read_text("utf-8")


def _view(layout: Layout, view: View, models: list[ModelRow], verdicts: list[CaseRow]) -> Json:
    ranking = [row for row in layout.run.ranking if row.view == view]
    statuses = Counter(model.status for model in models)
    unblocked = defaultdict(list)
    for model in (model for model in models if model.blockers):
        unblocked[max(layout.ranks[(*view, b.id)].rank for b in model.blockers)].append(model.model)
    steps = [len(unblocked[row.rank]) for row in ranking if not row.advice]
    numbers = {trace.model: number for number, trace in enumerate(layout.run.traces)}
    return {
        "backend": view[0],
        "mode": view[1],
        "statuses": statuses,
        "curve": list(accumulate(steps, initial=statuses["ready"] + statuses["incomplete"])),
        "ranking": [_fault(row) | {"unblocks": unblocked[row.rank]} for row in ranking],
        "latent": [_fault(row) for row in layout.run.latent if row.view == view],
        "fallbacks": [row for row in layout.run.fallback_ranking if row.view == view],
        "ops": _ops(verdicts, numbers),
    }


def _fault(fault: Fault) -> Json:
    return _fields(fault) | {"severity": fault.severity}


def _model(layout: Layout, trace: TraceRow) -> Json:
    model = trace.model
    return _fields(trace) | {
        "guide": quote(layout.guides[model]),
        "openings": {
            info.name: list(status_sentences.opening(layout, model, info.name).items())
            for info in layout.run.backends
        },
        "rows": [
            {
                "backend": row.backend,
                "mode": row.mode,
                "status": row.status,
                "basis": "nothing" if row.status == "untraced" else row.grounds,
                "grounds": status_sentences.grounds(row),
                "gaps": list(status_sentences.gaps(row)),
                "slow": list(status_sentences.slowdowns(row)),
                "hazards": row.hazards,
                "layers": _layers(row) if row.layers else None,
            }
            for row in layout.models[model]
        ],
        "blockers": [_met(layout, key[0], modes) for key, modes in layout.blockers(model).items()],
        "latent": list(layout.latent.get(model, ())),
    }


def _layers(row: ModelRow) -> Json:
    caption, decades = layer_plot.caption(row.layers), layer_plot.decades(row.layers)
    return {"points": row.layers, "caption": caption, "decades": decades}


def _met(layout: Layout, backend: str, modes: dict[str, Blocker]) -> Json:
    """A blocker as one model meets it."""
    first = next(iter(modes.values()))
    cases = {case for blocker in modes.values() for case in blocker.cases}
    return _fault(first) | {
        "backend": backend,
        "modes": list(modes),
        "calls": list(status_sentences.calls(modes.values())),
        "elsewhere": layout.elsewhere(backend, cases),
    }


def _failing_cases(layout: Layout) -> dict[tuple[str, str], list[CaseRow]]:
    found = defaultdict(list)
    for row in layout.verdicts.values():
        for blocker in row.blockers:
            found[row.backend, blocker].append(row)
    return found


def _defect(layout: Layout, defect: Defect, cases: list[CaseRow]) -> Json:
    found, remedy = defect.example, defect.remedy
    has_patch = defect.is_patchable and found is not None and found.test is not None
    names = {row.op for row in cases} | {op for piece in remedy.pieces for op in piece.ops}
    return _fault(defect.first) | {
        "modes": list(dict.fromkeys(row.mode for row in defect.rows)),
        "models": defect.models,
        "patchable": defect.is_patchable,
        "names": sorted(names),
        "elsewhere": layout.elsewhere(defect.backend, [row.case for row in cases]),
        "edit": list(fix_instructions.where_to_edit(defect)),
        "cures": list(fix_instructions.known_cures(remedy)),
        "pieces": remedy.pieces,
        "example": found and _fields(found) | {"test": None},
        "aboutRepro": fix_instructions.about_the_repro(defect, found, bool(cases)),
        "command": fix_instructions.fix_command(layout, defect) if has_patch else None,
        "patch": patches.patch(layout, patches.Offer.as_checked(defect)) if has_patch else None,
        "hasFix": remedy.fix is not None,
    }


def _case(row: CaseRow, numbers: dict[str, int]) -> list[object]:
    probe = row.probe and f"a probe: {row.probe}"
    reduced = row.reduced and f"ran at a reduced size: {row.reduced}"
    remarks = "; ".join(filter(None, (row.detail, *row.notes, probe, reduced)))
    # Only the summary tells of the views that lead to an argument.
    views = f", from {row.call}" if " > " in row.call else ""
    call = f"{row.op}({row.arguments}){views}" if row.arguments else row.call
    # A case can fail by a NaN or a dtype, and its margin is then that of the other elements.
    margin = None if row.verdict in FAILURES and (row.margin or 0) <= 1 else row.margin
    models = [numbers[model] for model in row.models]
    return [call, row.verdict, margin, row.rule, remarks, row.blockers, models]


def _ops(verdicts: list[CaseRow], numbers: dict[str, int]) -> list[Json]:
    by_op = defaultdict(list)
    for row in verdicts:
        by_op[row.op].append(row)
    ops = list[Json]()
    for op, rows in by_op.items():
        rows.sort(key=lambda row: (row.verdict == "ok", -(row.margin or 0)))
        counts = Counter(row.verdict for row in rows)
        ops.append(
            {
                "op": op,
                "lowerings": sorted({place.op for row in rows for place in row.lowerings} - {op}),
                "counts": counts,
                "total": len(rows),
                "models": len({model for row in rows for model in row.models}),
                "margin": max((r.margin or 0 for r in rows if r.verdict == "ok"), default=None),
                "cases": [_case(row, numbers) for row in rows],
            }
        )
    return ops
