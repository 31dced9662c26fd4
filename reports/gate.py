"""A gate's result, consequences first: as terminal text, Markdown and JUnit XML."""

import shlex
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

from opcov.errors import printable, some
from opcov.gating.changes import REGRESSIONS, Change
from opcov.gating.result import Result
from opcov.records.verdicts import State
from opcov.reports.gate_output import Mark, Output, as_json
from opcov.reports.guides import block, code

Quote = Callable[[str], str]
_TITLES = {
    "broken": "now fails",
    "new": "fails in a new case",
    "changed": "fails in another way",
    "degraded": "is worse",
    "unchecked": "is no longer checked",
    "vanished": "has vanished",
    "stale": "now passes its known failures",
    "better": "is better",
    "flaky": "is flaky",
}
# A job summary or a pull request's comment has a size limit. JUnit holds everything.
_GROUPS, _CALLS = 30, 3


@dataclass(frozen=True)
class _Group:
    """The changes of one kind that one op is behind."""

    kind: str
    backend: str
    op: str
    changes: list[Change]

    @property
    def models(self) -> list[str]:
        return list(dict.fromkeys(change.model for change in self.changes))


def listed(ops: Sequence[str], quote: Quote, most: int = _CALLS) -> str:
    ops = list(dict.fromkeys(ops))
    more = f" and {len(ops) - most} more" if len(ops) > most else ""
    return ", ".join(map(quote, ops[:most])) + more


def output_of(result: Result, out: Path) -> Output:
    rows, marks = [], []
    for group in _groups(result):
        source = result.sources.get((group.backend, group.op.partition("(")[0]))
        if group.kind in REGRESSIONS:
            after = group.changes[0].after
            kind = after.outcome if after else group.kind
            more = {"change": group.kind, "backend": group.backend, "models": group.models}
            rows.append({"op": group.op, "source": source, "kind": kind, **more})
            text = "\n".join(_lines(result, group, str))
            marks.append(Mark(source, f"{group.op} {_TITLES[group.kind]}", text))
    fixes = [{"op": g.op, "models": g.models} for g in _groups(result) if g.kind == "stale"]
    summary = _headline(result, str)
    data = as_json(not result.failed, rows, [], summary=summary, fixes=fixes, notes=result.notices)
    scripts = {file: found.repro for file, found in result.repros.values() if found.repro}
    texts = (as_text(result, out), as_markdown(result), data)
    return Output(*texts, as_junit(result), scripts, tuple(marks))


def _ops(change: Change) -> tuple[str, ...]:
    before, after = (state.causes if state else () for state in (change.before, change.after))
    causes = (
        tuple(op for op in after if op not in before)
        or tuple(op for op in before if op not in after)
        or after
    )
    own = change.case.call.op if change.case else change.call.partition("(")[0]
    return causes or (own or change.model,)


def _groups(result: Result) -> list[_Group]:
    found = defaultdict(list)
    for change in result.changes:
        for op in _ops(change):
            found[change.kind, change.backend, op].append(change)
    groups = [_Group(*key, changes) for key, changes in found.items()]
    return sorted(groups, key=lambda g: (list(_TITLES).index(g.kind), -len(g.models), g.op))


def _consequences(result: Result, quote: Quote) -> Iterator[str]:
    groups = _groups(result)
    failing = [group for group in groups if group.kind in ("broken", "new")]
    for group in failing[:_CALLS]:
        real = [c for c in group.changes if not (c.case and c.case.probe)]
        was_ready = [c.model for c in real if not result.blocked[c.backend, c.mode, c.model][0]]
        if was_ready:
            yield f"breaks {some(was_ready, quote)} through {quote(group.op)}"
        elif real:
            yield f"adds {quote(group.op)} to the blockers of {some(group.models, quote)}"
        else:
            yield f"adds a latent fault in {quote(group.op)}"
    if len(failing) > _CALLS:
        yield f"breaks {len(failing) - _CALLS} more ops"
    for kind, words in (
        ("changed", "changes a known failure of"),
        ("degraded", "falls back or loses precision in"),
        ("unchecked", "stops checking part of"),
        ("vanished", "loses calls of"),
    ):
        if models := [model for group in groups if group.kind == kind for model in group.models]:
            yield f"{words} {some(models, quote)}"
    fixed = {(c.backend, c.mode, c.model) for c in result.changes if c.kind == "stale"}
    ready = [k[2] for k, state in result.blocked.items() if k in fixed and state == (True, False)]
    if ops := [group.op for group in groups if group.kind == "stale"]:
        yield f"fixes {listed(ops, quote)}" + (f", unblocks {some(ready, quote)}" if ready else "")


def _is_good_news(result: Result) -> bool:
    """Whether all that stands between this build and a pass is a baseline that has yet to know."""
    return result.failed and not any(change.kind in REGRESSIONS for change in result.changes)


def _headline(result: Result, quote: Quote) -> str:
    consequences = "; ".join(_consequences(result, quote))
    if _is_good_news(result):
        return (
            f"Good news: this build {consequences}. Record that with: {quote(result.refresh or '')}"
        )
    verdict = "The gate fails" if result.failed else "The gate passes"
    return f"{verdict}: " + (f"this build {consequences}." if consequences else "nothing is worse.")


def _state(state: State | None) -> str:
    if state is None:
        return "absent"
    return state.outcome + (f" in {', '.join(state.causes)}" if state.causes else "")


def _transition(change: Change) -> str:
    if change.kind == "flaky":
        return f"{_state(change.after)} once, then as expected in a fresh worker"
    return f"{_state(change.before)} -> {_state(change.after)}" if change.call else change.kind


def _lines(result: Result, group: _Group, quote: Quote) -> Iterator[str]:
    modes = ", ".join(dict.fromkeys(change.mode for change in group.changes))
    yield f"In {some(group.models, quote)} ({modes})"
    if source := result.sources.get((group.backend, group.op.partition("(")[0])):
        yield f"At {quote(source)}"
    calls = list({change.call: change for change in group.changes}.values())
    for change in calls[:_CALLS]:
        detail = f": {quote(change.detail)}" if change.detail else ""
        yield f"{quote(change.call or change.model)}, {quote(_transition(change))}{detail}"
    if len(calls) > _CALLS:
        yield f"and {len(calls) - _CALLS} more calls"


def _repro(result: Result, group: _Group) -> tuple[str, str | None, str | None]:
    """The script's file, its text, and why there is none."""
    file, found = result.repros.get((group.backend, group.op.partition("(")[0]), ("", None))
    if found is None or group.kind not in ("broken", "new", "changed"):
        return "", None, None
    return file, found.repro, found.obstacle


def _footer(result: Result, quote: Quote) -> Iterator[str]:
    if _is_good_news(result):
        yield "Nothing is worse. The exit status is 1 until the baseline is updated."
    elif result.refresh and any(change.kind in ("stale", "better") for change in result.changes):
        yield f"Some known failures are gone. Record that with: {quote(result.refresh)}"
    elif result.refresh and result.failed:
        yield f"If this is intended, accept it with: {quote(result.refresh)}"
    if result.untraced:
        yield f"There is no trace of {some(result.untraced, quote)}."
    yield (
        f"{result.total:,} cases, of which {result.failing:,} fail and {result.unchecked:,} are "
        f"unchecked. {result.cached:,} came from the cache."
    )
    yield from map(quote, result.cache_notes)


def _backends(result: Result, quote: Quote) -> Iterator[str]:
    for info in result.backends:
        commit = f"commit {info.commit}" if info.commit else "no commit"
        yield f"{quote(f'{info.name} {info.version}')} in {quote(info.folder)} ({commit})"


def as_text(result: Result, out: Path) -> str:
    lines = [*result.notices, _headline(result, str), *_backends(result, str)]
    for group in _groups(result):
        lines += ["", f"{group.op} {_TITLES[group.kind]} on {group.backend}"]
        lines += [f"  {line}" for line in _lines(result, group, str)]
        file, script, obstacle = _repro(result, group)
        python = next(info.python for info in result.backends if info.name == group.backend)
        if script:
            lines.append(f"  Repro: {shlex.join([python, str(out / file)])}")
        elif obstacle:
            lines.append(f"  No repro: {obstacle}")
    return "\n".join(map(printable, [*lines, "", *_footer(result, str)]))


def update_text(result: Result, path: Path) -> str:
    lines = [*result.notices, *_backends(result, str), f"Recorded {path}."]
    if consequences := "; ".join(_consequences(result, str)):
        lines.append(f"Against the earlier baseline, this build {consequences}.")
    return "\n".join(map(printable, [*lines, *_footer(result, str)]))


def as_markdown(result: Result) -> str:
    parts = [f"> {code(notice)}" for notice in result.notices]
    parts += [f"**{_headline(result, code)}**", *_backends(result, code)]
    groups = _groups(result)
    for group in groups[:_GROUPS]:
        parts.append(f"### {code(group.op)} {_TITLES[group.kind]} on {code(group.backend)}")
        parts.append("\n".join(f"- {line}" for line in _lines(result, group, code)))
        _, script, obstacle = _repro(result, group)
        if script:
            parts += ["<details><summary>Repro</summary>", block(script), "</details>"]
        elif obstacle:
            parts.append(f"No repro: {code(obstacle)}")
    if len(groups) > _GROUPS:
        parts.append(f"{len(groups) - _GROUPS} more are in the log.")
    return "\n\n".join([*parts, *_footer(result, code)]) + "\n"


def as_junit(result: Result) -> bytes:
    """One test for each backend, mode and model."""
    by_test: dict[tuple[str, str, str], list[Change]] = {key: [] for key in result.blocked}
    for change in result.changes:
        by_test.setdefault((change.backend, change.mode, change.model), []).append(change)
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", name="opcov gate", errors="0")
    for (backend, mode, model), changes in by_test.items():
        names = {"classname": printable(f"{backend}.{mode}"), "name": printable(model)}
        test = ElementTree.SubElement(suite, "testcase", names)
        failing = [change for change in changes if result.fails(change)]
        if failing:
            titles = dict.fromkeys(f"{op} {_TITLES[c.kind]}" for c in failing for op in _ops(c))
            failure = ElementTree.SubElement(test, "failure", message=printable("; ".join(titles)))
            groups = (_Group(c.kind, backend, op, [c]) for c in failing for op in _ops(c))
            scripts = dict.fromkeys(filter(None, (_repro(result, group)[1] for group in groups)))
            failure.text = "\n".join([*map(_described, failing), *scripts])
        if others := [change for change in changes if not result.fails(change)]:
            ElementTree.SubElement(test, "system-out").text = "\n".join(map(_described, others))
    suite.set("tests", str(len(by_test)))
    suite.set("failures", str(len(suite.findall("testcase/failure"))))
    summary = [*result.notices, _headline(result, str), *_footer(result, str)]
    ElementTree.SubElement(suite, "system-out").text = "\n".join(map(printable, summary))
    ElementTree.indent(root)
    return ElementTree.tostring(root, "utf-8", xml_declaration=True) + b"\n"


def _described(change: Change) -> str:
    return printable(": ".join(filter(None, (change.call, _transition(change), change.detail))))
