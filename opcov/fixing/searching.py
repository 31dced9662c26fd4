"""Finding edits to the backend under which some failing cases pass. The gate comes later."""

import contextlib
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

from opcov.gate.by_diff.builds import Build
from opcov.gate.by_diff.change import Change
from opcov.gate.by_diff.checkout import Tree
from opcov.gate.by_diff.passed_ops import PassedOps
from opcov.gate.by_diff.session import Session
from opcov.records.cases import Case
from opcov.records.gate import Examination, Outline, OutlineJob
from opcov.records.guidance import Candidate, Combined, CombineJob, FixJob
from opcov.records.verdicts import Cause, Verdict
from opcov.runtime.progress import progress

_PASSING = ("ok", "imprecise")


@dataclass(frozen=True)
class Attempt:
    """Some fixes as one change, and what the cases give with it."""

    # By the id of the blocker that each is for.
    candidates: Mapping[str, Candidate]
    diff: str
    change: Change
    verdicts: Mapping[str, Verdict]


@dataclass
class Search:
    session: Session
    # The backend's files.
    tree: Tree
    cases: Mapping[str, Case]
    # By blocker id, what to try for a fault that no single call shows.
    without_cases: Mapping[str, FixJob] = field(default_factory=dict)
    # The summaries of the fixes that were tried and left out, each with the reason.
    refused: dict[str, str] = field(default_factory=dict)
    # The ops whose fixes the gate has passed so far.
    passed: PassedOps = field(default_factory=PassedOps)
    # By case, a pass and the digests of the code that it reached. It holds while they do.
    _passing: dict[str, tuple[Examination, list[str | None]]] = field(default_factory=dict)

    def unpatched(self) -> Attempt:
        return self.attempt({})

    def attempt(self, candidates: Mapping[str, Candidate]) -> Attempt:
        combined = Combined("", {})
        if candidates:
            with self.build(Change("", "", self.tree, self.tree)) as base:
                edits = tuple(edit for each in candidates.values() for edit in each.edits)
                combined = base.ask(CombineJob(edits))
        patched = {**self.tree, **{file: text.encode() for file, text in combined.texts.items()}}
        change = Change("the backend as it is", "", self.tree, patched)
        with self.build(change) as build:
            outline: Outline = build.ask(OutlineJob(build.root or "", change.modules))
            known = {
                case: seen
                for case, (seen, digests) in self._passing.items()
                if outline.digests(seen.asked or ()) == digests
            }
            found = build.examine((c for c in self.cases.values() if c.id not in known), "blame")
        for case, seen in found.items():
            if seen.asked is not None and seen.verdict and seen.verdict.outcome in _PASSING:
                self._passing[case] = seen, outline.digests(seen.asked)
        verdicts = {case: each.verdict for case, each in (known | found).items() if each.verdict}
        return Attempt(candidates, combined.diff, change, verdicts)

    def extended(self, attempt: Attempt) -> Attempt:
        """With a fix for each cause that has one. A fix may uncover a cause that it had hidden."""
        asked = set[tuple[str, tuple[str, ...]]]()
        while True:
            jobs = {
                key: job
                for key, job in self._jobs(attempt)
                if key not in attempt.candidates and _question(key, job) not in asked
            }
            asked.update(_question(key, job) for key, job in jobs.items())
            if not (found := self._candidates(attempt, jobs)):
                return attempt
            attempt = self.attempt({**attempt.candidates, **found})

    def without(self, attempt: Attempt, reasons: Mapping[str, str]) -> Attempt:
        """Less the fixes of some blockers, which are not proposed again."""
        self.refused |= {attempt.candidates[key].fix.summary: why for key, why in reasons.items()}
        kept = attempt.candidates.items()
        return self.attempt({k: c for k, c in kept if c.fix.summary not in self.refused})

    @contextlib.contextmanager
    def build(self, change: Change) -> Iterator[Build]:
        """Workers that have the backend as a change leaves it."""
        base, head = self.session.builds(change)
        try:
            yield base if change.after == change.before else head
        finally:
            head.close()

    def _jobs(self, attempt: Attempt) -> Iterator[tuple[str, FixJob]]:
        refused = tuple(self.refused)
        for key, found in by_cause(self.cases.values(), attempt.verdicts).items():
            if not any(c.advice or c.lowering.kind in ("aliasing", "program") for _, c in found):
                cases = to_cure([case for case, _ in found], attempt.verdicts)
                lowerings = tuple(dict.fromkeys(cause.lowering for _, cause in found))
                yield key, FixJob(cases, lowerings, refused)
        for key, job in self.without_cases.items():
            yield key, FixJob((), job.lowerings, refused, job.shipped)

    def _candidates(self, attempt: Attempt, jobs: Mapping[str, FixJob]) -> dict[str, Candidate]:
        keys, found = {id(job): key for key, job in jobs.items()}, {}
        with self.build(attempt.change) as build, progress("fixes", len(jobs)) as advance:
            for done in build.run([job] for job in jobs.values()):
                if isinstance(done.result, Candidate):
                    found[keys[id(done.job)]] = done.result
                advance()
        # The order in which workers answer must not decide the patch.
        return {key: found[key] for key in sorted(found)}


def by_cause(
    cases: Collection[Case], verdicts: Mapping[str, Verdict]
) -> dict[str, list[tuple[Case, Cause]]]:
    """The failing cases, by the id of each piece of the backend that they blame."""
    found = defaultdict(list)
    for case in (case for case in cases if case.id in verdicts):
        for cause in verdicts[case.id].causes:
            found[cause.lowering.id].append((case, cause))
    return found


def to_cure(failing: Collection[Case], verdicts: Mapping[str, Verdict]) -> tuple[Case, ...]:
    """Those of a blocker's cases that its fix alone must make pass.

    No one fix can pass a case that has two causes, and a converter reaches an op by other code.
    """
    cases = [case for case in failing if len(verdicts[case.id].causes) == 1] or list(failing)
    return tuple([case for case in cases if not case.call.exported] or cases)


def first_uncured(cases: Collection[Case], verdicts: Mapping[str, Verdict]) -> str | None:
    """A sentence on the first of the cases that does not pass."""
    for case in cases:
        verdict = verdicts.get(case.id) or Verdict("unchecked", "it did not run")
        if verdict.outcome not in _PASSING:
            return f"{case.summary} is {verdict.outcome}: {verdict.detail}"
    return None


def _question(key: str, job: FixJob) -> tuple[str, tuple[str, ...]]:
    return key, tuple(case.id for case in job.cases)
