"""Print docs/torchbench-state.md from the output folders of checks of the suite."""

import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from opcov.formats.runfile import read_run
from opcov.records.run import ModelRow, RunRecord, TraceRow, by_view
from opcov.reports import ledger

_STATUSES = ("ready", "blocked", "incomplete", "untraced")
_FIXES = 8
_HEAD = """# TorchBench's state

```
opcov check 'torchbench:*' --no-guides --backend torchax --backend torch_xla --out both
opcov check 'torchbench:*' --no-guides --backend torch_xla2 --mode eager --out older
python scripts/make_torchbench_page.py both older > docs/torchbench-state.md
```
"""


def _table(header: Iterable[object], rows: Iterable[Iterable[object]]) -> Iterator[str]:
    titles = list(header)
    for row in (titles, ["---"] * len(titles), *rows):
        yield f"| {' | '.join(map(str, row))} |"
    yield ""


def _cell(row: ModelRow) -> str:
    return ", ".join(b.op.removeprefix("aten.") for b in row.blockers) or row.status


def page(runs: list[RunRecord]) -> Iterator[str]:
    traces = runs[0].traces
    suite = {trace.model for trace in traces if trace.group == "models"}
    views = by_view(row for run in runs for row in run.models)
    versions = ", ".join(f"{b.name} {b.version}" for run in runs for b in run.backends)
    yield _HEAD
    yield f"TorchBench {traces[0].versions['torchbench'][:8]}; {versions}; on a CPU.\n"
    yield from (f"- {line}" for line in ledger.totals(traces))
    yield f"\n## The {len(suite)} models of `models/`\n"
    counts = {
        view: Counter(r.status for r in rows if r.model in suite) for view, rows in views.items()
    }
    yield from _table(
        ("Backend", "Mode", *_STATUSES),
        ((*view, *map(c.__getitem__, _STATUSES)) for view, c in counts.items()),
    )
    yield "## The first fixes in `eager`\n\nThe counts include the traced canaries.\n"
    ranking = (r for run in runs for r in run.ranking if r.mode == "eager" and r.rank <= _FIXES)
    keys = ("backend", "op", "verdict", "models_unblocked", "models_blocked")
    yield from _table(
        ("Backend", "Op", "Verdict", "Unblocks", "Blocks"),
        (map(vars(r).get, keys) for r in ranking),
    )
    yield "## Each model in `eager`\n\nA blocked model shows its blockers.\n"
    eager = {
        view[0]: {r.model: r for r in rows} for view, rows in views.items() if view[1] == "eager"
    }
    traced = [trace for trace in traces if not trace.obstacle]
    yield from _table(
        ("Model", *eager),
        ((_name(t), *(_cell(rows[t.model]) for rows in eager.values())) for t in traced),
    )
    yield "## Not traced\n"
    rest = ((_name(t), t.obstacle.cause, t.obstacle.way_out) for t in traces if t.obstacle)
    yield from _table(("Model", "Cause", "Way out"), rest)


def _name(trace: TraceRow) -> str:
    marks = ["canary"] * (trace.group != "models") + ["approximate"] * trace.approximate
    return trace.model.partition(":")[2] + (f" ({', '.join(marks)})" if marks else "")


if __name__ == "__main__":
    print("\n".join(page([read_run(Path(folder)) for folder in sys.argv[1:]])).rstrip())
