"""The models of a gate, and one build's verdicts on their calls."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from opcov.checking import selection
from opcov.checking.checker import BackendChecker, cases_of
from opcov.formats.baseline import PLATFORM, Baseline, Entry, Key
from opcov.gate.by_models import pinned_traces
from opcov.records.cases import Case
from opcov.records.options import Scope
from opcov.records.traces import Recording, Trace, Use
from opcov.records.verdicts import Verdict

# The cases between two looks at the clock.
_STEP = 100


class Models:
    """The models as they are now and as the baseline pinned them, cut down to the run's cases."""

    def __init__(
        self,
        current: Sequence[Trace],
        pinned: Mapping[str, Trace],
        baseline: Baseline,
        scope: Scope,
    ) -> None:
        self._scope = scope
        self.is_limited = bool(scope.ops)
        # A known failure is about the op that causes it, whatever the model called.
        self._blamed = {
            case
            for (_, _, case), entry in baseline.entries.items()
            if scope.ops
            and any(selection.matches(op.partition("(")[0], scope.ops) for op in entry.state.causes)
        }

        def is_pinned(trace: Trace) -> bool:
            pin = baseline.models.get(trace.model)
            return pin is not None and pinned_traces.is_pinned(trace, pin, scope.modes)

        self.same = {trace.model for trace in current if is_pinned(trace)}
        self.current = {trace.model: self._selected(trace) for trace in current}
        self.pinned = {model: self.current[model] for model in self.same} | {
            model: self._selected(trace)
            for model, trace in pinned.items()
            if model not in self.same and is_pinned(trace)
        }

    def _selected(self, trace: Trace) -> Trace:
        trace = selection.as_checked(trace, self._scope)
        if not self._scope.ops:
            return trace
        modes = {
            m: replace(r, uses=tuple(filter(self._wants, r.uses)), gaps=())
            for m, r in trace.modes.items()
        }
        return replace(trace, modes=modes)

    def _wants(self, use: Use) -> bool:
        return use.case.baseline_id in self._blamed or selection.reaches(use, self._scope.ops)


class Side:
    """One backend's verdicts on the models."""

    def __init__(self, checker: BackendChecker, models: Models, deadline: float) -> None:
        """The cases that were not begun by the deadline get no verdict."""
        self.checker = checker
        self.info = checker.describe()
        own = {"version": self.info.version, PLATFORM: self.info.platform}
        self.versions = own | self.info.libraries
        self.cases = cases_of(models.current.values())
        self._probes = checker.probes(self.cases.values())
        self.cases |= {case.id: case for found in self._probes.values() for case in found}
        self.verdicts: dict[str, Verdict] = {}
        waiting = list(self.cases.values())
        step = _STEP if deadline < math.inf else len(waiting)
        while waiting and time.time() < deadline:
            self.verdicts |= checker.verdicts(waiting[:step])
            del waiting[:step]
        self._models = models
        self.cache_note = checker.why_uncached()
        checker.rest()

    def cases_in(self, recording: Recording) -> Iterator[Case]:
        for use in recording.uses:
            yield use.case
            yield from self._probes.get(use.case.id, ())

    def entries(self, name: str) -> dict[Key, Entry]:
        users: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
        for model, trace in self._models.current.items():
            for mode, recording in trace.modes.items():
                for case in self.cases_in(recording):
                    if self.verdicts[case.id].outcome != "ok":
                        users[mode, case.id][model] = None
        return {
            (name, mode, self.cases[case].baseline_id): _entry(
                self.cases[case], self.verdicts[case], tuple(sorted(models))
            )
            for (mode, case), models in users.items()
        }

    def run_again(self, cases: Sequence[str]) -> dict[str, Verdict]:
        """Let a fresh worker's verdicts stand, and return the earlier ones that they contradict."""
        again = self.checker.afresh([self.cases[case] for case in cases], self.verdicts)
        unlike = {c: self.verdicts[c] for c in again if again[c].state != self.verdicts[c].state}
        self.verdicts |= {case: again[case] for case in unlike}
        return unlike


def _entry(case: Case, verdict: Verdict, models: tuple[str, ...]) -> Entry:
    shapes = case.summary.partition("(")[2].replace(" ", "")
    return Entry(verdict.state, case.call.op, f"({shapes}", models)
