"""The models that a change breaks, and those that have no failing call left after it."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from opcov.gate.by_diff.batches import Batch, Tier
from opcov.gate.by_diff.builds import Build
from opcov.gate.by_diff.bundled_calls import User
from opcov.gate.by_diff.plan import Plan
from opcov.gate.by_diff.runner import Runner
from opcov.gate.group_findings import size_of
from opcov.gate.policy import RIGHT
from opcov.records.cases import Case, signature
from opcov.records.gate import Examination, ShrinkJob
from opcov.records.modes import MODES
from opcov.records.run import RunRecord
from opcov.records.verdicts import FAILURES
from opcov.runtime.progress import progress

_CHUNK, _AT_ONCE = 16, 128
# For each op: the right cases that are run on the base to look for a fix, and the models' calls
# that are tried after a regression. So many regressions get the latter.
_ON_BASE, _MODEL_CALLS, _SEARCHED = 80, 24, 5


@dataclass
class LastRun:
    """What blocked the models of the user's last `opcov check`."""

    # Some failing cases of each op at fault.
    by_op: dict[str, list[Case]] = field(default_factory=dict)
    # By model and mode, the ids of its failing cases, and whether nothing else stands in its way.
    blocked: dict[User, tuple[set[str], bool]] = field(default_factory=dict)

    @classmethod
    def of(cls, run: RunRecord, backend: str) -> "LastRun":
        found, ops = cls(), {fault.id: fault.op for fault in run.ranking}
        for guide in run.guidance:
            if guide.backend.partition("@")[0] == backend and guide.id in ops:
                found.by_op.setdefault(ops[guide.id], []).extend(guide.cases)
        for row in run.models:
            if row.backend.partition("@")[0] == backend and row.blockers:
                cases = {case for blocker in row.blockers for case in blocker.cases}
                is_all = all(blocker.cases for blocker in row.blockers) and not row.unchecked
                found.blocked[row.model, row.mode] = (cases, is_all)
        return found


def look_for_fixes(runner: Runner) -> None:
    """Run on the base some of what the head gets right. The models' own calls matter most."""
    chosen = []
    for plan in (plan for plan in runner.plans if not plan.is_settled):
        right = [run for run in plan.runs if run.is_right and not (run.before or run.is_same)]
        for part in ([r for r in right if r.original], [r for r in right if not r.original]):
            # Where the base's trace failed, a fix is likeliest.
            part.sort(key=lambda run: run.programs[0] is not None)
            most = math.ceil(_ON_BASE * plan.op.share)
            chosen += part[: most // 2] + part[most // 2 :: len(part) // most * 2 + 1]
    runner.on_base(chosen)


def try_broken_models(runner: Runner) -> None:
    """Run the calls that most models share, to learn which of them a regression breaks."""
    corpus, batches = runner.corpus, list[tuple[Plan, Batch]]()
    for plan in [plan for plan in runner.plans if plan.is_settled and plan.op.keys][:_SEARCHED]:
        known = {run.original for run in plan.runs if run.after}
        calls = [case for kind in corpus.kinds_of(plan.op.stems) for case in corpus.cases(kind)]
        chosen, covered = list[Case](), set[str]()
        for case in sorted(calls, key=lambda case: -len(corpus.users[case.id])):
            models = {model for model, _ in corpus.users[case.id]}
            if case.id not in known and not covered.issuperset(models):
                chosen.append(case)
                covered.update(models)
        job = ShrinkJob(tuple(chosen[:_MODEL_CALLS]))
        batches += [(plan, Batch(job, Tier.REST, len(job.cases)))] * bool(chosen)
    runner.step(batches, even_if_settled=True)


class Credit:
    """Each method gives the models that are unblocked, and those of which that is not known."""

    def __init__(self, runner: Runner) -> None:
        self._runner, self._corpus = runner, runner.corpus
        runs = [r for plan in runner.plans for r in plan.runs if r.original and not r.case.call.jit]
        self._fixed = [run for run in runs if run.change == "fixed" and run.is_right]
        # By the id of a model's call, its outcome at the head and at the base.
        self._after = {run.original: run.after.outcome for run in runs if run.after}
        self._before = {run.original: run.before.outcome for run in runs if run.before}
        self._keys = {key for plan in runner.plans for key in plan.op.keys}
        self._is_shared = any(not plan.op.keys for plan in runner.plans)

    def of_last_run(self, last: LastRun) -> tuple[set[str], set[str]]:
        """Its other calls passed, and nothing is worse."""
        wanted = {case for cases, _ in last.blocked.values() for case in cases}
        cases = {case.id: case for own in last.by_op.values() for case in own if case.id in wanted}
        for user in last.blocked.keys() & self._corpus.everyone if wanted - cases.keys() else ():
            cases |= {case.id: case for case in self._corpus.calls(user) if case.id in wanted}
        freed, unknown = set[str](), set[str]()
        for (model, _), (own, is_all) in sorted(last.blocked.items()):
            if model in freed or any(self._after.get(case, "ok") not in RIGHT for case in own):
                continue
            if self._has_cure(cases[case] for case in own if case in cases):
                self._learn([cases[case] for case in sorted(own) if case in cases], on_head=True)
                outcomes = [self._after.get(case) for case in own]
                if all(outcome in (None, *RIGHT) for outcome in outcomes):
                    (freed if is_all and None not in outcomes else unknown).add(model)
        return freed, unknown - freed

    def _has_cure(self, cases: Iterable[Case]) -> bool:
        """Whether this change is what cured some call like these, and not an earlier one."""
        cured = {run.case.call.op for run in self._fixed}
        return any(case.call.op in cured for case in cases)

    def of_bundled_models(self) -> tuple[set[str], set[str]]:
        """Each call like a cured one is run. Of the others, one of each signature is."""
        corpus = self._corpus
        modes = {mode for run in self._fixed for _, mode in run.users}
        # The plan's cases went through a converter only if the backend is one.
        shown = (name for name, each in MODES.items() if each.exports == self._runner.head.converts)
        mode = next((name for name in shown if name in modes), None)
        ops = {run.case.call.op for run in self._fixed}
        alike = defaultdict(list)
        for kind in (kind for kind in corpus.counts if mode and kind[0] in ops):
            for case in corpus.cases(kind):
                if any(used == mode for _, used in corpus.users[case.id]):
                    alike[signature(case)].append(case)
        self._learn([group[0] for group in alike.values()], on_head=False)
        own = [
            c
            for g in alike.values()
            if any(self._before.get(c.id) in FAILURES for c in g)
            for c in g
        ]
        self._learn(own, on_head=False)
        failed = [case for case in own if self._before.get(case.id) in FAILURES]
        self._learn(failed, on_head=True)
        cured = (case.id for case in failed if self._after.get(case.id) in RIGHT)
        helped = [u for u in corpus.users_of(cured) if u[1] == mode and u not in corpus.partial]
        return self._without_other_blockers(helped, {case.id for case in own})

    def _without_other_blockers(
        self, users: list[User], own: set[str]
    ) -> tuple[set[str], set[str]]:
        calls = {user: self._corpus.calls(user) for user in users}
        distinct = {case.id: case for cases in calls.values() for case in cases}
        examples: dict[object, Case] = {}
        standing = {
            case.id: case if case.id in own else examples.setdefault(signature(case), case)
            for case in sorted(distinct.values(), key=lambda case: (size_of(case), case.id))
        }
        needed = {user: {standing[case.id].id for case in cases} for user, cases in calls.items()}
        # A call like a cured one that was right at the base has been tested as the plan's are.
        self._after = {c: v for c, v in self._before.items() if v in RIGHT} | self._after
        with progress("models unblocked", len(needed)) as advance:
            freed = set[str]()
            while needed:
                for user, ids in list(needed.items()):
                    is_blocked = any(self._after.get(case, "ok") not in RIGHT for case in ids)
                    if is_blocked or ids <= self._after.keys():
                        freed |= set() if is_blocked else {user[0]}
                        del needed[user]
                        advance()
                unknown = dict.fromkeys(
                    c for ids in needed.values() for c in sorted(ids - self._after.keys())
                )
                if not self._learn_untouched([distinct[case] for case in unknown][:_AT_ONCE]):
                    break
        return freed, {model for model, _ in needed} - freed

    def _learn_untouched(self, calls: Sequence[Case]) -> bool:
        """The base answers for the calls that miss the change, since its verdicts stay cached."""
        found = self._seen(self._runner.base, calls)
        for case in calls:
            seen = found.get(case.id)
            if not (seen and seen.verdict) or seen.asked is None or self._is_shared:
                continue
            if self._keys.isdisjoint((*seen.asked, case.call.op)):
                self._after[case.id] = seen.verdict.outcome
        self._learn(calls, on_head=True)
        return bool(calls) and all(case.id in self._after for case in calls)

    def _learn(self, calls: Sequence[Case], on_head: bool) -> None:
        known, build = (
            (self._after, self._runner.head) if on_head else (self._before, self._runner.base)
        )
        found = self._seen(build, [case for case in calls if case.id not in known])
        known.update({case: seen.verdict.outcome for case, seen in found.items() if seen.verdict})

    def _seen(self, build: Build, calls: Sequence[Case]) -> dict[str, Examination]:
        jobs = [ShrinkJob(tuple(calls[at : at + _CHUNK])) for at in range(0, len(calls), _CHUNK)]
        small = {
            full.id: case
            for job, made in zip(jobs, self._runner.plain.make(jobs), strict=True)
            for full, case in zip(job.cases, made.cases if made else (), strict=False)
        }
        found = build.examine(small.values(), "run")
        return {full: found[case.id] for full, case in small.items() if case.id in found}
