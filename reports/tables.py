"""A run as DataFrames and CSV."""

from collections.abc import Mapping
from typing import Any, get_args

import pandas as pd

from opcov.records.verdicts import Outcome

Document = Mapping[str, Any]
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def models(document: Document) -> pd.DataFrame:
    outcomes = get_args(Outcome)
    rows = [
        row
        | {name: [item["op"] for item in row[name]] for name in ("blockers", "fallbacks")}
        | {f"cases_{outcome}": row["verdicts"].get(outcome, 0) for outcome in outcomes}
        for row in document["models"]
    ]
    columns = [
        "model",
        "backend",
        "mode",
        "status",
        "blockers",
        "fallbacks",
        "whole_model",
        "reason",
    ]
    added = ["approximate", "reduced"]
    return pd.DataFrame(
        rows, columns=columns + [f"cases_{outcome}" for outcome in outcomes] + added
    )


def ops(document: Document) -> pd.DataFrame:
    columns = "backend mode rank op verdict kind models_unblocked models_blocked source detail"
    columns += " advice models id"
    return pd.DataFrame(document["ranking"], columns=columns.split())


def fallbacks(document: Document) -> pd.DataFrame:
    columns = ["backend", "mode", "rank", "op", "calls", "models"]
    return pd.DataFrame(document["fallback_ranking"], columns=columns)


def latent(document: Document) -> pd.DataFrame:
    rows = [
        row | {"probes": [f"{found['call']} with {found['probe']}" for found in row["probes"]]}
        for row in document.get("latent", ())
    ]
    columns = "backend mode op verdict kind source detail probes models id"
    return pd.DataFrame(rows, columns=columns.split())


def cases(document: Document) -> pd.DataFrame:
    def describe(lowering: Mapping[str, str]) -> str:
        return lowering["op"] + (f" ({lowering['source']})" if lowering["source"] else "")

    rows = [
        row | {"lowerings": list(map(describe, row["lowerings"]))} for row in document["verdicts"]
    ]
    columns = "backend mode op verdict detail call rule margin lowerings fallbacks blockers notes"
    columns += " models seconds case reduced probe cached"
    return pd.DataFrame(rows, columns=columns.split())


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
    # Spreadsheets run a cell that starts like a formula.
    is_formula = isinstance(value, str) and value.lstrip(" ").startswith(_FORMULA_STARTS)
    return f"'{value}" if is_formula else value
