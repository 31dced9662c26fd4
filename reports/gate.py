"""A gate's result, consequences first: as text, Markdown, JSON, JUnit XML and annotations."""

import json
import shlex
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from xml.etree import ElementTree

from opcov.errors import printable, some
from opcov.gate.by_diff.affected_ops import SHARED_CODE
from opcov.gate.result import Difference, Gap, GateResult, Tested
from opcov.reports.gate_output import Mark, Output
from opcov.reports.guides import block, code
from opcov.reports.markdown import counted

FORMAT = 1
Quote = Callable[[str], str]
_TITLES = {
    "wrong": "now gives wrong results",
    "error": "now raises",
    "missing": "now has no lowering",
    "crash": "now crashes",
    "timeout": "now hangs",
    "imprecise": "is now less precise",
    "fallback": "now falls back to the CPU",
    "host": "now computes on the host",
    "pytorch": "now calls PyTorch for the answer",
    "grows": "now has a program that grows with its input",
    "slower": "is now many times slower",
    "unchecked": "is no longer checked",
    "vanished": "has vanished",
    "fixed": "now passes its known failures",
}
_HOW = {"compiled": " when compiled", "gradient": " when differentiated"}
_ANSWERS = {"passed": "passes", "failed": "fails", "inconclusive": "is inconclusive"}
# A job summary or a pull request's comment has a size limit. JUnit and JSON hold everything.
_SHOWN, _NAMED = 30, 3


def output_of(result: GateResult, out: Path) -> Output:
    marks = [Mark(d.source, _heading(d, str), "\n".join(_lines(d, str))) for d in _failures(result)]
    marks += [
        Mark(
            gap.source,
            "Not tested",
            _gap(gap, str),
            result.untested_fails,
            gap.lines and gap.lines[1],
        )
        for gap in result.gaps
    ]
    scripts = {d.repro: d.script for d in result.regressions if d.repro and d.script}
    texts = (_as_text(result, out), _as_markdown(result), as_json(result, out))
    return Output(*texts, _as_junit(result), scripts, tuple(marks))


def update_text(result: GateResult, path: Path) -> str:
    lines = [f"Recorded {path}."]
    if consequences := "; ".join(_consequences(result, str)):
        lines.append(f"Against the earlier baseline, this change {consequences}.")
    return "\n".join(map(printable, [*lines, *result.notes]))


def in_brief(result: GateResult) -> str:
    """Why it did not pass, on one line."""
    first = [f"{d.call}: {d.detail or _heading(d, str)}" for d in result.regressions]
    return " ".join((_headline(result, str), *(*first, *(_gap(g, str) for g in result.gaps))[:1]))


def _failures(result: GateResult) -> list[Difference]:
    return [*result.regressions, *(each for each in result.outdated if each.change != "fixed")]


def _listed(names: Sequence[str], quote: Quote, most: int = _NAMED) -> str:
    names = list(dict.fromkeys(names))
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(quote, names[:most])) + more


def _consequences(result: GateResult, quote: Quote) -> Iterator[str]:
    if found := result.regressions:
        models = [model for each in found for model in each.models]
        through = f", and with it {some(models, quote)}" if models else ""
        yield f"breaks {_listed([each.op for each in found], quote)}{through}"
    if changed := [each.op for each in result.outdated if each.change == "changed"]:
        yield f"alters a known failure of {_listed(changed, quote)}"
    if result.fixes:
        freed = f", unblocks {counted(len(result.unblocked), 'model')}" * bool(result.unblocked)
        yield f"fixes {_listed([fix.op for fix in result.fixes], quote)}{freed}"


def _headline(result: GateResult, quote: Quote) -> str:
    said = "; ".join(_consequences(result, quote))
    if result.outdated and not (_failures(result) or result.gaps):
        return f"Good news: this change {said}. Record that with: {quote(result.refresh or '')}"
    parts = [f"this change {said}"] * bool(said)
    if result.gaps and not result.regressions:
        kinds = [gap.kind for gap in result.gaps]
        places = f"no case executed {counted(kinds.count('statement'), 'changed place')}"
        reasons = {
            "budget": "--budget cut it short",
            "statement": places,
            "op": f"no case judged {counted(kinds.count('op'), 'op')}",
            "unmade": "some cases could not be made",
            "unrun": "some cases could not be run",
            "unbuilt": "it takes a new build to test",
        }
        parts += [text for kind, text in reasons.items() if kind in kinds]
    return f"The gate {_ANSWERS[result.answer]}: {'; '.join(parts) or 'nothing is worse'}."


def _heading(found: Difference, quote: Quote) -> str:
    title = "fails in another way" if found.change == "changed" else _TITLES[found.kind]
    return f"{quote(found.op)} {title}{_HOW.get(found.how, '')}"


def _lines(found: Difference, quote: Quote) -> Iterator[str]:
    if found.source:
        yield f"At {quote(found.source)}"
    if found.call:
        yield quote(found.call) + f", and {counted(found.cases - 1, 'more case')}" * (
            found.cases > 1
        )
    if found.change in ("host", "pytorch"):
        yield "Its result is right, but the device does not compute it."
    elif found.change in ("grows", "slower"):
        yield quote(found.detail)
    else:
        yield quote(": ".join(filter(None, (f"{found.before} -> {found.kind}", found.detail))))
    if found.models:
        yield f"In calls of {some(found.models, quote)}, on {quote(found.backend)}"
    elif found.users:
        yield f"Called by {some(found.users, quote)}"


def _gap(gap: Gap, quote: Quote) -> str:
    subject, why = quote(gap.subject), f": {quote(gap.detail.rstrip('.'))}" * bool(gap.detail)
    if gap.lines:
        first, last = gap.lines
        return f"No case executed {quote(f'{gap.source}' + f'-{last}' * (last > first))}."
    cases = counted(gap.cases, "case") if gap.cases else "cases"
    return {
        "op": f"No case judged {subject}{why}.",
        "budget": f"--budget left out {'about ' * bool(gap.cases)}{cases} of {subject}.",
        "unmade": f"Cases of {subject} could not be made{why}.",
        "unrun": f"{cases.capitalize()} of {subject} could not be run{why}.",
        "unbuilt": f"The change to {subject} was not tested{why}.",
    }[gap.kind]


def _scope(tested: Tested, quote: Quote) -> str:
    ops = [op for op in tested.ops if op != SHARED_CODE]
    reached = [SHARED_CODE] * (SHARED_CODE in tested.ops) + [_listed(ops, quote)] * bool(ops)
    if tested.models:
        counts = f"{counted(tested.cases, 'case')}, of which {tested.cached:,} came from the cache"
        return f"{quote(tested.backend)} against {tested.expected}: {counts}."
    counts = f"{counted(tested.cases, 'case')}, of which {tested.run:,} had to be run"
    modules = f", and {tested.modules} small modules and scripts" * bool(tested.modules)
    what = " and ".join(reached) or "no lowering"
    return f"Against {quote(tested.expected)}, the change reaches {what}. {counts}{modules}."


def _rest(result: GateResult, quote: Quote) -> Iterator[str]:
    yield from (_gap(gap, quote) for gap in result.gaps[:_SHOWN])
    if len(result.gaps) > _SHOWN:
        yield f"{len(result.gaps) - _SHOWN} more things were not tested. They are in gate.json."
    if any(gap.lines for gap in result.gaps):
        yield f"Mark code that no call can reach with {quote('# pragma: no cover')}."
    for fix in result.fixes[:_SHOWN]:
        models = f", among them calls of {some(fix.models, quote)}" if fix.models else ""
        yield f"Fixed: {quote(fix.op)} in {counted(fix.cases, 'case')}{models}."
    if result.unblocked:
        yield f"Unblocked, in one mode or more: {_listed(result.unblocked, quote)}."
    for each in result.flaky[:_SHOWN]:
        yield f"{quote(each.op)} is flaky: {quote(each.call)} was as expected in a fresh worker."
    if result.refresh and _failures(result):
        yield f"If this is intended, accept it in the baseline with: {quote(result.refresh)}"
    elif result.refresh and result.outdated:
        yield "Nothing is worse. The exit status is 1 until the baseline is updated."
    elif result.refresh and result.fixes:
        yield f"Some known failures are gone. Record that with: {quote(result.refresh)}"
    yield from map(quote, result.notes)
    yield from (_scope(tested, quote) for tested in result.tested)


def _as_text(result: GateResult, out: Path) -> str:
    lines = [_headline(result, str)]
    for each in _failures(result):
        lines += ["", _heading(each, str), *(f"  {line}" for line in _lines(each, str))]
        if each.repro:
            lines.append(f"  Repro: {shlex.join([each.python, str(out / each.repro)])}")
    return "\n".join(map(printable, [*lines, "", *_rest(result, str)]))


def _as_markdown(result: GateResult) -> str:
    parts, failures = [f"**{_headline(result, code)}**"], _failures(result)
    for each in failures[:_SHOWN]:
        parts.append(f"### {_heading(each, code)}")
        parts.append("\n".join(f"- {line}" for line in _lines(each, code)))
        if each.script:
            parts += ["<details><summary>Repro</summary>", block(each.script), "</details>"]
    if len(failures) > _SHOWN:
        parts.append(f"{len(failures) - _SHOWN} more are in the log.")
    return "\n\n".join([*parts, *_rest(result, code)]) + "\n"


def as_json(result: GateResult, out: Path, summary: str | None = None) -> str:
    def row(found: Difference) -> dict[str, object]:
        return {key: v for key, v in vars(found).items() if key not in ("uses", "script", "python")}

    gaps = result.gaps
    document = {
        "format": FORMAT,
        "passed": result.answer == "passed",
        "result": result.answer,
        "summary": summary or _headline(result, str),
        "regressions": list(map(row, _failures(result))),
        "untested": [{"source": g.source, "last_line": g.lines[1]} for g in gaps if g.lines],
        "unreached": [gap.subject for gap in gaps if gap.kind == "op"],
        "left_out": sum(gap.cases for gap in gaps if gap.kind == "budget"),
        "not_shown": [{**vars(gap), "text": _gap(gap, str)} for gap in gaps],
        "fixes": list(map(row, result.fixes)),
        "unblocked": result.unblocked,
        "flaky": list(map(row, result.flaky)),
        "base": result.base,
        "ops": [op for tested in result.tested for op in tested.ops],
        "cases": sum(tested.cases for tested in result.tested),
        "notes": result.notes,
        "out": str(out),
    }
    return json.dumps(document, indent=1)


def _as_junit(result: GateResult) -> bytes:
    """A test for each op or model that was tested. What was not shown is an error, not a skip."""
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", name="opcov gate")
    failures = [*result.regressions, *result.outdated]
    tests: dict[tuple[str, str], list[Difference]] = {}
    for tested in result.tested:
        own = [each for each in failures if each.backend == tested.backend]
        tests |= {(tested.backend, op): [d for d in own if d.op == op] for op in tested.ops}
        for model, mode in tested.models:
            tests[f"{tested.backend}.{mode}", model] = [d for d in own if (model, mode) in d.uses]
    placed = {id(each) for found in tests.values() for each in found}
    for each in (each for each in failures if id(each) not in placed):
        tests.setdefault((each.backend, each.op), []).append(each)
    for (group, name), found in tests.items():
        test = ElementTree.SubElement(
            suite, "testcase", classname=printable(group), name=printable(name)
        )
        if found:
            message = printable("; ".join(_heading(each, str) for each in found))
            lines = [printable(line) for each in found for line in _lines(each, str)]
            lines += filter(None, (each.script for each in found))
            ElementTree.SubElement(test, "failure", message=message).text = "\n".join(lines)
    test = ElementTree.SubElement(suite, "testcase", classname="opcov", name="all was tested")
    if result.gaps:
        lines = [printable(_gap(gap, str)) for gap in result.gaps]
        ElementTree.SubElement(test, "error", message=lines[0]).text = "\n".join(lines)
    suite.set("tests", str(len(suite)))
    suite.set("failures", str(len(suite.findall("testcase/failure"))))
    suite.set("errors", str(len(suite.findall("testcase/error"))))
    summary = map(printable, (_headline(result, str), *_rest(result, str)))
    ElementTree.SubElement(suite, "system-out").text = "\n".join(summary)
    ElementTree.indent(root)
    return ElementTree.tostring(root, "utf-8", xml_declaration=True) + b"\n"
