"""Print docs/state.md from the output folders of checks of the bundled suites.

make_state_page.py FOLDER...
"""

import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from opcov.formats.runfile import read_run
from opcov.records.modes import GENERATE, MODES
from opcov.records.run import ModelRow, RunRecord, by_view
from opcov.reports import ledger
from opcov.reports.markdown import code
from opcov.results.families import family_of

_STATUSES = ("ready", "blocked", "incomplete")
_FIXES = 10
_HEAD = """# The state of the backends

How many of the [bundled models](zoo.md) run, generate and train, judged by their calls alone, on a
CPU. A row marked with a shard covers every Nth model by name. To write this page:

```
opcov check 'zoo:*' --mode MODE --backend NAME --no-guides --out FOLDER [--shard 1/N]
python scripts/make_state_page.py FOLDER... > docs/state.md
```
"""


def _table(header: Iterable[object], rows: Iterable[Iterable[object]]) -> Iterator[str]:
    titles = list(header)
    for row in (titles, ["---"] * len(titles), *rows):
        yield f"| {' | '.join(map(str, row))} |"
    yield ""


def _task(row: ModelRow) -> tuple[str, str]:
    """Its suite, and what is asked of it."""
    is_loop = row.model.endswith(f".{GENERATE}")
    task = "train" if MODES[row.mode].differentiates else GENERATE if is_loop else "run"
    return row.model.partition(":")[0], task


def _title(run: RunRecord, backend: str) -> str:
    shard = f", shard {run.shard.index}/{run.shard.count}" if run.shard else ""
    return f"{backend} {run.backend(backend).version}{shard}"


def _totals(run: RunRecord) -> Iterator[tuple[object, ...]]:
    for (backend, _), rows in by_view(run.models).items():
        traced = [row for row in rows if row.status != "untraced"]
        for task in sorted(set(map(_task, traced)), reverse=True):
            own = [row for row in traced if _task(row) == task]
            counts = Counter(row.status for row in own)
            families = {family_of(row.model) for row in own}
            whole = families - {family_of(row.model) for row in own if row.status != "ready"}
            numbers = (len(own), *map(counts.__getitem__, _STATUSES))
            yield _title(run, backend), *task, *numbers, f"{len(whole)} of {len(families)}"


def page(runs: list[RunRecord]) -> Iterator[str]:
    yield _HEAD
    header = ("Backend", "Suite", "Task", "Traced", *_STATUSES, "Families all ready")
    yield from _table(header, (row for run in runs for row in _totals(run)))
    traces = list({trace.model: trace for run in runs for trace in run.traces}.values())
    versions = {name: version for trace in traces for name, version in trace.versions.items()}
    yield f"Traced with {', '.join(f'{name} {version}' for name, version in versions.items())}.\n"
    yield from (f"- {line}" for line in ledger.totals(traces))
    yield ""
    for run in runs:
        for (backend, mode), rows in by_view(row for row in run.ranking if not row.advice).items():
            yield f"## The next fixes: {_title(run, backend)}, `{mode}`\n"
            yield from _table(
                ("Op", "Severity", "Unblocks", "Blocks", "Families", "Such as", "Source"),
                (
                    (
                        *(code(row.op), row.severity, row.models_unblocked, row.models_blocked),
                        *(row.families_blocked, code(row.models[0].partition(":")[2])),
                        code(row.source) if row.source else "",
                    )
                    for row in rows[:_FIXES]
                ),
            )


if __name__ == "__main__":
    print("\n".join(page([read_run(Path(folder)) for folder in sys.argv[1:]])).rstrip())
