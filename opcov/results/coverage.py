"""For each op, how a backend provides it, beside what running it has shown."""

from collections import Counter
from collections.abc import Iterator, Sequence

from opcov.checking.checker import BackendChecker
from opcov.records.coverage import Coverage, OpCoverage
from opcov.records.op_names import without_overload
from opcov.records.run import Place
from opcov.records.traces import Trace, Use
from opcov.records.verdicts import Verdict


def coverage(checker: BackendChecker, traces: Sequence[Trace]) -> Coverage:
    uses = {u.case.id: u for trace in traces for found in trace.modes.values() for u in found.uses}
    verdicts = checker.verdicts(use.case for use in uses.values())
    reports_lowerings = any(verdict.lowerings for verdict in verdicts.values())
    right, failing, called = Counter[str](), Counter[str](), set[str]()
    for case, verdict in verdicts.items():
        ran = set(_ops_run(uses[case], verdict, reports_lowerings))
        blamed = {cause.lowering.op for cause in verdict.causes}
        called |= ran | blamed
        if verdict.causes:
            failing.update(blamed | set(uses[case].ops[:1]))
        elif verdict.outcome != "unchecked":
            right.update(ran)
    table = checker.table(called)
    rows = [
        OpCoverage(
            op,
            op in table.core,
            op in called,
            support,
            "fails" if failing[op] else "right" if right[op] else "never run",
            right[op],
            failing[op],
        )
        for op, support in sorted(table.support.items())
    ]
    reached = {lowering.id for verdict in verdicts.values() for lowering in verdict.lowerings}
    reached |= {cause.lowering.id for verdict in verdicts.values() for cause in verdict.causes}
    reached |= {name.removesuffix("_symint") for name in reached}
    lowerings = {lowering.id: lowering for lowering in reversed(table.lowerings)}
    unreached = [low for name, low in sorted(lowerings.items()) if name not in reached]
    checker.rest()
    places = [Place(low.op, low.source) for low in unreached]
    return Coverage(checker.describe().name, rows, len(lowerings), places)


def _ops_run(use: Use, verdict: Verdict, reports_lowerings: bool) -> Iterator[str]:
    """What the CPU dispatches to counts only where the backend does not say what it ran."""
    yield from (use.ops[:1] if reports_lowerings else use.ops) or (
        without_overload(use.case.call.op),
    )
    yield from (lowering.op for lowering in verdict.lowerings)
    yield from verdict.fallbacks
