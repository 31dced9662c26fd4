"""Which of the fixes in one patch kept it from passing the gate."""

import re
from collections.abc import Iterator, Mapping

from opcov.fixing.searching import Attempt
from opcov.gate.result import GateResult
from opcov.records.guidance import Candidate
from opcov.records.op_stems import stem
from opcov.reports import gate as gate_report

_DEFINITION = re.compile(r"\s*(def \w+\()")


def at_fault(attempt: Attempt, result: GateResult) -> dict[str, str]:
    """By blocker id, why its fix is to be left out. All are, if none can be singled out."""
    found: dict[str, str] = {}
    for op, source, part in _findings(result):
        writers, about = _writers_of(attempt, source), _about(attempt.candidates, op)
        # A helper that several fixes share may be at fault for one op alone.
        keys = [key for key in writers if key in about] or writers or about
        found = dict.fromkeys(keys, gate_report.in_brief(part)) | found
    return found or dict.fromkeys(attempt.candidates, gate_report.in_brief(result))


def _findings(result: GateResult) -> Iterator[tuple[str, str | None, GateResult]]:
    yield from ((each.op, each.source, GateResult([each])) for each in result.regressions)
    yield from ((gap.subject, gap.source, GateResult(gaps=[gap])) for gap in result.gaps)


def _writers_of(attempt: Attempt, source: str | None) -> list[str]:
    """The fixes that add this line. If several add one like it, its function tells them apart."""
    if source is None:
        return []
    file, _, number = source.rpartition(":")
    lines, at = attempt.change.after.get(file, b"").decode().splitlines(), int(number) - 1
    diffs = {key: each.fix.diff for key, each in attempt.candidates.items()}
    writers = [key for key, diff in diffs.items() if lines[at:] and f"\n+{lines[at]}\n" in diff]
    near = lines[at:] if lines[at:] and lines[at].startswith("@") else lines[at::-1]
    head = next((found[1] for line in near if (found := _DEFINITION.match(line))), "")
    return [key for key in writers if head in diffs[key]] or writers


def _about(candidates: Mapping[str, Candidate], op: str) -> list[str]:
    def stems(candidate: Candidate) -> set[str]:
        targets = [edit.target for edit in candidate.edits]
        names = (n for t in targets for own in (t.overloads, t.keys, *t.shipped) for n in own)
        return set(map(stem, names))

    # A fix may bring another op's lowering with it, as digamma's does polygamma's.
    registers = re.compile(rf"^\+.*\bops\.{re.escape(op)}\b", re.MULTILINE).search
    return [k for k, c in candidates.items() if stem(op) in stems(c) or registers(c.fix.diff)]
