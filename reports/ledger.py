"""Accounting for every model of a suite: traced, or listed with the cause and the way out."""

from collections import Counter
from collections.abc import Iterator, Sequence

import pandas as pd

from opcov.formats.runfile import Row


def table(traces: Sequence[Row]) -> pd.DataFrame:
    rows = [
        trace | (trace["obstacle"] or {}) | {"traced": not trace["obstacle"]}
        for trace in traces
        if trace.get("group")
    ]
    columns = "model group traced approximate cause error way_out notes"
    return pd.DataFrame(rows, columns=columns.split())


def totals(traces: Sequence[Row]) -> Iterator[str]:
    """One line for each part of the suite. Its numbers add up to the part's size."""
    for group in dict.fromkeys(
        sorted((t["group"] for t in traces if t.get("group")), reverse=True)
    ):
        members = [trace for trace in traces if trace.get("group") == group]
        traced = [trace for trace in members if not trace["obstacle"]]
        approximate = sum(trace["approximate"] for trace in traced)
        causes = Counter(trace["obstacle"]["cause"] for trace in members if trace["obstacle"])
        listed = ", ".join(f"{count} {cause}" for cause, count in causes.most_common())
        yield (
            f"TorchBench {group}/: {len(members)} = {len(traced) - approximate} traced + "
            f"{approximate} traced with an approximate config + {causes.total()} not traced"
            + (f" ({listed})" if listed else "")
        )
