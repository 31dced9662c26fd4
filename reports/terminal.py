"""A run's summary on one screen."""

import io
import shlex
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from opcov.errors import printable
from opcov.records.backends import BackendInfo
from opcov.records.run import ModelRow, RunRecord, by_view
from opcov.reports import ledger

_MODEL_ROWS = 12
_RANKING_ROWS = 12
_REASON_ROWS = 4
# With so few blockers, there is room to say what is wrong with each.
_DETAIL_ROWS = 4
_PIPE_WIDTH = 120
_STYLES = {"ready": "green", "blocked": "red", "incomplete": "yellow", "untraced": "dim"}
_WORST_FIRST = ("blocked", "incomplete", "untraced", "ready")


def print_backends(backends: Iterable[BackendInfo]) -> None:
    """Say on standard error what was checked, for runs whose standard output is JSON."""
    _render_backends(backends, Console(stderr=True, highlight=False))


def print_summary(run: RunRecord) -> None:
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = max(console.width, _PIPE_WIDTH)
    _render(run, console)


def print_next_steps(run: RunRecord, folder: Path) -> None:
    line = f"Open {folder / 'report.html'}"
    if run.ranking:
        flag = "" if folder == Path("opcov-out") else f" --run {shlex.quote(str(folder))}"
        line += f", or run: opcov guide {shlex.quote(run.ranking[0].models[0])}{flag}"
    print(printable(line))


def as_text(run: RunRecord) -> str:
    text = io.StringIO()
    _render(run, Console(file=text, width=_PIPE_WIDTH, force_jupyter=False))
    return text.getvalue().rstrip()


def _text(value: object, style: str = "") -> Text:
    return Text(printable(str(value)), style, no_wrap=True, overflow="ellipsis")


def _render_backends(backends: Iterable[BackendInfo], console: Console) -> None:
    for backend in backends:
        for line in _describe(backend):
            console.print(Text(printable(line)), soft_wrap=True)


def _render(run: RunRecord, console: Console) -> None:
    _render_backends(run.backends, console)
    console.print()
    if run.models:
        console.print(_statuses(by_view(run.models)))
    for part in (*_rankings(run), *_remarks(run)):
        console.print(part, no_wrap=True, overflow="ellipsis")


def _describe(backend: BackendInfo) -> tuple[str, str]:
    commit = f"commit {backend.commit}" if backend.commit else "no commit"
    libraries = ", ".join(f"{name} {version}" for name, version in backend.libraries.items())
    settings = backend.settings
    return (
        f"{backend.name} {backend.version} in {backend.folder} ({commit})",
        f"  {backend.platform}, {libraries}, x64 {'on' if settings['x64'] else 'off'}, "
        f"matmul precision {settings['matmul_precision']}",
    )


def _statuses(groups: Mapping[tuple[str, str], Sequence[ModelRow]]) -> Table:
    table = Table(box=None, pad_edge=False, show_footer=True)
    table.add_column("model", "ready", overflow="fold")
    one_backend = len({backend for backend, _ in groups}) == 1
    for (backend, mode), rows in groups.items():
        ready = sum(row.status == "ready" for row in rows)
        header = Text(mode if one_backend else f"{printable(backend)}\n{mode}")
        table.add_column(header, f"{ready} of {len(rows)}", overflow="fold")
    lines = list(zip(*groups.values(), strict=True))
    if len(lines) > _MODEL_ROWS:
        lines.sort(key=lambda rows: _WORST_FIRST.index(rows[0].status))
    for rows in lines[:_MODEL_ROWS]:
        mark = " (approximate)" if rows[0].approximate else ""
        table.add_row(_text(rows[0].model + mark), *map(_status, rows))
    if len(lines) > _MODEL_ROWS:
        table.add_row(_text(f"{len(lines) - _MODEL_ROWS} more in models.csv", "dim"))
    return table


def _status(row: ModelRow) -> Text:
    count = f" by {len(row.blockers)}" if row.blockers else ""
    return _text(row.status + count, _STYLES[row.status])


def _rankings(run: RunRecord) -> Iterator[RenderableType]:
    groups = by_view(row for row in run.ranking if not row.advice)
    if not groups:
        return
    table = Table(box=None, pad_edge=False)
    for header in ("fix next", "verdict", "unblocks", "blocks", "source"):
        table.add_column(header, justify="right" if "blocks" in header else "left", overflow="fold")
    shown = max(2, _RANKING_ROWS // len(groups))
    for (backend, mode), rows in groups.items():
        more = f", first {shown} of {len(rows)}" if len(rows) > shown else ""
        table.add_row(_text(f"{backend} {mode}{more}", "bold"))
        for row in rows[:shown]:
            kind = "" if row.kind in ("lowering", "override") else f" ({row.kind})"
            cells = (
                row.verdict + kind,
                row.models_unblocked,
                row.models_blocked,
                row.source or "",
            )
            table.add_row(_text(f"{row.rank:>2} {row.op}"), *map(_text, cells))
    yield Text()
    yield table
    details: dict[str, str] = {}
    for row in run.ranking:
        details.setdefault(row.id, f"{row.op}: {row.detail}")
    if len(details) <= _DETAIL_ROWS:
        yield Text()
        yield from map(_text, details.values())


def _remarks(run: RunRecord) -> Iterator[RenderableType]:
    yield Text()
    changes = {row.advice: row for row in run.ranking if row.advice}
    for advice, row in changes.items():
        yield _text(f"No lowering fixes {row.op} in {row.models[0]}. {advice}")
    reasons: dict[tuple[str, str], list[str]] = {}
    for each in run.models:
        if each.reason:
            modes = reasons.setdefault((each.model, each.reason), [])
            modes += [] if each.mode in modes else [each.mode]
    for (model, reason), modes in list(reasons.items())[:_REASON_ROWS]:
        yield _text(f"{model} ({', '.join(modes)}): {reason}")
    if len(reasons) > _REASON_ROWS:
        yield _text(f"{len(reasons) - _REASON_ROWS} more reasons in models.csv", "dim")
    for backend in run.backends:
        slow = (row.op for row in run.fallback_ranking if row.backend == backend.name)
        if ops := ", ".join(dict.fromkeys(slow)):
            yield _text(f"{backend.name} falls back to the CPU for {ops}")
    verdicts = Counter[str](row.verdict for row in run.verdicts)
    for (name, mode), rows in by_view(run.latent).items():
        ops = ", ".join(dict.fromkeys(row.op for row in rows))
        yield _text(f"Latent in {name} {mode} ({len(rows)}, see latent.csv): {ops}")
    yield from map(_text, ledger.totals(run.traces))
    cached = run.cases.cached
    yield _text(
        f"Cases: {_tally(verdicts) or 'none'}."
        + (f" {cached:,} came from the cache." if cached else "")
    )
    if reduced := sum(bool(row.reduced) for row in run.verdicts):
        yield _text(
            f"{reduced:,} were over the size budget and ran smaller; --full-size runs them whole."
        )
    if shard := run.shard:
        yield _text(f"This is shard {shard.index} of {shard.count}; `opcov merge` joins them.")
    traced = [row for row in run.models if row.status != "untraced"]
    skipped = next((row.whole_model_reason for row in traced if row.whole_model == "not_run"), None)
    if traced:
        results = _tally(Counter(row.whole_model.replace("_", " ") for row in traced))
        yield _text(f"Whole-model checks: {results}" + (f" ({skipped})." if skipped else "."))


def _tally(counts: Counter[str]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counts.most_common())
