"""The parts of a gate: the models, each backend's verdicts on them, and their comparison."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from opcov.checking import selection
from opcov.checking.checker import BackendChecker, cases_of
from opcov.formats.baseline import PLATFORM, Baseline, Entry, Key
from opcov.gating import pins
from opcov.gating.changes import OK, Change, compare
from opcov.gating.expectations import Expectations
from opcov.records.cases import Case
from opcov.records.options import Scope
from opcov.records.traces import Recording, Trace, Use
from opcov.records.verdicts import FAILURES, Verdict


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
        # A known failure is about the op that causes it, whatever the model called.
        self._blamed = {
            case
            for (_, _, case), entry in baseline.entries.items()
            if scope.ops
            and any(selection.matches(op.partition("(")[0], scope.ops) for op in entry.state.causes)
        }

        def is_pinned(trace: Trace) -> bool:
            pin = baseline.models.get(trace.model)
            return pin is not None and pins.is_pinned(trace, pin, scope.modes)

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
        return use.case.id in self._blamed or selection.reaches(use, self._scope.ops)


class Side:
    """One backend's verdicts on the models."""

    def __init__(self, checker: BackendChecker, models: Models) -> None:
        self.checker = checker
        self.info = checker.describe()
        own = {"version": self.info.version, PLATFORM: self.info.platform}
        self.versions = own | self.info.libraries
        self.cases = cases_of(models.current.values())
        self._probes = checker.probes(self.cases.values())
        self.cases |= {case.id: case for found in self._probes.values() for case in found}
        self.verdicts = checker.verdicts(self.cases.values())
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
            (name, mode, case): _entry(self.cases[case], self.verdicts[case], tuple(sorted(models)))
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


class Comparison:
    """One backend against a baseline."""

    def __init__(
        self, side: Side, name: str, models: Models, baseline: Baseline, scope: Scope
    ) -> None:
        self._side, self._name, self._models = side, name, models
        self._baseline, self._scope = baseline, scope
        self.blocked: dict[tuple[str, str, str], tuple[bool, bool]] = {}

    def changes(self) -> list[Change]:
        expectations, found = Expectations(self._baseline), list[Change]()
        for mode in self._scope.modes:
            for model in dict.fromkeys((*self._models.current, *self._baseline.models)):
                found += self._of_model(expectations, (self._name, mode, model))
        return found

    def _of_model(
        self, expectations: Expectations, where: tuple[str, str, str]
    ) -> Iterator[Change]:
        _, mode, model = where
        trace, old = self._models.current.get(model), self._models.pinned.get(model)
        recording = trace.modes[mode] if trace else Recording(error="it is not among the targets")
        ops = {use.case.call.op for use in recording.uses} if self._scope.ops else None
        expected = expectations.of(
            where, old.modes[mode] if old else None, model in self._models.same, ops
        )
        if recording.error:
            if expected.calls:
                yield Change("vanished", *where, detail=recording.error)
            return
        verdicts = self._side.verdicts
        is_blocked = any(verdicts[use.case.id].outcome in FAILURES for use in recording.uses)
        self.blocked[where] = (expected.was_blocked, is_blocked)
        yield from compare(where, expected, self._side.cases_in(recording), verdicts)
        for gap in recording.gaps if expected.gaps is not None else ():
            if gap not in (expected.gaps or ()):
                yield Change("unchecked", *where, detail=gap)


def changed_cases(changes: Sequence[Change]) -> list[str]:
    return list(dict.fromkeys(change.case.id for change in changes if change.case))


def flaky(
    first: Sequence[Change], last: Sequence[Change], unlike: Mapping[str, Verdict]
) -> Iterator[Change]:
    """The changes that a second run took back."""
    standing = set(changed_cases(last))
    for change in first:
        if change.case and change.case.id in unlike and change.case.id not in standing:
            yield replace(change, kind="flaky", before=change.before or OK)
