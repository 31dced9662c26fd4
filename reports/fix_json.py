"""What `opcov fix --json` prints: all that a person or a program needs to write a lowering."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from opcov.backends.registry import describe
from opcov.records.cases import Case
from opcov.reports import patches
from opcov.reports.fix_instructions import check_command, where_to_edit
from opcov.reports.patches import Offer
from opcov.reports.run_layout import Defect, Layout


def of_one(layout: Layout, offer: Offer, cases: Sequence[Case], run: Path) -> dict[str, Any]:
    (defect,) = (*offer.fixed, *offer.unfixed)
    fault, remedy, example = defect.first, defect.remedy, defect.example
    has_test = patches.regression_test(layout, defect) is not None
    return {
        "op": fault.op,
        "id": defect.id,
        "backend": defect.backend,
        "severity": fault.severity,
        "detail": fault.detail,
        "verified": offer.is_verified,
        "patch": patches.patch(layout, offer),
        "fixes": offer.summaries,
        "refused": _refused(offer),
        "schema": "\n".join(remedy.schemas) or None,
        "source": fault.source,
        "code": "\n\n".join(piece.text for piece in remedy.pieces) or None,
        "instructions": "\n\n".join(where_to_edit(defect)),
        "triggers": example.triggers if example else (),
        "repro": example.repro if example else None,
        "test_file": patches.regression_file(layout, defect) if has_test else None,
        "cases": [_case(layout, defect, case) for case in cases],
        "models": defect.models,
        "check": _check(layout, defect, run),
    }


def of_all(layout: Layout, offer: Offer) -> dict[str, Any]:
    return {
        "verified": offer.is_verified,
        "patch": patches.patch(layout, offer) if offer.is_verified else None,
        "fixes": offer.summaries,
        "refused": _refused(offer),
        "fixed": [{"op": each.first.op, "id": each.id} for each in offer.fixed],
        "unfixed": [{"op": each.first.op, "id": each.id} for each in offer.unfixed],
        "models": patches.left_without_blockers(layout, offer),
    }


def _refused(offer: Offer) -> list[dict[str, str]]:
    return [{"fix": summary, "reason": why} for summary, why in offer.refused.items()]


def _case(layout: Layout, defect: Defect, case: Case) -> dict[str, Any]:
    row = layout.verdicts.get((defect.backend, case.id))
    return {
        "id": case.id,
        "call": f"{case.call.op}({case.arguments})",
        "tensors": [
            {"shape": spec.shape, "dtype": spec.dtype, "on_cpu": spec.host} for spec in case.tensors
        ],
        "mode": row and row.mode,
        "verdict": row and row.verdict,
        "detail": row and row.detail,
    }


def _check(layout: Layout, defect: Defect, run: Path) -> str:
    """To run in the backend's checkout. A compiled backend has to be built first."""
    if describe(defect.backend).is_python:
        return f"{check_command(layout, defect)} --run {shlex.quote(str(run.absolute()))}"
    return shlex.join(["python", patches.regression_file(layout, defect)])
