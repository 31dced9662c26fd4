"""A model's fix guide, as Markdown."""

import re
from collections.abc import Iterable, Iterator

from opcov.backends.descriptors import describe
from opcov.errors import printable
from opcov.records.guidance import Remedy
from opcov.records.run import Blocker, Latent, ModelRow, TraceRow
from opcov.reports.layout import WORKAROUND, Layout

_NAMED = 8


def code(value: object) -> str:
    """Any text as a code span, in which Markdown and HTML mean nothing."""
    text = printable(str(value))
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    pad = " " if "`" in text else ""
    return f"{fence}{pad}{text}{pad}{fence}"


def block(source: str) -> str:
    fence = "`" * max(3, max(map(len, re.findall("`+", source)), default=0) + 1)
    return f"{fence}python\n{source.rstrip()}\n{fence}"


def _listed(names: Iterable[str]) -> str:
    spans = [code(name) for name in names]
    more = f" and {len(spans) - _NAMED} more" if len(spans) > _NAMED else ""
    return ", ".join(spans[:_NAMED]) + more


def guide(layout: Layout, trace: TraceRow, rows: list[ModelRow]) -> str:
    """`rows` are the model's, one for each backend and mode."""
    parts = [f"# {code(trace.model)}", "\n".join(map(_status, rows))]
    if trace.notes:
        parts.append(f"Traced as: {code('; '.join(trace.notes))}")
    if obstacle := trace.obstacle:
        parts.append(f"Not traced ({obstacle.cause}). The way out: {code(obstacle.way_out)}")
    described: set[tuple[str, str]] = set()
    for row in rows:
        if row.blockers or row.fallbacks or row.unchecked:
            parts.append(f"## {code(row.backend)} in {code(row.mode)} mode")
            parts += _view(layout, row, described)
    if latent := layout.latent.get(trace.model):
        parts += [
            "## Latent faults",
            "The model does not meet these, but calls much like its own do.",
        ]
        parts += [part for row in latent for part in _latent(layout, row)]
    return "\n\n".join(parts) + "\n"


def _latent(layout: Layout, row: Latent) -> Iterator[str]:
    yield f"### {code(row.op)} on {code(row.backend)}, {code(row.mode)}: {row.verdict}"
    probes = _listed(dict.fromkeys(str(found.probe) for found in row.probes))
    yield f"- **What is wrong:** {code(row.detail)}\n- **With:** {probes}"
    yield from _fix(layout, row.backend, row)
    yield from _repro(layout, row.backend, row)


def _status(row: ModelRow) -> str:
    line = f"- {code(row.backend)}, {code(row.mode)}: **{row.status}**"
    if row.status == "untraced":
        return f"{line}: {code(row.reason)}"
    if row.reduced:
        line += f", with {row.reduced} calls run at a reduced size"
    if row.whole_model == "passed":
        return f"{line}. The whole model runs right" + (
            " once these are fixed." if row.blockers else "."
        )
    if row.whole_model == "failed":
        return f"{line}. The whole-model check found faults between calls, listed below."
    return f"{line}. The whole-model check did not run: {code(row.whole_model_reason)}"


def _view(layout: Layout, row: ModelRow, described: set[tuple[str, str]]) -> Iterator[str]:
    backend = row.backend
    blockers = sorted(row.blockers, key=lambda b: layout.ranks[backend, row.mode, b.id].rank)
    for number, blocker in enumerate(blockers, start=1):
        yield f"### {number}. {code(blocker.op)}: {blocker.verdict}"
        yield "\n".join(_facts(layout, row, blocker))
        if (backend, blocker.id) in described:
            yield "The fix is described above."
        else:
            yield from _fix(layout, backend, blocker)
            yield from _repro(layout, backend, blocker)
        described.add((backend, blocker.id))
    if row.fallbacks:
        yield "### Right, but run on the CPU"
        yield "\n".join(f"- {code(f.op)}, {f.count} in a run" for f in row.fallbacks)
    if row.unchecked:
        yield "### Not checked"
        yield "\n".join(f"- {code(reason)}" for reason in row.unchecked)


def _facts(layout: Layout, row: ModelRow, blocker: Blocker) -> Iterator[str]:
    backend = row.backend
    yield f"- **What is wrong:** {code(blocker.detail)}"
    for call in blocker.calls:
        places = [
            " at ".join(code(part) for part in (site.module, site.source) if part)
            for site in call.sites[:3]
        ]
        times = "once" if call.count == 1 else f"{call.count} times"
        where = f", in {'; '.join(places)}" if any(places) else ""
        yield f"- **The model calls** {code(call.op)} {times}{where}"
    explanation = layout.explanation(backend, blocker)
    if explanation and explanation.triggers:
        yield "- **Triggered by:**"
        yield from (f"  - {printable(trigger)}" for trigger in explanation.triggers)
    others = [m for m in layout.ranks[backend, row.mode, blocker.id].models if m != row.model]
    yield f"- **The same fix helps:** {_listed(others) or 'no other model in this run'}"
    for other in (info.name for info in layout.run.backends):
        rows = filter(None, (layout.verdicts.get((other, case)) for case in blocker.cases))
        if other != backend and (seen := sorted({each.verdict for each in rows})):
            yield f"- **On {code(other)}** these calls are: {', '.join(seen)}"


def _fix(layout: Layout, backend: str, blocker: Blocker | Latent) -> Iterator[str]:
    remedy = layout.guidance.get((backend, blocker.id), Remedy())
    yield "#### Fix"
    if blocker.advice:
        yield f"No lowering can fix this. {blocker.advice}"
        return
    if blocker.verdict != "missing":
        yield _location(layout, backend, blocker)
    if remedy.schemas:
        yield "The op's schema:\n\n" + "\n".join(f"- {code(s)}" for s in remedy.schemas)
        yield remedy.registration or "Register a kernel for it with `torch.library.impl`."
    if blocker.kind == "aliasing":
        yield (
            "The result must share memory with its argument exactly when PyTorch's does. "
            f"{describe(backend).view_hint}Or change the model to assign, as in `x[i] = y`."
        )
    if remedy.cure:
        yield _cure(remedy, backend, blocker)


def _location(layout: Layout, backend: str, blocker: Blocker | Latent) -> str:
    descriptor = describe(backend)
    source = blocker.source or (blocker.id if descriptor.is_counter(blocker.id) else None)
    if source is None and not descriptor.is_python:
        return f"This backend does not report where it implements {code(blocker.op)}."
    if blocker.id == "torch.no_grad":
        return (
            "The backend differentiates straight through `torch.no_grad()`. It must stop gradients "
            "while grad mode is off. Until then, call `.detach()` on the block's result."
        )
    if blocker.id.startswith("program:"):
        return "No one lowering is at fault: the calls go wrong only when they run together."
    if source is None:
        return (
            f"No one lowering is at fault: PyTorch builds {code(blocker.op)} from other calls, "
            "and that goes wrong on this backend. Give it a lowering of its own."
        )
    if descriptor.is_counter(source):
        return f"It runs {code(source)}. For `file:line`, give `--xla-source` a checkout."
    installed = code(layout.run.backend(backend).folder.rpartition("/")[0])
    root = "your checkout" if descriptor.counters else installed
    what = "override" if blocker.kind == "override" else "lowering"
    return f"The {what} is at {code(source)}, under {root}."


def _cure(remedy: Remedy, backend: str, blocker: Blocker | Latent) -> str:
    cure, count = remedy.cure, remedy.verified_on
    assert cure is not None
    calls = "the failing call" if count == 1 else f"{count} failing calls"
    op, operator = _listed(cure.ops), f"torch.ops.{cure.ops[0]}"
    if cure.kind == "detour":
        return f"Until then, `{WORKAROUND}` runs {op} on the CPU, which makes {calls} pass."
    if cure.kind == "twin":
        return f"**Verified** on {calls}: run the out-of-place twin of {op}, and copy the result."
    text = f"**Verified** on {calls}: {code(f'torch._decomp.decomposition_table[{operator}]')}."
    if cure.parts:
        text += f" It comes down to {_listed(cure.parts)}."
    if table := describe(backend).decompositions:
        text += f" Add {code(operator)} to {table}"
        text += "." if blocker.verdict == "missing" else ", and remove the lowering's `@op`."
    return text


def _repro(layout: Layout, backend: str, blocker: Blocker | Latent) -> Iterator[str]:
    explanation = layout.explanation(backend, blocker)
    yield "#### Repro"
    if explanation is None or not explanation.repro:
        reason = "guides were turned off" if blocker.cases else "only the whole model shows this"
        reason = code(explanation.obstacle) if explanation else reason
        yield f"There is none, because {reason}. Run `opcov check` again to test a fix."
        return
    file = layout.repros[backend, blocker.id, explanation.case]
    yield f"opcov ran [{code(file)}](../{file}) and saw it exit 1. It exits 0 once this is fixed."
    yield block(explanation.repro)
    yield "#### Regression test"
    if explanation.test_file:
        yield f"For {code(explanation.test_file)}:"
    yield block(explanation.test or "")
