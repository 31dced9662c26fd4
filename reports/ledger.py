"""Accounting for every model of a suite: traced, or listed with the cause and the way out."""

from collections import Counter
from collections.abc import Iterator, Sequence

import pandas as pd

from opcov.records.run import TraceRow
from opcov.reports.tables import frame


def table(traces: Sequence[TraceRow]) -> pd.DataFrame:
    return frame(
        (trace for trace in traces if trace.group),
        "model group traced approximate cause error way_out notes",
        traced=lambda trace: not trace.obstacle,
        cause=lambda trace: trace.obstacle and trace.obstacle.cause,
        error=lambda trace: trace.obstacle and trace.obstacle.error,
        way_out=lambda trace: trace.obstacle and trace.obstacle.way_out,
    )


def totals(traces: Sequence[TraceRow]) -> Iterator[str]:
    """One line for each part of the suite. Its numbers add up to the part's size."""
    for group in dict.fromkeys(sorted((t.group for t in traces if t.group), reverse=True)):
        members = [trace for trace in traces if trace.group == group]
        traced = [trace for trace in members if not trace.obstacle]
        approximate = sum(trace.approximate for trace in traced)
        causes = Counter(trace.obstacle.cause for trace in members if trace.obstacle)
        listed = ", ".join(f"{count} {cause}" for cause, count in causes.most_common())
        suite = members[0].model.partition(":")[0]
        title = f"TorchBench {group}/" if suite == "torchbench" else f"{suite} {group}"
        yield (
            f"{title}: {len(members)} = {len(traced) - approximate} traced + "
            + f"{approximate} traced with an approximate config + " * (suite == "torchbench")
            + f"{causes.total()} not traced"
            + (f" ({listed})" if listed else "")
        )
