"""What the gate on a change found, consequences first: as text, Markdown, JUnit XML and JSON."""

import shlex
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

from opcov.errors import printable, some
from opcov.gating.findings import Findings, Regression, Untested
from opcov.reports.gate import Quote, listed
from opcov.reports.gate_output import Mark, Output, as_json
from opcov.reports.guides import block, code

_TITLES = {
    "wrong": "gives wrong results",
    "error": "raises",
    "missing": "has no lowering",
    "crash": "crashes",
    "timeout": "hangs",
    "imprecise": "is less precise",
    "fallback": "falls back to the CPU",
    "grows": "has a program that grows with its input",
    "slower": "is many times slower",
}
_HOW = {"compiled": " when compiled", "gradient": " when differentiated"}
_SHOWN = 30


def output_of(found: Findings, out: Path) -> Output:
    marks = [
        Mark(each.source, f"{each.op} now {_title(each)}", "\n".join(_lines(each, str)))
        for each in found.regressions
    ]
    text = "No case executed this."
    marks += [
        Mark(each.source, "Not tested", text, found.untested_fails, each.last)
        for each in found.untested
    ]
    scripts = {each.repro: each.script for each in found.regressions if each.repro and each.script}
    texts = (_as_text(found, out), _as_markdown(found), _as_json(found, out))
    return Output(*texts, _as_junit(found), scripts, tuple(marks))


def _title(regression: Regression) -> str:
    return _TITLES[regression.kind] + _HOW.get(regression.how, "")


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _headline(found: Findings, quote: Quote) -> str:
    parts = []
    if found.regressions:
        models = [model for each in found.regressions for model in each.models]
        through = f", and with it {some(models, quote)}" if models else ""
        parts.append(f"breaks {listed([each.op for each in found.regressions], quote)}{through}")
    if found.fixes:
        freed = f", unblocks {_count(len(found.unblocked), 'model')}" if found.unblocked else ""
        parts.append(f"fixes {listed([fix.op for fix in found.fixes], quote)}{freed}")
    if found.untested:
        parts.append(f"has {_count(len(found.untested), 'place')} that no case executed")
    elif found.unreached:
        parts.append(f"alters {_count(len(found.unreached), 'op')} that no case could judge")
    verdict = "The gate fails" if found.failed else "The gate passes"
    return f"{verdict}: " + (f"this change {'; '.join(parts)}." if parts else "nothing is worse.")


def _lines(regression: Regression, quote: Quote) -> Iterator[str]:
    if regression.source:
        yield f"At {quote(regression.source)}"
    yield quote(regression.call)
    if regression.kind in ("grows", "slower"):
        yield quote(regression.detail)
    else:
        yield quote(
            ": ".join(
                filter(None, (f"{regression.before} -> {regression.kind}", regression.detail))
            )
        )
    if regression.models:
        yield f"Breaks calls of {some(regression.models, quote)}"
    elif regression.users:
        yield f"Called by {some(regression.users, quote)}"


def _stretch(untested: Untested) -> str:
    return untested.source + (f"-{untested.last}" if untested.last > untested.first else "")


def _rest(found: Findings, quote: Quote) -> Iterator[str]:
    for fix in found.fixes[:_SHOWN]:
        models = f", among them calls of {some(fix.models, quote)}" if fix.models else ""
        yield f"Fixed: {quote(fix.op)} in {_count(fix.cases, 'case')}{models}."
    if found.unblocked:
        yield f"Unblocked, in one mode or more: {listed(found.unblocked, quote)}."
    for each in found.untested:
        yield f"No case executed {quote(_stretch(each))}."
    if found.unreached:
        yield f"No case could judge {listed(found.unreached, quote, _SHOWN)}."
    yield from map(quote, found.notes)
    if found.ops:
        yield (
            f"Against {quote(found.base)}, the change reaches {listed(found.ops, quote)}. "
            f"{_count(found.cases, 'case')}, of which {found.run:,} had to be run."
        )


def _as_text(found: Findings, out: Path) -> str:
    lines = [_headline(found, str)]
    for each in found.regressions:
        lines += ["", f"{each.op} now {_title(each)}", *(f"  {x}" for x in _lines(each, str))]
        if each.repro:
            lines.append(f"  Repro: {shlex.join([found.python, str(out / each.repro)])}")
    return "\n".join(map(printable, [*lines, "", *_rest(found, str)]))


def _as_markdown(found: Findings) -> str:
    parts = [f"**{_headline(found, code)}**"]
    for each in found.regressions[:_SHOWN]:
        parts.append(f"### {code(each.op)} now {_title(each)}")
        parts.append("\n".join(f"- {line}" for line in _lines(each, code)))
        if each.script:
            parts += ["<details><summary>Repro</summary>", block(each.script), "</details>"]
    if len(found.regressions) > _SHOWN:
        parts.append(f"{len(found.regressions) - _SHOWN} more are in the log.")
    return "\n\n".join([*parts, *_rest(found, code)]) + "\n"


def _as_json(found: Findings, out: Path) -> str:
    def without_script(regression: Regression) -> dict[str, object]:
        return {key: value for key, value in vars(regression).items() if key != "script"}

    return as_json(
        not found.failed,
        list(map(without_script, found.regressions)),
        [{"source": each.source, "last_line": each.last} for each in found.untested],
        summary=_headline(found, str),
        out=str(out),
        fixes=list(map(vars, found.fixes)),
        **{
            key: getattr(found, key)
            for key in ("unblocked", "base", "ops", "unreached", "cases", "left_out", "notes")
        },
    )


def _as_junit(found: Findings) -> bytes:
    """One test for each op, and one for the changed lines."""
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", name="opcov gate", errors="0")

    def test(name: str) -> ElementTree.Element:
        return ElementTree.SubElement(suite, "testcase", classname=found.backend, name=name)

    for op in dict.fromkeys((*found.ops, *(each.op for each in found.regressions))):
        own = test(printable(op))
        if failing := [each for each in found.regressions if each.op == op]:
            failure = ElementTree.SubElement(own, "failure", message=f"it now {_title(failing[0])}")
            lines = (printable(line) for each in failing for line in _lines(each, str))
            failure.text = "\n".join([*lines, *filter(None, (each.script for each in failing))])
        elif op in found.unreached:
            ElementTree.SubElement(own, "skipped", message="no case could judge it")
    own = test("changed lines")
    if missed := [*map(_stretch, found.untested), *found.unreached]:
        tag = "failure" if found.untested_fails else "skipped"
        ElementTree.SubElement(own, tag, message=printable(f"not tested: {', '.join(missed)}"))
    suite.set("tests", str(len(suite)))
    suite.set("failures", str(len(suite.findall("testcase/failure"))))
    summary = map(printable, (_headline(found, str), *_rest(found, str)))
    ElementTree.SubElement(suite, "system-out").text = "\n".join(summary)
    ElementTree.indent(root)
    return ElementTree.tostring(root, "utf-8", xml_declaration=True) + b"\n"
