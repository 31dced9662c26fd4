"""A run's summary on one screen."""

import io
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from opcov.backends.registry import describe
from opcov.errors import printable, shortened, some
from opcov.records.backends import BackendInfo
from opcov.records.modes import GENERATE
from opcov.records.run import ModelRow, RunRecord, View, by_view
from opcov.records.verdicts import Hazard
from opcov.records.whole_model_jobs import WHOLE_SCRIPT
from opcov.reports import ledger, status_sentences
from opcov.reports.markdown import counted

_MODEL_ROWS = 12
_RANKING_ROWS = 12
_REASON_ROWS = 4
_REASON_LENGTH = 160
# With so few blockers, there is room to say what is wrong with each.
_DETAIL_ROWS = 4
_PIPE_WIDTH = 120
_STYLES = {"ready": "green", "blocked": "red", "incomplete": "yellow", "untraced": "dim"}
_EVIDENCE = {
    "live": "each call was tested, and the model itself ran on the backend.",
    "replay": "each call was tested, and then all were replayed in order.",
    "calls": "each call was tested, but the model itself was not run.",
}
_WORST_FIRST = ("blocked", "incomplete", "untraced", "ready")


def print_backends(backends: Iterable[BackendInfo]) -> None:
    """Say on standard error what was checked, for runs whose standard output is JSON."""
    _render_backends(backends, Console(stderr=True, highlight=False))


def print_summary(run: RunRecord, verbose: bool = False) -> None:
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = max(console.width, _PIPE_WIDTH)
    _render(run, console, verbose)


def print_next_steps(run: RunRecord, folder: Path) -> None:
    flag = "" if folder == Path("opcov-out") else f" --run {shlex.quote(str(folder))}"
    steps = [("To see it all, open", str(folder / "report.html"))]
    if run.ranking:
        model = shlex.quote(run.ranking[0].models[0])
        steps.append(("For one model's fix guide", f"opcov guide {model}{flag}"))
    if any(describe(row.backend).patcher and not row.advice for row in run.ranking):
        steps.append(("For a patch to the backend", f"opcov fix --all{flag} > fix.patch"))
    print()
    for what, how in steps:
        print(printable(f"{what + ':':<28}{how}"))


def as_text(run: RunRecord) -> str:
    text = io.StringIO()
    _render(
        run, Console(file=text, width=_PIPE_WIDTH, force_jupyter=False, color_system=None), True
    )
    return text.getvalue().rstrip()


def _text(value: object, style: str = "") -> Text:
    return Text(printable(str(value)), style, no_wrap=True, overflow="ellipsis")


def _render_backends(backends: Iterable[BackendInfo], console: Console) -> None:
    for backend in backends:
        for line in _describe(backend):
            console.print(Text(printable(line)), soft_wrap=True)


def _render(run: RunRecord, console: Console, verbose: bool = False) -> None:
    _render_backends(run.backends, console)
    console.print()
    if run.models:
        console.print(_statuses(by_view(run.models)))
    for part in _rankings(run):
        console.print(part)
    console.print()
    lines = [*_advice(run), *_generations(run), *_ways_out(run), *_reasons(run)]
    # What blocks nothing is worth its lines for one model, and would bury the findings of many.
    if verbose or len(_architectures(run)) == 1:
        lines += (*_routes(run), *_remarks(run), *_notes_on_one_model(run))
    else:
        lines += _remarks_in_brief(run)
    lines += (*_totals(run), *(_coverage(run) if verbose else _evidence_in_brief(run)))
    for line in lines:
        console.print(Text(printable(line)))


def _describe(backend: BackendInfo) -> tuple[str, str]:
    commit = f"commit {backend.commit}" if backend.commit else "no commit"
    libraries = ", ".join(f"{name} {version}" for name, version in backend.libraries.items())
    settings = backend.settings
    return (
        f"{backend.name} {backend.version} in {backend.folder} ({commit})",
        f"  {backend.platform}, {libraries}, x64 {'on' if settings['x64'] else 'off'}, "
        f"matmul precision {settings['matmul_precision']}"
        + ", workaround on"
        * bool(settings.get("workaround")),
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
    basis = _text(f" ({row.evidence})" * (row.status != "untraced"), "dim")
    return Text.assemble(_text(row.status + count, _STYLES[row.status]), basis)


def _rankings(run: RunRecord) -> Iterator[RenderableType]:
    groups = by_view(row for row in run.ranking if not row.advice)
    if not groups:
        return
    table = Table(box=None, pad_edge=False)
    has_families = any(
        row.families_blocked not in (None, row.models_blocked) for row in run.ranking
    )
    counts = ("unblocks", "blocks", "families")[: 2 + has_families]
    for header in ("fix next", "severity", *counts, "source"):
        table.add_column(header, justify="right" if header in counts else "left", overflow="fold")
    shown = max(2, _RANKING_ROWS // len(groups))
    for (backend, mode), rows in groups.items():
        more = f", first {shown} of {len(rows)}" if len(rows) > shown else ""
        table.add_row(_text(f"{backend} {mode}{more}", "bold"))
        for row in rows[:shown]:
            kind = "" if row.kind in ("lowering", "override") else f" ({row.kind})"
            numbers = (row.models_unblocked, row.models_blocked, row.families_blocked)
            cells = (row.severity + kind, *numbers[: len(counts)], row.source or "")
            style = "bold red" if row.verdict == "wrong" else ""
            name = _text(f"{row.rank:>2} {row.op}")
            table.add_row(name, _text(cells[0], style), *map(_text, cells[1:]))
    yield Text()
    yield table
    details: dict[str, str] = {}
    for row in (row for rows in groups.values() for row in rows):
        details.setdefault(row.id, f"{row.op}: " * (not row.detail.startswith(row.op)) + row.detail)
    if len(details) <= _DETAIL_ROWS:
        yield Text()
        yield from (Text(printable(detail)) for detail in details.values())


def _advice(run: RunRecord) -> Iterator[str]:
    """The blockers that only a change to the model cures."""
    changes = {
        row.id if row.kind == "program" else row.advice: row for row in run.ranking if row.advice
    }
    lines = [
        f"{row.models[0]} at {row.source or 'its top'}: {row.op}, {row.detail}. {row.advice}"
        if row.kind == "program"
        else f"No lowering fixes {row.op} in {row.models[0]}. {row.advice}"
        for row in changes.values()
    ]
    return _some(lines, "changes to models in ops.csv")


def _routes(run: RunRecord) -> Iterator[str]:
    """Where another way to run a model differs from the main one."""
    differing: dict[tuple[View, str, str, str], list[ModelRow]] = defaultdict(list)
    for row in run.models:
        for other in row.live[1:]:
            if {other.result, row.live[0].result} == {"passed", "failed"}:
                differing[row.view, row.live[0].route, other.route, other.result].append(row)
    for ((backend, mode), main, route, result), rows in differing.items():
        works, fails = (route, main) if result == "passed" else (main, route)
        reason = next(each.reason for each in rows[0].live if each.route == fails)
        names = some(row.model for row in rows)
        yield f"{backend} {mode} runs {names} through {works}, and not through {fails}: {reason}"


def _generations(run: RunRecord) -> Iterator[str]:
    """Among many models, only those whose tokens differ."""
    rows = (r for r in run.models if r.tokens and (r.tokens.step or len(run.traces) == 1))
    lines = (
        f"{row.model}: {status_sentences.generation(row.tokens)}" for row in rows if row.tokens
    )
    return _some(list(dict.fromkeys(lines)), "in the guides")


def _ways_out(run: RunRecord) -> Iterator[str]:
    lines = (
        f"To run {row.model} on {row.backend} today: {status_sentences.way_out(row.way_out)}"
        for row in run.models
        if row.way_out
    )
    return _some(list(dict.fromkeys(lines)), "in the guides")


def _reasons(run: RunRecord) -> Iterator[str]:
    """Why a model that has no blocker is not `ready`."""
    reasons: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
    # The ledger accounts for these.
    listed = {
        trace.model for trace in run.traces if trace.obstacle and len(run.traces) > _MODEL_ROWS
    }
    for row in (row for row in run.models if row.reason and row.model not in listed):
        reasons[row.model, shortened(str(row.reason), _REASON_LENGTH)][row.mode] = None
    lines = [f"{model} ({', '.join(modes)}): {why}" for (model, why), modes in reasons.items()]
    yield from _some(lines, "reasons in models.csv")


def _remarks_in_brief(run: RunRecord) -> Iterator[str]:
    counts = {
        "CPU fallback": len({row.op for row in run.fallback_ranking}),
        "slow op": len({row.op for row in run.hazard_ranking}),
        "slow model": len({r.model for r in run.models if any(not h.op for h in r.hazards)}),
        "harmless fault": len({row.id for row in run.latent}),
        "failing alternative route": sum(1 for _ in _routes(run)),
    }
    if found := ", ".join(counted(count, noun) for noun, count in counts.items() if count):
        yield f"Found too, and blocking nothing: {found}. `opcov report --verbose` lists them."


def _remarks(run: RunRecord) -> Iterator[str]:
    for backend in run.backends:
        slow = (row.op for row in run.fallback_ranking if row.backend == backend.name)
        if ops := ", ".join(dict.fromkeys(slow)):
            yield shortened(f"{backend.name} falls back to the CPU for {ops}")
    yield from _some(list(_slow_lowerings(run)), "slow lowerings in hazards.csv")
    yield from _some(list(_slow_models(run)), "hazards in hazards.csv")
    partial = {row.model: row.unreached for row in run.models if row.unreached and not row.reason}
    lines = [f"{model}: the inputs never reach {some(parts)}" for model, parts in partial.items()]
    yield from _some(lines, "in the guides")
    for (name, mode), rows in by_view(run.latent).items():
        ops = ", ".join(dict.fromkeys(row.op for row in rows))
        yield shortened(f"Latent in {name} {mode} ({len(rows)}, see latent.csv): {ops}")


def _architectures(run: RunRecord) -> set[str]:
    return {trace.model.removesuffix(f".{GENERATE}") for trace in run.traces}


def _notes_on_one_model(run: RunRecord) -> Iterator[str]:
    """How what was checked differs from the original, as when a script's loops were cut."""
    if len(names := _architectures(run)) == 1:
        notes = dict.fromkeys(note for trace in run.traces for note in trace.notes)
        yield from _some([f"{min(names)}: {note}" for note in notes], "notes in the guide")
        unrun = (each.reason for r in run.models for each in r.live if each.route == WHOLE_SCRIPT)
        yield from (f"The script itself was not run live: {why}." for why in dict.fromkeys(unrun))


def _slow_lowerings(run: RunRecord) -> Iterator[str]:
    advice = {hazard.kind: hazard.advice for row in run.models for hazard in row.hazards}
    first = {(row.backend, row.op, row.kind): row for row in reversed(run.hazard_ranking)}
    for row in reversed(first.values()):
        yield (
            f"{row.op} slows {some(row.models)} by {row.kind}: {row.calls} at {row.site}. "
            + next(text for kind, text in advice.items() if kind == row.kind)
        )


def _slow_models(run: RunRecord) -> Iterator[str]:
    hazards: dict[tuple[str, str], dict[str, Hazard]] = defaultdict(dict)
    for row in run.models:
        for hazard in (hazard for hazard in row.hazards if not hazard.op):
            hazards[row.model, hazard.kind].setdefault(hazard.site, hazard)
    for (model, kind), by_site in hazards.items():
        first, *others = by_site.values()
        more = f", and at {counted(len(others), 'more line')}" * bool(others)
        yield f"{model} is slowed by {kind}: {first.count} at {first.site}{more}. {first.advice}"


def _totals(run: RunRecord) -> Iterator[str]:
    if shard := run.shard:
        yield f"This is shard {shard.index} of {shard.count}; `opcov merge` joins them."
    cached = f" {run.cases.cached:,} came from the cache." * bool(run.cases.cached)
    yield f"Cases: {_tally(Counter(row.verdict for row in run.verdicts)) or 'none'}.{cached}"


def _evidence_in_brief(run: RunRecord) -> Iterator[str]:
    kinds = {row.evidence for row in run.models if row.status != "untraced"}
    yield from (f"({kind}): {meaning}" for kind, meaning in _EVIDENCE.items() if kind in kinds)


def _coverage(run: RunRecord) -> Iterator[str]:
    """How far the check went."""
    yield from ledger.totals(run.traces)
    if reduced := sum(bool(row.reduced) for row in run.verdicts):
        yield f"{reduced:,} were over the size budget and ran smaller; --full-size runs them whole."
    if thinned := [row for row in run.models if row.left_out]:
        count, names = sum(row.left_out for row in thinned), some(row.model for row in thinned)
        yield f"The traces of {names} leave out {count:,} calls that differ from others in length."
    traced = [row for row in run.models if row.status != "untraced"]
    routes = {f"{r.live[0].route} for {r.mode}": None for r in traced if r.evidence == "live"}
    if routes:
        yield f"Live: it ran through {', '.join(routes)}."
    reasons = (
        (row.live[0].reason if row.live else row.whole_model_reason, row.model)
        for row in traced
        if (row.live[0].result if row.live else row.whole_model) == "not_run"
    )
    skipped: dict[str | None, list[str]] = defaultdict(list)
    for reason, model in reasons:
        skipped[reason].append(model)
    lines = [f"No live run of {some(models)}: {reason}." for reason, models in skipped.items()]
    yield from _some(lines, "reasons in run.json")


def _some(lines: Sequence[str], what: str) -> Iterator[str]:
    yield from lines[:_REASON_ROWS]
    if len(lines) > _REASON_ROWS:
        yield f"{len(lines) - _REASON_ROWS} more {what}"


def _tally(counts: Counter[str]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counts.most_common())
