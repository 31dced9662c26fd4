"""A model's fix guide, as Markdown."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping

from opcov.backends.registry import describe
from opcov.records.run import Blocker, Latent, ModelRow
from opcov.reports import fix_instructions, layer_plot, status_sentences
from opcov.reports.markdown import block, bullets, code, listed, prose
from opcov.reports.run_layout import Defect, Layout


def guide(layout: Layout, model: str) -> str:
    trace, rows = layout.traces[model], layout.models[model]
    opening = status_sentences.opening(layout, model).items()
    parts = [
        f"# {code(model)}",
        bullets(f"**{question}** {answer}" for question, answer in opening),
        "## Status",
        bullets(
            _per_view(rows, lambda row: [f"**{row.status}**. {status_sentences.grounds(row)}"])
        ),
    ]
    if trace.notes:
        parts.append(f"About this trace: {code('; '.join(trace.notes))}")
    if obstacle := trace.obstacle:
        parts.append(f"Not traced ({obstacle.cause}). The way out: {code(obstacle.way_out)}")
    if blockers := layout.blockers(model):
        parts.append("## Blockers")
    for number, (key, modes) in enumerate(blockers.items(), start=1):
        parts += _blocker(layout, model, number, layout.defects[key], modes)
    if plotted := [row for row in rows if row.layers]:
        parts.append("## Error by layer")
    for row in plotted:
        parts += [f"### {code(row.backend)} in {code(row.mode)}", layer_plot.caption(row.layers)]
        parts.append(block(layer_plot.plot(row.layers), "text"))
    if slow := bullets(_per_view(rows, status_sentences.slowdowns)):
        parts += ["## Right, but slow", slow]
    if unchecked := bullets(_per_view(rows, lambda row: map(code, row.unchecked))):
        parts += ["## Not checked", unchecked]
    if latent := {k: v for k, v in layout.latent.get(model, {}).items() if k not in blockers}:
        about = "These cannot reach the model's results, or only calls like its own meet them."
        parts += ["## Latent faults", about]
    for key, found in latent.items():
        parts += _latent(layout, layout.defects[key], found)
    return "\n\n".join(parts) + "\n"


def _per_view(rows: list[ModelRow], lines: Callable[[ModelRow], Iterable[str]]) -> Iterator[str]:
    """Each line once for a backend, with the modes of which it is true."""
    modes = defaultdict(list)
    for row in rows:
        for line in lines(row):
            modes[row.backend, line].append(row.mode)
    return (f"{code(backend)} in {listed(own)}: {line}" for (backend, line), own in modes.items())


def _heading(defect: Defect, fault: Blocker | Latent) -> str:
    severity = f"**{fault.severity}**" if fault.verdict == "wrong" else fault.severity
    return f"{code(fault.op)} on {code(defect.backend)}: {severity}"


def _blocker(
    layout: Layout, model: str, number: int, defect: Defect, modes: Mapping[str, Blocker]
) -> Iterator[str]:
    blocker = next(iter(modes.values()))
    facts = [f"**Modes:** {listed(modes)}", f"**What is wrong:** {code(blocker.detail)}"]
    facts += [f"**The model calls** {line}" for line in status_sentences.calls(modes.values())]
    explanation = layout.explanation(defect.backend, blocker)
    if explanation and explanation.triggers:
        triggers = "".join(f"\n  - {prose(trigger)}" for trigger in explanation.triggers)
        facts.append(f"**Triggered by:**{triggers}")
    others = listed(name for name in defect.models if name != model)
    facts.append(f"**It also blocks:** {others or 'no other model in this run'}")
    cases = {case for each in modes.values() for case in each.cases}
    for other, seen in layout.elsewhere(defect.backend, cases).items():
        facts.append(f"**On {code(other)}** these calls are: {', '.join(seen)}")
    yield f"### {number}. {_heading(defect, blocker)}"
    yield bullets(facts)
    if blocker.kind == "program":
        place = f" at {code(blocker.source)}" if blocker.source else ""
        advice = prose(blocker.advice or "")
        yield "#### Fix"
        yield f"No one call explains this, so change the model{place}. {advice}"
    else:
        yield from _fix_and_repro(layout, defect, blocker)


def _latent(layout: Layout, defect: Defect, rows: list[Latent]) -> Iterator[str]:
    probes = dict.fromkeys(str(found.probe) for row in rows for found in row.probes)
    yield f"### {_heading(defect, rows[0])}"
    yield bullets(
        (
            f"**Modes:** {listed(row.mode for row in rows)}",
            f"**What is wrong:** {code(rows[0].detail)}",
            f"**With:** {listed(probes)}",
        )
    )
    yield from _fix_and_repro(layout, defect, rows[0])


def _fix_and_repro(layout: Layout, defect: Defect, fault: Blocker | Latent) -> Iterator[str]:
    found = layout.explanation(defect.backend, fault)
    yield "#### Fix"
    yield from fix_instructions.where_to_edit(defect)
    yield from fix_instructions.known_cures(defect.remedy)
    if defect.is_patchable and found and found.test:
        what = "the fix, once it passes the gate, and" if defect.remedy.fix else ""
        command = code(fix_instructions.fix_command(layout, defect))
        yield " ".join(filter(None, (command, "prints a patch with", what, "a regression test.")))
        if describe(defect.backend).is_python:
            check = code(fix_instructions.check_command(layout, defect))
            yield (
                f"If you write the fix yourself, run {check} in the checkout. "
                "It exits 0 once the failing calls pass, and the gate does too."
            )
    yield "#### Repro"
    text = fix_instructions.about_the_repro(defect, found, bool(fault.cases))
    if found and found.repro:
        file = layout.repros[defect.backend, defect.id, found.case]
        yield f"[{code(file)}](../{file}): {text}"
        yield block(found.repro)
    else:
        yield text
