"""Gathering what the guides say: a small repro for each failure, and each blocker's remedy."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from types import MappingProxyType

from opcov.cache.verdicts import Cache
from opcov.records.cases import Case
from opcov.records.guidance import (
    ExplainJob,
    Explanation,
    Remedy,
    RemedyJob,
    ReproJob,
    Shown,
    Tried,
)
from opcov.records.verdicts import Cause, Repro, Verdict
from opcov.runtime.progress import progress
from opcov.runtime.worker_pool import Done, Lost, Workers

# For each blocker: how many different calls get a repro, and how many cases a cure must pass.
_REPROS = 3
_CURE_CASES = 40
_SPARES = 5
# A search that keeps losing its worker is not resumed after this many steps.
_RESUMABLE_STEPS = 60
# In the place of a case's id, for the repro of several calls.
PIECE = "piece"


@dataclass(frozen=True)
class Guidance:
    # By blocker id and case id.
    explanations: dict[tuple[str, str], Explanation] = field(default_factory=dict)
    remedies: dict[str, Remedy] = field(default_factory=dict)
    # By blocker id, a repro that holds the user's own values, since no stand-in shows the fault.
    private: dict[str, str] = field(default_factory=dict)
    # The blockers whose search lost its worker, and might do better next time.
    cut_short: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class _Kept:
    """One blocker's guidance in the cache, with its explanations by case id."""

    remedy: Remedy
    explanations: dict[str, Explanation]


def gather(
    pool: Workers,
    title: str,
    cases: Mapping[str, Case],
    verdicts: Mapping[str, Verdict],
    cache: Cache,
    with_remedies: bool,
    originals: Mapping[str, Case] = MappingProxyType({}),
) -> Guidance:
    """`originals` has the user's own values for each case whose stand-ins do not fail alike."""
    failing: dict[str, list[tuple[Case, Cause]]] = defaultdict(list)
    private: dict[str, ExplainJob] = {}
    for case in sorted(cases.values(), key=lambda case: (_size(case), case.id)):
        for cause in verdicts[case.id].causes:
            if case.id in originals:
                private.setdefault(cause.lowering.id, ExplainJob(originals[case.id], cause))
            else:
                failing[cause.lowering.id].append((case, cause))
    names = {
        key: f"guide {with_remedies} {key} {[case.id for case, _ in found]}"
        for key, found in failing.items()
    }
    known = {key: cache.recall(name, _Kept) for key, name in names.items()}
    guidance = _search(
        pool, title, [failing[key] for key in failing if not known[key]], verdicts, with_remedies
    )
    for blocker, kept in known.items():
        if kept:
            guidance.remedies[blocker] = kept.remedy
            guidance.explanations.update({(blocker, c): e for c, e in kept.explanations.items()})
            continue
        own = {case: e for (key, case), e in guidance.explanations.items() if key == blocker}
        if blocker not in guidance.cut_short:
            cache.keep(names[blocker], _Kept(guidance.remedies.get(blocker, Remedy()), own))
    jobs = [job for blocker, job in private.items() if blocker not in failing]
    guidance.private.update(_private_repros(pool, title, jobs))
    return guidance


def add_subgraph_repros(pool: Workers, guidance: Guidance, repros: Iterable[Repro]) -> None:
    """One for each blocker, and by preference one that holds none of the user's values."""
    chosen = {each.blocker: each for each in sorted(repros, key=lambda each: not each.is_private)}
    found = {(blocker, PIECE): Explanation(repro=each.script) for blocker, each in chosen.items()}
    _confirm_repros(pool, found)
    for key, explanation in found.items():
        if not chosen[key[0]].is_private:
            guidance.explanations[key] = explanation
            guidance.remedies[key[0]] = Remedy()
        elif explanation.repro:
            guidance.private[key[0]] = explanation.repro


def _private_repros(pool: Workers, title: str, jobs: list[ExplainJob]) -> dict[str, str]:
    """Nothing else that these searches find is kept, since any of it may quote the values."""
    found = _answers(pool, title, [[job] for job in jobs]).explanations
    return {blocker: each.repro for (blocker, _), each in found.items() if each.repro}


def _search(
    pool: Workers,
    title: str,
    blockers: list[list[tuple[Case, Cause]]],
    verdicts: Mapping[str, Verdict],
    with_remedies: bool,
) -> Guidance:
    batches: list[list[ExplainJob | RemedyJob]]
    batches = [
        [*_explain_jobs(found), *[_remedy_job(found, verdicts)] * with_remedies]
        for found in blockers
    ]
    guidance = _answers(pool, title, batches)
    for found in blockers if with_remedies else ():
        key, cases = found[0][1].lowering.id, spread([case for case, _ in found])
        guidance.remedies[key] = replace(guidance.remedies[key], cases=cases)
    return guidance


def _answers(pool: Workers, title: str, batches: list[list[ExplainJob | RemedyJob]]) -> Guidance:
    guidance = Guidance()
    with progress(title, sum(map(len, batches))) as advance:
        while batches:
            again: list[list[ExplainJob | RemedyJob]] = []
            for done in pool.run(batches):
                if (job := _take(done, guidance)) is None:
                    advance()
                else:
                    again.append([job])
            batches = again
    _confirm_repros(pool, guidance.explanations)
    return guidance


def _size(case: Case) -> float:
    # Empty inputs make poor examples.
    sizes = [math.prod(spec.shape) or math.inf for spec in case.tensors]
    return sum(sizes)


def _explain_jobs(found: list[tuple[Case, Cause]]) -> list[ExplainJob]:
    """The smallest case of each way in which the blocker is reached."""
    ways = defaultdict(list)
    for case, cause in found:
        ways[case.call.op, cause.verdict, cause.lowering.kind].append((case, cause))
    return [
        # Each try at a hang would cost the whole timeout.
        ExplainJob(
            case,
            cause,
            search=cause.verdict != "timeout",
            spares=tuple(other for other, _ in rest[:_SPARES] if other.reader is None),
        )
        for (case, cause), *rest in list(ways.values())[:_REPROS]
    ]


def _remedy_job(found: list[tuple[Case, Cause]], verdicts: Mapping[str, Verdict]) -> RemedyJob:
    # No one cure can pass a case that has two causes, unless one of them is a CPU tensor.
    cases = [case for case, _ in found if len(verdicts[case.id].causes) == 1]
    mixed = (case for case, _ in found if verdicts[case.id].causes[0].lowering.kind == "placement")
    cases = cases or list(mixed)
    # What cures a call is mostly not met by a converter, whose own failures are cured apart.
    cases = [case for case in cases if not case.call.exported] or cases
    is_hang = any(cause.verdict == "timeout" for _, cause in found)
    lowerings = tuple(dict.fromkeys(cause.lowering for _, cause in found))
    return RemedyJob(found[0][1], () if is_hang else spread(cases), lowerings)


def spread(cases: list[Case]) -> tuple[Case, ...]:
    """The smallest cases, with each function and mode that reaches the blocker taking turns."""
    ways = defaultdict(list)
    for case in cases:
        ways[case.call.op, case.call.jit, bool(case.call.wrt)].append(case)
    turns = itertools.chain.from_iterable(itertools.zip_longest(*ways.values()))
    return tuple(itertools.islice(filter(None, turns), _CURE_CASES))


def _take(done: Done, guidance: Guidance) -> ExplainJob | None:
    """Store a job's result, or return the job that carries on after its worker was lost."""
    job, result = done.job, done.result
    if isinstance(job, RemedyJob):
        found = [note for note in (*done.notes, result) if isinstance(note, Remedy)]
        guidance.remedies[job.cause.lowering.id] = found[-1] if found else Remedy()
        return None
    if not isinstance(result, Lost):
        guidance.explanations[job.cause.lowering.id, job.case.id] = result
        return None
    if not job.search:
        obstacle = Explanation(obstacle=f"the worker {result.detail}")
        guidance.explanations[job.cause.lowering.id, job.case.id] = obstacle
        guidance.cut_short.add(job.cause.lowering.id)
        return None
    fatal = Tried(True if job.cause.verdict == "crash" else None)
    known = (*job.known, *(note for note in done.notes if isinstance(note, Tried)), fatal)
    goes_on = result.how == "crash" and len(known) <= _RESUMABLE_STEPS
    return replace(job, known=known, search=goes_on)


def _confirm_repros(pool: Workers, explanations: dict[tuple[str, str], Explanation]) -> None:
    """Offer only the repros that exit 1, each run in a worker that has done nothing else."""
    jobs = [
        [ReproJob(found.repro, key, found.verdict == "wrong")]
        for key, found in explanations.items()
        if found.repro
    ]
    for done in pool.run(jobs, single_use=True):
        for shown in (note for note in done.notes if isinstance(note, Shown)):
            explanations[done.job.key] = replace(explanations[done.job.key], **vars(shown))
        if done.result != 1:
            how = done.result.detail if isinstance(done.result, Lost) else "did not show the fault"
            triggers = explanations[done.job.key].triggers
            explanations[done.job.key] = Explanation(triggers, obstacle=f"a trial script {how}")
