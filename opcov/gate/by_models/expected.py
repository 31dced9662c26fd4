"""Pairing each of a model's calls with what a baseline says of it."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from opcov.formats.baseline import Baseline
from opcov.gate.group_findings import call_of
from opcov.gate.policy import Comparison
from opcov.records.cases import Case
from opcov.records.modes import recording_of
from opcov.records.traces import Recording
from opcov.records.verdicts import FAILURES, Cause, Lowering, State, Verdict

OK = State()
# A backend, a mode and a model.
Where = tuple[str, str, str]


@dataclass(frozen=True)
class Expected:
    """What a baseline says of one model on one backend in one mode."""

    # Under what name a case is looked up. Traces that differ cannot be compared by id.
    key: Callable[[Case], str]
    states: Mapping[str, set[State]]
    # For each key that must still be there, its op and how to name it.
    calls: Mapping[str, tuple[str, str]]
    gaps: tuple[str, ...] | None = None

    def pairs(
        self, user: tuple[str, str], cases: Iterable[Case], verdicts: Mapping[str, Verdict]
    ) -> Iterator[Comparison]:
        """Those that are not as expected. A case without a verdict says nothing."""
        groups = defaultdict(list)
        for case in cases:
            groups[case.baseline_id if case.probe else self.key(case)].append(case)
        for key, (op, call) in self.calls.items():
            if key not in groups:
                yield Comparison(op, call, None, _as_verdict(max(self.states[key])), None, (user,))
        for key, members in groups.items():
            known = self.states.get(key, {OK} if members[0].probe else set())
            found = {case.id: verdicts[case.id].state for case in members if case.id in verdicts}
            gone = known - {OK, *found.values()} if len(found) == len(members) else set()
            before = _as_verdict(max(gone, default=OK)) if known else None
            unexpected = [case for case in members if found.get(case.id, OK) not in (OK, *known)]
            for case in unexpected or (members[:1] if gone else []):
                yield paired(case, before, verdicts[case.id] if unexpected else Verdict("ok"), user)


def paired(case: Case, before: Verdict | None, after: Verdict, user: tuple[str, str]) -> Comparison:
    """It goes to the op that has come to be at fault, or has ceased to be."""
    old, new = (verdict.state.causes if verdict else () for verdict in (before, after))
    ops = (*(op for op in new if op not in old), *(op for op in old if op not in new), *new)
    op = ops[0].partition("(")[0] if ops else case.call.op
    source = next((c.lowering.source for c in after.causes if c.lowering.op == op), None)
    found = Comparison(op, call_of(case), case, before, after, (user,), source)
    # No baseline says where a lowering computes, so that is known to be new only of a new one.
    if before and before.outcome == "missing" and after.outcome not in FAILURES:
        found.host = "host" if any(each.kind == "host_compute" for each in after.slow) else None
    return found


def _as_verdict(state: State) -> Verdict:
    causes = (Cause(Lowering(op, op), state.outcome, "") for op in state.causes)
    return Verdict(state.outcome, causes=tuple(causes))


class Expectations:
    def __init__(self, baseline: Baseline) -> None:
        self._baseline = baseline
        # The known cases, with their ops and states.
        self._known: dict[Where, dict[str, tuple[str, State]]] = defaultdict(dict)
        for (backend, mode, case), entry in baseline.entries.items():
            for model in entry.models:
                self._known[backend, mode, model][case] = (entry.op, entry.state)

    def of(
        self, where: Where, pinned: Recording | None, is_same: bool, ops: set[str] | None
    ) -> Expected:
        """`pinned` is the recording behind the baseline, where it is at hand.

        `ops` limits a comparison by op to those that the run is about.
        """
        known = self._known.get(where, {})
        states: dict[str, set[State]] = defaultdict(set)
        states |= {case: {state} for case, (_, state) in known.items()}
        if pinned is not None:
            key = _by_id if is_same else _by_outline
            calls = {}
            for case in (use.case for use in pinned.uses):
                states[key(case)].add(known.get(case.baseline_id, ("", OK))[1])
                calls[key(case)] = (case.call.op, "" if is_same else case.summary)
            return Expected(key, dict(states), calls, pinned.gaps)
        pin = self._baseline.models.get(where[2])
        listed: Mapping[str, tuple[str, ...]] = pin.calls if pin else {}
        called = [
            op
            for op in listed.get(recording_of(where[2], where[1]), ())
            if ops is None or op in ops
        ]
        states |= {op: {OK} for op in called}
        for op, state in known.values():
            states[op].add(state)
        return Expected(_by_op, dict(states), {op: (op, op) for op in called})


def _by_id(case: Case) -> str:
    return case.baseline_id


def _by_op(case: Case) -> str:
    return case.call.op


def _by_outline(case: Case) -> str:
    """The case less its values, and less what only says how the model goes on."""
    specs = (
        replace(t, data=None, data_shape=(), sketch=None, seed=0, whole=False) for t in case.tensors
    )
    return replace(case, call=replace(case.call, unread=()), tensors=tuple(specs)).id
