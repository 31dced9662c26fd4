"""A run as a notebook shows it."""

import pandas as pd

from opcov.errors import printable, some
from opcov.reports.run_layout import Layout
from opcov.reports.tables import frame

_ROWS = 20


def summary(layout: Layout) -> str:
    models = frame(
        layout.run.models,
        "model backend mode status grounds blockers",
        blockers=lambda row: ", ".join(blocker.op for blocker in row.blockers),
    )
    defects = frame(
        (defect for defect in layout.defects.values() if defect.ranked),
        "op backend modes severity models source",
        op=lambda defect: defect.first.op,
        modes=lambda defect: ", ".join(row.mode for row in defect.ranked),
        severity=lambda defect: defect.first.severity,
        models=lambda defect: some(defect.models),
        source=lambda defect: defect.first.source or "",
    )
    return _table("Models", models) + (_table("Blockers", defects) if len(defects) else "")


def _table(title: str, rows: pd.DataFrame) -> str:
    cut = f" (the first {_ROWS} of {len(rows):,})" if len(rows) > _ROWS else ""
    shown = rows.head(_ROWS).apply(lambda column: column.map(printable))
    # Without the classes, a notebook would typeset what stands between dollar signs.
    html = shown.to_html(index=False, border=0, classes=["tex2jax_ignore", "mathjax_ignore"])
    return f"<p><b>{title}</b>{cut}</p>{html}"
