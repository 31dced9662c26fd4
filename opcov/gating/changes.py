"""What differs between the verdicts that were expected and those that were found."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal

from opcov.records.cases import Case
from opcov.records.verdicts import FAILURES, State, Verdict

OK = State()
Kind = Literal[
    "broken", "new", "changed", "degraded", "unchecked", "vanished", "stale", "better", "flaky"
]
# The kinds that fail a gate whatever its options.
REGRESSIONS: tuple[Kind, ...] = ("broken", "new", "changed", "degraded", "unchecked", "vanished")


@dataclass(frozen=True)
class Change:
    kind: Kind
    backend: str
    mode: str
    model: str
    # The call, or nothing when the change is to the whole model.
    call: str = ""
    before: State | None = None
    after: State | None = None
    case: Case | None = None
    detail: str = ""


@dataclass(frozen=True)
class Expected:
    """What a baseline says of one model on one backend in one mode."""

    # Under what name a case is looked up. Traces that differ cannot be compared by id.
    key: Callable[[Case], str]
    states: Mapping[str, set[State]]
    # How to name each key that must still be there.
    calls: Mapping[str, str]
    gaps: tuple[str, ...] | None = None

    @property
    def was_blocked(self) -> bool:
        known = (state for key in self.calls for state in self.states[key])
        return any(state.outcome in FAILURES for state in known)


def by_id(case: Case) -> str:
    return case.id


def by_op(case: Case) -> str:
    return case.call.op


def by_outline(case: Case) -> str:
    """The case less its values, and less what only says how the model goes on."""
    specs = (
        replace(t, data=None, data_shape=(), sketch=None, seed=0, whole=False) for t in case.tensors
    )
    return replace(case, call=replace(case.call, unread=()), tensors=tuple(specs)).id


def compare(
    where: tuple[str, str, str],
    expected: Expected,
    cases: Iterable[Case],
    verdicts: Mapping[str, Verdict],
) -> Iterator[Change]:
    """`where` is the backend, the mode and the model."""
    groups = defaultdict(list)
    for case in cases:
        groups[case.id if case.probe else expected.key(case)].append(case)
    for key, call in expected.calls.items():
        if key not in groups:
            yield Change("vanished", *where, call, before=max(expected.states[key]))
    for key, members in groups.items():
        known = expected.states.get(key, {OK} if members[0].probe else set())
        found = {case.id: verdicts[case.id].state for case in members}
        gone = known - {OK, *found.values()}
        unexpected = [case for case in members if found[case.id] not in (OK, *known)]
        for case in unexpected or (members[:1] if gone else []):
            before = max(gone, default=OK) if known else None
            if kind := _kind(before, found[case.id] if unexpected else OK):
                detail = verdicts[case.id].detail
                call = case.summary + (f" with {case.probe}" if case.probe else "")
                yield Change(kind, *where, call, before, found[case.id], case, detail)


def _kind(before: State | None, after: State) -> Kind | None:
    fails = after.outcome in FAILURES
    if before is None:
        return "new" if fails else None
    if after.outcome == "unchecked":
        return "unchecked"
    if before.outcome in FAILURES:
        return "changed" if fails else "stale"
    if fails:
        return "broken"
    if after == OK or before.outcome == "unchecked":
        # Precision varies with the machine, so only a fallback that has gone makes an entry stale.
        return "stale" if before.outcome == "fallback" else "better"
    return "degraded"
