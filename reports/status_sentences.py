"""Where a model stands, in the sentences that its guide and the page share. All are Markdown."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from opcov.backends.registry import describe
from opcov.records.modes import MODES
from opcov.records.run import Blocker, ModelRow
from opcov.records.verdicts import Hazard, Tokens, WayOut
from opcov.reports.fix_instructions import fix_command
from opcov.reports.markdown import code, counted, listed, prose
from opcov.reports.run_layout import WORKAROUND, Layout

_ANSWERS = {
    "ready": "yes",
    "blocked": "no",
    "incomplete": "not known, since parts were not checked,",
    "untraced": "not known, since it could not be traced,",
}
_MODULE = WORKAROUND.removesuffix(".py")
# What the workaround does, for each kind of cure.
_CURES = {
    **dict.fromkeys(("lowering", "twin", "decomposition"), "replaces the faulty lowerings"),
    "detour": "runs the faulty calls on the CPU",
    "backward": "gives `backward()` the gradients that JAX computes",
}


def opening(layout: Layout, model: str, backend: str | None = None) -> dict[str, str]:
    """The three questions that a reader comes with, answered for one backend or for all."""
    rows = [row for row in layout.models[model] if backend in (None, row.backend)]
    statuses = (s for s in _ANSWERS if any(row.status == s for row in rows))
    answers = (f"{_ANSWERS[s]} {_where(r for r in rows if r.status == s)}." for s in statuses)
    return {
        "Does it run?": " ".join(answer[0].upper() + answer[1:] for answer in answers),
        "Do first:": _first_step(layout, model, rows),
        "Works today:": _working(layout, rows),
    }


def _where(rows: Iterable[ModelRow]) -> str:
    modes = defaultdict(list)
    for row in rows:
        modes[row.backend].append(row.mode)
    return " and ".join(f"on {code(name)} in {listed(own)}" for name, own in modes.items())


def _first_step(layout: Layout, model: str, rows: list[ModelRow]) -> str:
    backends = {row.backend for row in rows}
    blockers = {key: own for key, own in layout.blockers(model).items() if key[0] in backends}
    if blockers:
        key, modes = next(iter(blockers.items()))
        blocker, defect = next(iter(modes.values())), layout.defects[key]
        rest = sum(backend == defect.backend for backend, _ in blockers) - 1
        after = f" That leaves {counted(rest, 'blocker')} on {code(defect.backend)}." * bool(rest)
        if not defect.is_patchable:
            place = blocker.source if blocker.kind == "program" else None
            at = f"at {code(place)}" if place else f"where it calls {code(blocker.op)}"
            return f"Change the model {at}. {prose(blocker.advice or blocker.detail)}{after}"
        if blocker.kind == "subgraph":
            start = ", starting from its repro" * bool(defect.example and defect.example.repro)
            return f"Fix {code(blocker.op)} in the backend ({blocker.severity}){start}.{after}"
        command = code(fix_command(layout, defect))
        return f"Fix {code(blocker.op)} ({blocker.severity}), starting from {command}.{after}"
    if obstacle := layout.traces[model].obstacle:
        return f"Get it traced: {code(obstacle.way_out)}"
    if row := next((row for row in rows if row.status != "ready"), None):
        what = "Get it traced" if row.status == "untraced" else "Close the gap"
        return f"{what} in {code(row.mode)}: {code(row.reason)}"
    if any(row.fallbacks or row.hazards for row in rows):
        return "Nothing blocks it. For speed, see what makes it slow."
    return "Nothing."


def _working(layout: Layout, rows: list[ModelRow]) -> str:
    def is_worked_around(row: ModelRow) -> bool:
        mode = MODES[row.mode]
        cures = [layout.defects[row.backend, b.id].remedy.cure for b in row.blockers]
        # What goes through the CPU can be neither compiled, converted nor differentiated.
        is_plain = not (mode.compiles or mode.exports or mode.differentiates)
        is_cured = bool(cures) and all(cures) and not row.unchecked and not row.way_out
        return is_plain and is_cured and bool(describe(row.backend).stand_ins)

    ways, tried = [], defaultdict(list)
    for row in rows:
        if row.way_out:
            tried[row.way_out].append(row)
    ready = [row for row in rows if row.status == "ready" and not row.way_out]
    how = f"with `import {_MODULE}`" if layout.run.options.settings.cures else "as it is"
    if ran := _where(row for row in ready if row.evidence == "live"):
        ways.append(f"The model {how}, {ran}.")
    if unrun := _where(row for row in ready if row.evidence != "live"):
        ways.append(f"Its calls are right {unrun}, though the model itself was not run.")
    ways += (f"{way_out(way)} opcov ran it so, {_where(own)}." for way, own in tried.items())
    if patched := _where(filter(is_worked_around, rows)):
        ways.append(
            f"Importing `{WORKAROUND}` first makes its failing calls pass {patched}. "
            "The whole model was not shown to run with it."
        )
    if any(way.workaround for way in tried) or patched:
        ways.append("To check it with the workaround on, add `--workaround` to the same command.")
    return " ".join(ways) or "Nothing that this run has shown."


def way_out(way: WayOut) -> str:
    steps = [prose(change) for change in way.changes]
    if way.workaround:
        does = " and ".join(dict.fromkeys(_CURES[kind] for kind in way.workaround))
        steps.append(f"Put `{WORKAROUND}` beside it and `import {_MODULE}` first, which {does}.")
    return " ".join(steps)


def generation(tokens: Tokens) -> str:
    """Plain text."""
    steps = f"{tokens.steps} steps"
    if tokens.are_sampled:
        return f"It samples, so the odds of its {steps} were compared, on the CPU's tokens."
    if tokens.step is None:
        return f"It chooses the CPU's token at each of {steps}."
    first = f"The first token to differ from the CPU's is token {tokens.step} of row {tokens.row}"
    if tokens.cause == "near tie":
        return (
            f"{first}. That is a near tie and no fault: the CPU scores the two tokens "
            f"{tokens.gap:g} apart, and the step's logits are right within rounding."
        )
    if tokens.cause == "fault":
        return f"{first}. That is a fault: the step's logits are wrong."
    return f"{first}. The step's logits were shown neither right nor wrong."


def grounds(row: ModelRow) -> str:
    """What follows the status: what it rests on, and what running the model whole showed."""
    if row.status == "untraced":
        return f"Nothing was checked, because it could not be traced: {code(row.reason)}"
    unreached = [f"The inputs never reach {listed(row.unreached)}."] * bool(row.unreached)
    tokens = [generation(row.tokens)] if row.tokens else []
    return " ".join((*_evidence(row), _whole(row), *tokens, *unreached, *_routes(row)))


def _evidence(row: ModelRow) -> Iterator[str]:
    if row.evidence == "live":
        route = f", through {code(row.live[0].route)}" if row.live else ""
        yield f"Each of its calls was tested, and the model itself was run{route}."
    elif row.evidence == "replay":
        yield "Each of its calls was tested, and then all were replayed in order."
    else:
        yield "Each of its calls was tested alone."
    if row.reduced:
        yield f"Of those, {row.reduced:,} were too large, and ran on shorter axes."
    if row.left_out:
        yield f"The trace leaves out {row.left_out:,} more, which differ from these only in length."


def _whole(row: ModelRow) -> str:
    reason = f": {code(row.whole_model_reason)}" if row.whole_model_reason else "."
    if row.whole_model == "not_run":
        return f"The model itself was not run{reason}"
    if row.whole_model == "failed":
        return f"Run whole, it goes wrong{reason}"
    if row.whole_model == "inconclusive":
        return f"Run whole, it was shown neither right nor wrong{reason}"
    if row.unchecked:
        return "Parts of it were not checked, so the whole is not known to be right."
    if row.blockers:
        return f"Nothing else was wrong behind its blockers{reason}"
    return f"The whole model runs right{reason}"


def _routes(row: ModelRow) -> Iterator[str]:
    for other in (found for found in row.live[1:] if found.result != row.live[0].result):
        main, route = code(row.live[0].route), code(other.route)
        yield {
            "failed": f"It is {row.status} through {main}, and fails through {route}",
            "passed": f"It is {row.status} through {main}, and runs right through {route}",
            "inconclusive": f"The route through {route} was shown neither right nor wrong",
            "not_run": f"The route through {route} was not run",
        }[other.result] + (f": {code(other.reason)}" if other.reason else ".")


def gaps(row: ModelRow) -> Iterator[tuple[str, str]]:
    """All that the run did not check of a model: what, and why or how much. Plain text."""
    if row.status == "untraced":
        yield "untraced", row.reason or ""
        return
    yield from (("unchecked", reason) for reason in row.unchecked)
    if row.whole_model == "not_run":
        yield "whole model not run", row.whole_model_reason or ""
    for found in (found for found in row.live if found.result == "not_run"):
        yield "route not run", ": ".join(filter(None, (found.route, found.reason)))
    if row.unreached:
        yield "not reached", ", ".join(row.unreached)
    if row.reduced:
        yield "reduced", f"{counted(row.reduced, 'call')} ran only at a reduced size"
    if row.left_out:
        yield "left out", f"the trace leaves out {counted(row.left_out, 'distinct call')}"


def slowdowns(row: ModelRow) -> Iterator[str]:
    for fallback in row.fallbacks:
        yield f"{code(fallback.op)} runs on the CPU, {counted(fallback.count, 'time')} in a run."
    yield from map(_hazard, row.hazards)


def _hazard(hazard: Hazard) -> str:
    what = f"{code(hazard.kind)} at {code(hazard.site)}, {counted(hazard.count, 'time')}."
    return f"{what} {prose(hazard.advice)}".strip()


def calls(blockers: Iterable[Blocker]) -> Iterator[str]:
    """Where the model meets a blocker, without what one mode repeats of another."""
    found = {}
    # A fault of the program, such as tied weights, is no call, and has its own place and advice.
    for call in (c for blocker in blockers if blocker.kind != "program" for c in blocker.calls):
        places = [
            " at ".join(code(part) for part in (site.module, site.source) if part)
            for site in call.sites[:3]
        ]
        times = "once" if call.count == 1 else f"{call.count} times"
        found[call.op] = f"{code(call.op)} {times}" + f", in {'; '.join(places)}" * any(places)
    yield from found.values()
