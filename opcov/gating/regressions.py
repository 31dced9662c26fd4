"""From the cases that went worse to one confirmed, located and explained regression for each op."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from opcov.cache.store import Store
from opcov.cache.verdicts import Cache
from opcov.checking.explaining import gather
from opcov.formats.files import repro_file
from opcov.gating.bundled import size_of
from opcov.gating.contest import Contest
from opcov.gating.duels import Duel, is_worse
from opcov.gating.findings import Regression
from opcov.gating.lanes import Lane, Order, Tier
from opcov.records.aiming import ExamineJob, Line, Seen, ShrinkJob
from opcov.records.cases import Case
from opcov.records.verdicts import Verdict

# For each op: the cases that are run again, and the models' calls that are tried after that.
_CONFIRMED, _MODEL_CALLS = 2, 40
# So many ops get a repro and a search for the models that they break.
_EXPLAINED = 5


@dataclass(frozen=True)
class Confirmed:
    lane: Lane
    duel: Duel
    # The head's verdict in a fresh worker, with its causes, and the changed lines that it ran.
    verdict: Verdict | None
    lines: frozenset[Line]


def confirm(contest: Contest, lanes: Sequence[Lane]) -> list[Confirmed]:
    """Run the smallest suspects again in fresh workers. A lane with none left is opened again."""
    chosen = [(lane, duel) for lane in lanes for duel in _smallest(contest, lane)]
    if not chosen:
        return []
    base, head, diff = contest.base, contest.head, contest.diff
    watched = frozenset(line for each in (*diff.changed, *diff.scars) for line in each.lines)
    jobs = {
        d.case.id: ExamineJob(d.case, "trace" if d.case.id in contest.slow else "blame", watched)
        for _, d in chosen
    }
    is_apart = head.describe().order_matters
    head.rest()
    batches = [[job] for job in jobs.values()] if is_apart else [list(jobs.values())]
    again = {done.job.case.id: done.result for done in head.run(batches, single_use=is_apart)}
    if is_apart:
        fresh = ([replace(job, how="run")] for job in jobs.values())
        for done in base.run(fresh, single_use=True):
            if not (isinstance(done.result, Seen) and done.result.verdict):
                again[done.job.case.id] = Seen(verdict=Verdict("unchecked"))
    found = []
    for lane, duel in chosen:
        seen = again[duel.case.id]
        if not isinstance(seen, Seen):
            # It took its worker down, which the first run may have done too.
            seen = Seen(verdict=duel.after)
        if _holds(contest, duel, seen.verdict):
            found.append(Confirmed(lane, duel, seen.verdict, frozenset(seen.lines)))
        else:
            contest.flaky.append(duel.case)
            contest.newly_wrong.discard(duel.case.id)
            duel.before = duel.after = None
    for lane in lanes:
        lane.is_settled = any(each.lane is lane for each in found)
    return found


def _smallest(contest: Contest, lane: Lane) -> list[Duel]:
    def plainness(duel: Duel) -> tuple[object, ...]:
        case, call = duel.case, duel.case.call
        is_dressed = (case.id in contest.slow, call.jit, bool(call.wrt), bool(case.hostile))
        return (*is_dressed, not call.op.startswith("torch."), size_of(case), case.id)

    suspects = sorted(filter(contest.is_suspect, lane.duels), key=plainness)
    firsts = {duel.after and duel.after.outcome: duel for duel in suspects[::-1]}
    distinct = {id(duel): duel for duel in (*sorted(firsts.values(), key=plainness), *suspects)}
    return list(distinct.values())[:_CONFIRMED]


def _holds(contest: Contest, duel: Duel, verdict: Verdict | None) -> bool:
    if duel.case.id in contest.slow:
        return True
    assert duel.verdicts is not None
    if verdict is None or duel.case.id in contest.newly_wrong:
        return verdict is not None and verdict.outcome == "wrong"
    return is_worse(duel.verdicts[0], verdict)


def try_models(contest: Contest, lanes: Sequence[Lane]) -> None:
    """Run the calls that most models share, to learn which of them a regression breaks."""
    library, orders = contest.library, []
    for lane in lanes[:_EXPLAINED]:
        known = {case for duel in lane.duels if duel.after for case in duel.originals}
        calls = [case for kind in library.kinds_of(lane.aim.stems) for case in library.cases(kind)]
        chosen, covered = list[Case](), set[str]()
        for case in sorted(calls, key=lambda case: -len(library.users[case.id])):
            models = library.models_of([case.id])
            if case.id not in known and not covered.issuperset(models):
                chosen.append(case)
                covered.update(models)
        chosen = chosen[:_MODEL_CALLS]
        orders += [(lane, Order(ShrinkJob(tuple(chosen)), Tier.REST, 0))] * bool(chosen)
    contest.step(orders, even_if_settled=True)


def regressions_of(
    contest: Contest, confirmed: Sequence[Confirmed], prefix: str, with_repros: bool
) -> tuple[Regression, ...]:
    """`prefix` leads from the top of the repository to the folder that holds the package."""
    ops = {lane.aim.op for lane in contest.lanes}
    groups: dict[tuple[str, str], list[Confirmed]] = defaultdict(list)
    for each in confirmed:
        slow = contest.slow.get(each.duel.case.id)
        kind = slow[0] if slow else each.verdict.outcome if each.verdict else "wrong"
        groups[_op(each, ops), kind].append(each)
    for op, kind in list(groups):
        if kind == "imprecise" and (op, "wrong") in groups:
            groups[op, "wrong"] += groups.pop((op, kind))
    ranked = sorted(groups.items(), key=lambda item: not item[1][0].lane.aim.keys)
    first = [each for _, group in ranked[:_EXPLAINED] for each in group]
    scripts = _scripts(contest, first) if with_repros else {}
    found, library = [], contest.library
    for (op, kind), group in ranked:
        best = next((each for each in group if each.duel.case.id in scripts), group[0])
        case, lane, script = best.duel.case, best.lane, scripts.get(best.duel.case.id)
        suspects = [duel for duel in lane.duels if contest.is_suspect(duel)]
        calls = (c.id for kind in library.kinds_of(lane.aim.stems) for c in library.cases(kind))
        source = _source(contest, best)
        found.append(
            Regression(
                op,
                source and prefix + source,
                kind,
                f"{case.call.op}({case.arguments})" + (f" with {case.probe}" if case.probe else ""),
                "compiled" if case.call.jit else "gradient" if case.call.wrt else "eager",
                best.duel.before.outcome if best.duel.before else "ok",
                best.verdict.detail if best.verdict else contest.slow[case.id][1],
                len(suspects),
                library.models_of(case for duel in suspects for case in duel.originals),
                library.models_of(calls),
                script and repro_file(contest.head.spec.name, op, kind, case.id),
                script,
            )
        )
    return tuple(found)


def _op(found: Confirmed, changed: Collection[str]) -> str:
    """A case that one op's lane made may fail in another op that changed."""
    aim, causes = found.lane.aim, found.verdict.causes if found.verdict else ()
    blamed = [cause.lowering.op for cause in causes]
    if not aim.keys:
        return next(iter(blamed), found.duel.case.call.op)
    inner = (c.lowering for c in causes if c.lowering.source != aim.source)
    return aim.op if aim.op in blamed else next((x.op for x in inner if x.op in changed), aim.op)


def _source(contest: Contest, found: Confirmed) -> str | None:
    """The changed line that the case ran, else one that it may rest on, else its lowering."""
    diff, aim = contest.diff, found.lane.aim
    marks = [*diff.changed, *diff.scars]
    ran = [each for each in marks if not each.lines.isdisjoint(found.lines)]
    ran.sort(key=lambda each: each.is_definition)
    own = [each for each in marks if (each.file, each.function) in aim.functions]
    constants = [each for each in diff.changed if each.function is None]
    is_plain = len(constants) == 1 or not aim.source
    for each in (*ran, *own, *(constants if is_plain else ())):
        return f"{each.file}:{each.line}"
    causes = found.verdict.causes if found.verdict else ()
    return aim.source or next((cause.lowering.source for cause in causes), None)


def _scripts(contest: Contest, found: Sequence[Confirmed]) -> dict[str, str]:
    cases = {each.duel.case.id: each.duel.case for each in found if each.verdict}
    verdicts = {each.duel.case.id: each.verdict for each in found if each.verdict}
    guidance = gather(contest.head, "repros", cases, verdicts, Cache(Store(), None), False)
    return {case: e.repro for (_, case), e in guidance.explanations.items() if e.repro}
