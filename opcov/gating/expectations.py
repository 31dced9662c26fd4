"""Reading from a baseline what each model's cases should give."""

from collections import defaultdict
from collections.abc import Mapping

from opcov.formats.baseline import Baseline
from opcov.gating.changes import OK, Expected, by_id, by_op, by_outline
from opcov.records.modes import recording_of
from opcov.records.traces import Recording
from opcov.records.verdicts import State


class Expectations:
    def __init__(self, baseline: Baseline) -> None:
        self._baseline = baseline
        # By backend, mode and model: the known cases with their ops and states.
        self._known: dict[tuple[str, str, str], dict[str, tuple[str, State]]] = defaultdict(dict)
        for (backend, mode, case), entry in baseline.entries.items():
            for model in entry.models:
                self._known[backend, mode, model][case] = (entry.op, entry.state)

    def of(
        self,
        where: tuple[str, str, str],
        pinned: Recording | None,
        is_same: bool,
        ops: set[str] | None,
    ) -> Expected:
        """`pinned` is the recording behind the baseline, where it is at hand.

        `ops` limits a comparison by op to those that the run is about.
        """
        known = self._known.get(where, {})
        states: dict[str, set[State]] = defaultdict(set)
        states |= {case: {state} for case, (_, state) in known.items()}
        if pinned is not None:
            key = by_id if is_same else by_outline
            calls = {}
            for case in (use.case for use in pinned.uses):
                states[key(case)].add(known.get(case.id, ("", OK))[1])
                calls[key(case)] = "" if is_same else case.summary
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
        return Expected(by_op, dict(states), {op: op for op in called})
