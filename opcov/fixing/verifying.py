"""Looking for a fix, and offering it only once its cases, its test and the gate all pass."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from opcov.backends.descriptors import describe
from opcov.checking.bench import bench
from opcov.checking.checker import BackendChecker
from opcov.errors import OpcovError
from opcov.fixing.choosing import failing_cases
from opcov.fixing.line_endings import fitted
from opcov.fixing.scratch import Scratch, scratch_copy
from opcov.gate.by_diff.change import change_of
from opcov.gate.by_diff.checkout import Repository
from opcov.gate.by_diff.run import ByDiff
from opcov.gate.by_diff.session import Session, session
from opcov.gate.result import GateResult
from opcov.records.cases import Case
from opcov.records.guidance import Fix, FixJob, ReproJob
from opcov.records.run import Explained
from opcov.records.verdicts import Lowering
from opcov.reports import gate as gate_report
from opcov.reports import patches
from opcov.reports.layout import Defect, Layout
from opcov.reports.markdown import counted
from opcov.runtime.environments import BackendSpec, resolve_backend
from opcov.runtime.resources import Resources

# Each costs a run of the gate.
_ATTEMPTS = 3


@dataclass(frozen=True)
class Offer:
    patch: str
    is_verified: bool


@dataclass(frozen=True)
class Fixer:
    layout: Layout
    defect: Defect
    resources: Resources
    # Told of each step, in a sentence.
    tell: Callable[[str], None]

    def offer(self) -> Offer:
        defect, fault = self.defect, self.defect.first
        if not defect.is_patchable:
            place = f" at {fault.source}" if fault.kind == "program" and fault.source else ""
            raise OpcovError(
                f"No patch to the backend can fix {fault.op}. Change the model{place}: "
                f"{fault.advice or fault.detail}"
            )
        if not describe(defect.backend).patcher:
            if not defect.explanations:
                with self._checker() as checker:
                    defect, _, _ = self._examined(checker)
            return self._test_alone(defect, ())
        package = Path(self.layout.run.backend(defect.backend).folder)
        if package.name != describe(defect.backend).name or not package.is_dir():
            with self._checker() as checker:
                package = Path(checker.describe().folder)
        self.tell(f"Looking for a fix for {fault.op} in a copy of {package}.")
        terms = (self.layout.run.options.settings, self.resources)
        with scratch_copy(package) as scratch, session(self._spec(), None, *terms) as gating:
            return self._search(scratch, gating)

    def _search(self, scratch: Scratch, gating: Session) -> Offer:
        with self._checker(scratch) as checker:
            defect, cases, lowerings = self._examined(checker)
        fix, tried, notes = defect.remedy.fix, list[Fix](), list[str]()
        while fix:
            self.tell(f"Verifying this: {fix.summary}.")
            edit = replace(fix, diff=fitted(fix.diff, scratch.root))
            with scratch.patched(patches.patch(self.layout, defect, edit)):
                problem = self._uncured(scratch, defect, cases) or self._refused(scratch, gating)
            if problem is None:
                note = f"It cures {counted(len(cases), 'failing call')}, and passes the gate."
                return Offer(patches.patch(self.layout, defect, edit, [note]), is_verified=True)
            tried.append(fix)
            notes.append(f"Tried and left out: {fix.summary}. {problem}")
            self.tell(problem)
            if len(tried) == _ATTEMPTS:
                break
            with self._checker(scratch) as checker:
                (done,) = checker.run([[FixJob(cases, lowerings, tuple(tried))]])
            fix = done.result if isinstance(done.result, Fix) else None
        return self._test_alone(defect, notes)

    def _test_alone(self, defect: Defect, notes: Sequence[str]) -> Offer:
        if patches.regression_test(self.layout, defect) is None:
            why = defect.example.obstacle if defect.example else "no call shows it"
            raise OpcovError(
                f"There is neither a fix nor a test for {defect.first.op}, because {why}. "
                "See the model's guide."
            )
        return Offer(patches.patch(self.layout, defect, None, notes), is_verified=False)

    def _examined(
        self, checker: BackendChecker
    ) -> tuple[Defect, tuple[Case, ...], tuple[Lowering, ...]]:
        """The defect as the backend has it now, with its cases. No code in the run is ever run."""
        key, stored = self.defect.id, failing_cases(self.layout, self.defect)
        verdicts = checker.verdicts(stored)
        own = {c: [x for x in v.causes if x.lowering.id == key] for c, v in verdicts.items()}
        failing = [case for case in stored if own[case.id]]
        if not failing:
            raise OpcovError(
                f"{self.defect.first.op} no longer fails as it did in this run. Check again."
            )
        # No one fix can pass a case that has two causes.
        cases = [case for case in failing if len(verdicts[case.id].causes) == 1] or failing
        guidance = checker.guidance({case.id: case for case in cases}, verdicts)
        explanations = tuple(
            Explained(case=case, **vars(found))
            for (blocker, case), found in sorted(guidance.explanations.items())
            if blocker == key
        )
        lowerings = tuple(dict.fromkeys(own[case.id][0].lowering for case in cases))
        defect = replace(self.defect, remedy=guidance.remedies[key], explanations=explanations)
        return defect, tuple(cases), lowerings

    def _uncured(self, scratch: Scratch, defect: Defect, cases: Sequence[Case]) -> str | None:
        with self._checker(scratch) as checker:
            verdicts = checker.verdicts(cases)
            for case in cases:
                if (verdict := verdicts[case.id]).outcome not in ("ok", "imprecise"):
                    return f"With it, {case.summary} is {verdict.outcome}: {verdict.detail}"
            if test := patches.regression_test(self.layout, defect):
                script = test.replace("unittest.main()", "unittest.main(argv=['test'])")
                (done,) = checker.run([[ReproJob(script, ("", ""))]], single_use=True)
                return None if done.result == 0 else "Its regression test does not pass."
        return None

    def _refused(self, scratch: Scratch, gating: Session) -> str | None:
        """A patch that the gate could not test to the end is not verified."""
        repository, result = Repository(scratch.root.resolve()), GateResult()
        change = change_of(repository, repository.top / gating.spec.name, "HEAD", is_python=True)
        try:
            ByDiff(gating, change, repros=False, credits=False).compare(result)
        except OpcovError as error:
            return f"The gate did not run: {error}"
        return None if result.answer == "passed" else gate_report.in_brief(result)

    def _spec(self) -> BackendSpec:
        """With the run's interpreter, where this machine has that."""
        info = self.layout.run.backend(self.defect.backend)
        name = info.name.partition("@")[0]
        spec = resolve_backend(f"{name}@{info.python}" if Path(info.python).is_file() else name)
        return replace(spec, label=name)

    @contextlib.contextmanager
    def _checker(self, scratch: Scratch | None = None) -> Iterator[BackendChecker]:
        with bench([self._spec()], self.layout.run.options, self.resources) as started:
            (checker,) = started.checkers
            folder = Path(checker.describe().folder)
            if scratch and not folder.resolve().is_relative_to(scratch.root.resolve()):
                raise OpcovError(
                    f"An import hook leads to {folder} and not to the copy, so no patch can be "
                    "verified. Put the backend on PYTHONPATH instead."
                )
            yield checker
