"""A run as DataFrames and CSV."""

import operator
from collections.abc import Callable, Iterable
from dataclasses import asdict
from typing import Any, get_args

import pandas as pd

from opcov.errors import printable
from opcov.records.run import ModelRow, RunRecord
from opcov.records.verdicts import Outcome

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def frame(rows: Iterable[object], names: str, **derived: Callable[[Any], object]) -> pd.DataFrame:
    """A column for each name, which is a field of the rows unless it is derived."""
    getters = [derived.get(name) or operator.attrgetter(name) for name in names.split()]
    cells = ([_listed(get(row)) for get in getters] for row in rows)
    return pd.DataFrame(cells, columns=names.split())


def _listed(value: object) -> object:
    return list(value) if isinstance(value, tuple) else value


def models(rows: Iterable[ModelRow], names: str = "") -> pd.DataFrame:
    def count(outcome: Outcome) -> Callable[[ModelRow], int]:
        return lambda row: row.verdicts.get(outcome, 0)

    counts = {f"cases_{outcome}": count(outcome) for outcome in get_args(Outcome)}
    every = "model backend mode status blockers fallbacks whole_model reason"
    every += f" {' '.join(counts)} approximate reduced evidence left_out route"
    return frame(
        rows,
        names or every,
        blockers=lambda row: [blocker.op for blocker in row.blockers],
        fallbacks=lambda row: [fallback.op for fallback in row.fallbacks],
        route=lambda row: row.live[0].route if row.live else None,
        **counts,
    )


def ops(run: RunRecord) -> pd.DataFrame:
    names = "backend mode rank op verdict kind models_unblocked models_blocked source detail"
    return frame(run.ranking, f"{names} advice models id severity families_blocked")


def fallbacks(run: RunRecord) -> pd.DataFrame:
    return frame(run.fallback_ranking, "backend mode rank op calls models")


def hazards(run: RunRecord) -> pd.DataFrame:
    ranks = {(*row.view, row.op, row.kind, row.site): row.rank for row in run.hazard_ranking}
    rows = [
        {"model": row.model, "backend": row.backend, "mode": row.mode, **asdict(each)}
        | {"rank": ranks.get((*row.view, each.op or "", each.kind, each.site))}
        for row in run.models
        for each in row.hazards
    ]
    names = "model backend mode kind count site advice op rank"
    return pd.DataFrame(rows, columns=names.split()).astype({"rank": "Int64"})


def latent(run: RunRecord) -> pd.DataFrame:
    return frame(
        run.latent,
        "backend mode op verdict kind source detail probes models id severity",
        probes=lambda row: [f"{found.call} with {found.probe}" for found in row.probes],
    )


def cases(run: RunRecord) -> pd.DataFrame:
    return frame(
        run.verdicts,
        "backend mode op verdict detail call rule margin lowerings fallbacks blockers notes "
        "models seconds case reduced probe cached arguments",
        lowerings=lambda row: [f"{p.op} ({p.source})" if p.source else p.op for p in row.lowerings],
    )


def to_csv(table: pd.DataFrame) -> bytes:
    texts = table.select_dtypes(exclude=["number", "bool"]).columns
    return (
        table.assign(**{name: table[name].map(_cell) for name in texts})
        .to_csv(index=False)
        .encode()
    )


def _cell(value: Any) -> Any:
    if isinstance(value, list):
        value = "; ".join(value)
    if isinstance(value, str) and not value.isprintable():
        value = printable(value)
    # Spreadsheets run a cell that starts like a formula.
    is_formula = isinstance(value, str) and value.lstrip(" ").startswith(_FORMULA_STARTS)
    return f"'{value}" if is_formula else value
