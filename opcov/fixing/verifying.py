"""Offering a patch only once its cases, its tests and the gate all pass."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from opcov.backends.registry import describe
from opcov.cache.store import Store
from opcov.cache.verdicts import Cache
from opcov.checking.checker import BackendChecker
from opcov.checking.repros_and_fixes import Guidance, gather
from opcov.checking.started_backends import start_backends
from opcov.errors import OpcovError
from opcov.fixing.blockers_by_name import failing_cases, failing_ids, require_patchable
from opcov.fixing.gate_blame import at_fault
from opcov.fixing.line_endings import fitted
from opcov.fixing.searching import Attempt, Search, by_cause, first_uncured, to_cure
from opcov.gate.by_diff.checkout import read_tree
from opcov.gate.by_diff.run import ByDiff
from opcov.gate.by_diff.session import session
from opcov.gate.by_diff.unblocked_models import LastRun
from opcov.gate.result import GateResult
from opcov.records.cases import Case
from opcov.records.guidance import FixJob, ReproJob
from opcov.records.run import Explained
from opcov.records.verdicts import Lowering, Verdict
from opcov.reports import patches
from opcov.reports.patches import Offer
from opcov.reports.run_layout import Defect, Layout
from opcov.runtime.environments import BackendSpec, resolve_backend
from opcov.runtime.resources import Resources

# How many fixes of one blocker are put through the gate, which takes a minute or two for each.
_ATTEMPTS = 3
Cases = Mapping[str, Sequence[Case]]


@dataclass(frozen=True)
class Fixer:
    layout: Layout
    # The run's name for it.
    backend: str
    resources: Resources
    # Told of each step, in a sentence.
    tell: Callable[[str], None]

    def fix_one(self, defect: Defect) -> Offer:
        """With no verified fix, the offer is the blocker's failing test."""
        require_patchable(defect)
        if not describe(self.backend).patcher:
            return self._test_alone(self._explained_in_place(defect), {})
        is_unshown = self._shipped_for(defect) is not None
        stored: Cases = {defect.id: () if is_unshown else failing_cases(self.layout, defect)}
        with self._searching([defect], stored) as search:
            before = search.unpatched()
            cases = stored if is_unshown else _still_failing(stored, before.verdicts)
            if not cases:
                raise OpcovError(
                    f"{defect.first.op} no longer fails as it did in this run. Check again."
                )
            search.cases = {case.id: case for case in cases[defect.id]}
            (defect,) = self._explained(search, [defect], cases, before, with_remedies=True)
            attempt = before
            for _ in range(_ATTEMPTS):
                attempt = search.extended(attempt)
                if defect.id not in attempt.candidates:
                    break
                if not (reasons := self._objections(search, attempt, [defect], cases)):
                    return self._offer(search, attempt, [defect], cases)
                attempt = search.without(attempt, reasons)
            return self._test_alone(defect, search.refused)

    def fix_all(self) -> Offer:
        """One patch. A fix that keeps it from passing is left out, and the rest is gated again."""
        if not describe(self.backend).patcher:
            raise OpcovError(
                f"opcov writes no fixes for {self.backend}. `opcov fix OP` gives a blocker's test."
            )
        defects = [d for d in self.layout.defects.values() if d.backend == self.backend]
        defects, stored = [d for d in defects if d.is_patchable], dict[str, Sequence[Case]]()
        for defect in defects:
            # One whose cases are not at hand is named at the end, among those left unfixed.
            with contextlib.suppress(OpcovError):
                stored[defect.id] = failing_cases(self.layout, defect)
        with self._searching(defects, stored) as search:
            before = search.unpatched()
            cases = _still_failing(stored, before.verdicts)
            # Those that the backend has since fixed need no word.
            defects = [d for d in defects if d.id in cases or d.id not in stored]
            attempt = search.extended(before)
            # One test for each is enough here, and finding more would take minutes.
            first = {key: own[:1] for key, own in cases.items() if key in attempt.candidates}
            defects = self._explained(search, defects, first, before, with_remedies=False)
            while attempt.candidates:
                if not (reasons := self._objections(search, attempt, defects, cases)):
                    break
                attempt = search.without(attempt, reasons)
            return self._offer(search, attempt, defects, cases)

    def _objections(
        self, search: Search, attempt: Attempt, defects: Sequence[Defect], cases: Cases
    ) -> dict[str, str]:
        """By blocker id, why its fix is not verified. A gate that is inconclusive verifies none."""
        own = [defect for defect in defects if defect.id in attempt.candidates]
        uncured = {d.id: first_uncured(cases.get(d.id, ()), attempt.verdicts) for d in own}
        reasons = {key: f"With it, {why}" for key, why in uncured.items() if why}
        reasons = reasons or dict.fromkeys(
            self._failing_tests(search, attempt, own), "Its regression test does not pass."
        )
        if not reasons:
            summaries = dict.fromkeys(each.fix.summary for each in attempt.candidates.values())
            what = f"{len(summaries)} fixes" if len(summaries) > 1 else "this fix"
            self.tell(f"Putting {what} through the gate:")
            for summary in summaries:
                self.tell(f"  {summary}")
            first = LastRun({defect.first.op: list(cases.get(defect.id, ())) for defect in own})
            gate = ByDiff(search.session, attempt.change, repros=False, credits=False)
            gate = replace(gate, last_run=first, passed=search.passed)
            replace(gate, stops_early=len(summaries) == 1).compare(result := GateResult())
            reasons = {} if result.answer == "passed" else at_fault(attempt, result)
        for summary, why in {
            attempt.candidates[k].fix.summary: w for k, w in reasons.items()
        }.items():
            self.tell(f"Left out: {summary}. {why}")
        return reasons

    def _failing_tests(
        self, search: Search, attempt: Attempt, defects: Sequence[Defect]
    ) -> list[str]:
        jobs = [
            ReproJob(test.replace("unittest.main()", "unittest.main(argv=['test'])"), (d.id, ""))
            for d in defects
            if (test := patches.regression_test(self.layout, d))
        ]
        with search.build(attempt.change) as build:
            return [done.job.key[0] for done in build.run([job] for job in jobs) if done.result]

    def _offer(
        self, search: Search, attempt: Attempt, defects: Sequence[Defect], cases: Cases
    ) -> Offer:
        def is_cured(defect: Defect) -> bool:
            if cases.get(defect.id):
                return first_uncured(cases[defect.id], attempt.verdicts) is None
            return defect.id in attempt.candidates

        cured = tuple(filter(is_cured, defects))
        return Offer(
            cured,
            tuple(defect for defect in defects if defect not in cured),
            tuple(dict.fromkeys(each.fix.summary for each in attempt.candidates.values())),
            fitted(attempt.diff, search.tree),
            sum(len(cases.get(defect.id, ())) for defect in cured),
            dict(search.refused),
            is_verified=bool(attempt.diff),
        )

    def _test_alone(self, defect: Defect, refused: Mapping[str, str]) -> Offer:
        if patches.regression_test(self.layout, defect) is None:
            why = defect.example.obstacle if defect.example else "no call shows it"
            raise OpcovError(
                f"There is neither a fix nor a test for {defect.first.op}, because {why}. "
                "See the model's guide."
            )
        return Offer(unfixed=(defect,), refused=dict(refused))

    def _explained(
        self,
        search: Search,
        defects: Sequence[Defect],
        cases: Cases,
        before: Attempt,
        with_remedies: bool,
    ) -> list[Defect]:
        """With tests that are written afresh. No code in a stored run is ever run."""
        by_id = {case.id: case for own in cases.values() for case in own}
        with search.build(before.change) as build:
            terms = (before.verdicts, Cache(Store(), None), with_remedies)
            guidance = gather(build, "tests", by_id, *terms)
        return [_with_guidance(defect, guidance) for defect in defects]

    def _explained_in_place(self, defect: Defect) -> Defect:
        """For a backend that opcov cannot patch, a stored test is only printed."""
        if defect.explanations:
            return defect
        cases = {case.id: case for case in failing_cases(self.layout, defect)}
        with self._checker() as checker:
            return _with_guidance(defect, checker.guidance(cases, checker.verdicts(cases.values())))

    def _shipped_for(self, defect: Defect) -> FixJob | None:
        """What to try for a fault that only a running model met."""
        fault = defect.first
        cure = describe(self.backend).cure_of(None, fault.source)
        if cure is None or failing_ids(self.layout, defect):
            return None
        return FixJob((), (Lowering(fault.id, fault.op, fault.source, fault.kind),), (), cure.ops)

    @contextlib.contextmanager
    def _searching(self, defects: Sequence[Defect], stored: Cases) -> Iterator[Search]:
        package = Path(self.layout.run.backend(self.backend).folder)
        if package.name != describe(self.backend).name or not package.is_dir():
            with self._checker() as checker:
                package = Path(checker.describe().folder)
        self.tell(f"Looking for fixes in a copy of {package}.")
        settings = replace(self.layout.run.options.settings, cures=())
        cases = {case.id: case for own in stored.values() for case in own}
        unshown = {defect.id: job for defect in defects if (job := self._shipped_for(defect))}
        with session(spec_of(self.layout, self.backend), None, settings, self.resources) as gating:
            yield Search(gating, read_tree(package.parent, [package.name]), cases, unshown)

    @contextlib.contextmanager
    def _checker(self) -> Iterator[BackendChecker]:
        spec = spec_of(self.layout, self.backend)
        with start_backends([spec], self.layout.run.options, self.resources) as started:
            yield started.checkers[0]


def spec_of(layout: Layout, backend: str) -> BackendSpec:
    """With the run's interpreter, where this machine has that."""
    info = layout.run.backend(backend)
    name = info.name.partition("@")[0]
    spec = resolve_backend(f"{name}@{info.python}" if Path(info.python).is_file() else name)
    return replace(spec, label=name)


def _still_failing(stored: Cases, verdicts: Mapping[str, Verdict]) -> dict[str, Sequence[Case]]:
    """For each blocker that the backend has yet, the cases that its fix must make pass."""
    failing = {key: by_cause(cases, verdicts).get(key) for key, cases in stored.items()}
    return {k: to_cure([c for c, _ in own], verdicts) for k, own in failing.items() if own}


def _with_guidance(defect: Defect, guidance: Guidance) -> Defect:
    explanations = tuple(
        Explained(case=case, **vars(found))
        for (blocker, case), found in sorted(guidance.explanations.items())
        if blocker == defect.id
    )
    remedy = guidance.remedies.get(defect.id, defect.remedy)
    return replace(defect, remedy=remedy, explanations=explanations)
