"""What a change fixes, and the models that then have no failing call left."""

import time
from collections.abc import Sequence

from opcov.gating.bundled import size_of
from opcov.gating.contest import Contest
from opcov.gating.findings import Fix
from opcov.records.aiming import ShrinkJob
from opcov.records.cases import Case
from opcov.records.verdicts import FAILURES

_CHUNK = 16
_AT_ONCE = 6
# A model with a call that could not be checked is not known to run.
_BLOCKING = (*FAILURES, "unchecked")


def fixes_of(contest: Contest) -> tuple[Fix, ...]:
    found = []
    for lane in contest.lanes:
        better = [duel for duel in lane.duels if duel.is_better]
        if better and not lane.is_settled:
            models = contest.library.models_of(case for d in better for case in d.originals)
            found.append(Fix(lane.aim.op if lane.aim.keys else "shared code", len(better), models))
    return tuple(sorted(found, key=lambda fix: (-len(fix.models), -fix.cases, fix.op)))


def unblocked(
    contest: Contest, deadline: float, allowance: float
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The models that a fix frees, and those for which the time or the calls did not suffice."""
    library = contest.library
    duels = [duel for lane in contest.lanes for duel in lane.duels if duel.after]
    fails = {
        case: duel.after.outcome in _BLOCKING
        for duel in duels
        if duel.after and not duel.case.call.jit
        for case in duel.originals
    }
    cured = (
        duel for duel in duels if duel.is_better and duel.before and duel.before.outcome in FAILURES
    )
    helped = {
        user for d in cured if not d.case.call.jit for c in d.originals for user in library.users[c]
    }
    freed, open_ = set[str](), set[str]()
    contest.set_deadline(deadline)
    allowance += len(fails)
    for model, mode in sorted(helped, key=lambda user: (library.count(user), user)):
        calls = [] if model in freed else _each_op_first(library.calls((model, mode)))
        while model not in freed and not any(fails.get(case.id) for case in calls):
            unknown = [case for case in calls if case.id not in fails]
            is_spent = len(fails) > allowance or time.time() > deadline
            if not unknown:
                freed.add(model)
            elif is_spent or not _learn(contest, unknown[: _CHUNK * _AT_ONCE], fails):
                open_.add(model)
                break
    contest.set_deadline(float("inf"))
    return tuple(sorted(freed)), tuple(sorted(open_ - freed))


def _each_op_first(calls: Sequence[Case]) -> list[Case]:
    """Another blocker is found soonest so."""
    firsts = {case.call.op: case for case in sorted(calls, key=size_of, reverse=True)}
    return list({case.id: case for case in (*firsts.values(), *calls)}.values())


def _learn(contest: Contest, calls: Sequence[Case], fails: dict[str, bool]) -> bool:
    """The base answers for the calls that miss the change, since its verdicts are cached."""
    jobs = [ShrinkJob(tuple(calls[at : at + _CHUNK])) for at in range(0, len(calls), _CHUNK)]
    small = {
        full.id: case
        for job, cases in zip(jobs, contest.plain.answers(jobs, tuple[Case, ...]), strict=True)
        for full, case in zip(job.cases, cases or (), strict=False)
    }
    found = contest.base.examine(small.values(), "run")
    keys = {key for lane in contest.lanes for key in lane.aim.keys}
    is_shared = any(not lane.aim.keys for lane in contest.lanes)
    touched = [
        case
        for case in small.values()
        if (seen := found.get(case.id))
        and (is_shared or seen.asked is None or not keys.isdisjoint((*seen.asked, case.call.op)))
    ]
    found = {c: seen for c, seen in found.items() if c not in {case.id for case in touched}}
    found |= contest.head.examine(touched, "run")
    verdicts = {full: found[case.id].verdict for full, case in small.items() if case.id in found}
    fails |= {full: verdict.outcome in _BLOCKING for full, verdict in verdicts.items() if verdict}
    return len(verdicts) == len(calls)
