"""Checking traced models on one backend: every distinct case, then each whole model."""

import contextlib
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from opcov.backends.registry import describe
from opcov.cache.store import Store
from opcov.cache.verdicts import Cache
from opcov.checking.integer_widths import with_widths_excused
from opcov.checking.provisional_ranking import ProvisionalRanking
from opcov.checking.repros_and_fixes import Guidance, add_subgraph_repros, gather
from opcov.checking.tracing import STORED, Traced
from opcov.checking.ways_out import with_ways_out
from opcov.checking.whole_models import WholeModelChecks
from opcov.errors import OpcovError
from opcov.records.backends import BackendInfo
from opcov.records.cases import Case
from opcov.records.jobs import (
    BUDGET,
    CONVERTED_AT_ONCE,
    WHOLE_MODEL_BUDGET,
    CaseJob,
    ProbeJob,
    Table,
    TableJob,
    TraceJob,
)
from opcov.records.options import Scope
from opcov.records.traces import Trace
from opcov.records.verdicts import Cause, State, Verdict, WholeModel
from opcov.records.whole_model_jobs import GraphJob
from opcov.runtime.dask_workers import ClusterWorkers
from opcov.runtime.environments import BackendSpec
from opcov.runtime.local_workers import LocalWorkers
from opcov.runtime.progress import progress
from opcov.runtime.resources import Resources
from opcov.runtime.worker_pool import Done, Lost, StartError

# How many like verdicts must hold up in workers of their own.
_ALONE = 4
_INTERRUPTED = "the run was interrupted"


@dataclass(frozen=True)
class Checked:
    info: BackendInfo
    verdicts: dict[str, Verdict]
    # By model and mode.
    whole_models: dict[tuple[str, str], WholeModel]
    guidance: Guidance
    # The cases whose verdicts came from the cache.
    cached: frozenset[str] = frozenset()
    # By the id of a model's case, its neighbours.
    probes: dict[str, tuple[Case, ...]] = field(default_factory=dict)


class BackendChecker:
    def __init__(
        self, spec: BackendSpec, scope: Scope, resources: Resources, scratch: Path
    ) -> None:
        self._spec = spec
        self._scope = scope
        self._is_cached = resources.cache
        self._info: BackendInfo | None = None
        self._store = Store()
        self.cached: set[str] = set()
        # What is left of a check that is interrupted: the verdicts beyond doubt, and whole models.
        self._settled: dict[str, Verdict] = {}
        self._checks: WholeModelChecks | None = None
        # By the id of a stand-in, the calls with the user's own values, by their ids.
        self._originals: dict[str, dict[str, Case]] = {}
        # By a library model's key and a mode, what the cache had of its whole-model check.
        self._whole_models: dict[tuple[str | None, str], WholeModel | None] = {}
        self._pool: LocalWorkers | ClusterWorkers = (
            ClusterWorkers(spec.text, scope, resources)
            if resources.scheduler
            else LocalWorkers(spec, scope, resources, scratch)
        )

    def close(self) -> None:
        self._store.close()
        self._pool.close()

    def describe(self) -> BackendInfo:
        """Wait until the backend has started."""
        if self._info is None:
            with self._starting():
                self._info = replace(self._pool.describe(), name=self._spec.label)
        return self._info

    def preload(self, libraries: Collection[str]) -> None:
        """Live runs will need these, and each worker would import them for itself."""
        if isinstance(self._pool, LocalWorkers):
            with self._starting():
                self._pool.preload(libraries)

    def check(self, models: Sequence[Traced], guides: bool) -> Checked:
        info, label = self.describe(), self._spec.label
        cases = cases_of(traced.trace for traced in models)
        for shared, own in (pair for traced in models for pair in traced.originals()):
            self._originals.setdefault(shared, {})[own.id] = own
        views = {(m.trace.model, mode): m for m in models for mode in self._scope.modes}
        known = {v: whole for v, m in views.items() if (whole := self._whole(m.key, v[1]))}
        checks = self._checks = WholeModelChecks(models, info.order_matters, known)
        probes = self.probes(cases.values())
        cases |= {case.id: case for found in probes.values() for case in found}
        provisional = ProvisionalRanking(label, (traced.trace for traced in models))
        verdicts = self.verdicts(cases.values(), checks, provisional)
        with self._starting():
            whole_models = checks.finish(self._pool, f"{label} whole models", verdicts)
        for (model, mode), traced in views.items():
            # An OpInfo sample is the whole of its model, and so its dtype is the result.
            if whole_models[model, mode].reason == STORED and not model.startswith("opinfo:"):
                terms = (whole_models[model, mode], traced.trace.modes[mode], verdicts)
                whole_models[model, mode] = with_widths_excused(*terms)
        guidance = self.guidance(cases, verdicts) if guides else Guidance()
        fresh = {view: traced for view, traced in views.items() if view not in known}
        if guides:
            evidence = (whole_models, verdicts, guidance, describe(label))
            with self._starting():
                whole_models = with_ways_out(self._pool, f"{label} ways out", fresh, *evidence)
        for view, traced in fresh.items():
            self._keep_whole(traced, view[1], whole_models[view], verdicts)
        if guides and (
            repros := [each for whole in whole_models.values() for each in whole.repros]
        ):
            with self._starting():
                add_subgraph_repros(self._pool, guidance, repros)
        self.rest()
        return Checked(info, verdicts, whole_models, guidance, frozenset(self.cached), probes)

    def so_far(self, models: Sequence[Traced]) -> Checked:
        """What an interrupted `check` had found. All else is unchecked."""
        unchecked = Verdict("unchecked", _INTERRUPTED, repeatable=False)
        cases = cases_of(traced.trace for traced in models)
        verdicts = {case: self._settled.get(case, unchecked) for case in cases}
        checks = self._checks or WholeModelChecks(models, order_matters=False, known={})
        whole_models = checks.so_far(_INTERRUPTED)
        return Checked(self.describe(), verdicts, whole_models, Guidance(), frozenset(self.cached))

    def why_uncached(self) -> str | None:
        """Every run is noted, since the next one is compared with it."""
        info = self.describe()
        why = self._cache.why_empty(f"{info.name} {info.python}")
        return None if self.cached else why

    def knows_whole(self, key: str) -> bool:
        return all(self._whole(key, mode) for mode in self._scope.modes)

    def _whole(self, key: str | None, mode: str) -> WholeModel | None:
        if key and (key, mode) not in self._whole_models:
            self._whole_models[key, mode] = self._cache.whole(f"{key} {mode}")
        return self._whole_models.get((key, mode))

    def _keep_whole(
        self, model: Traced, mode: str, whole: WholeModel, verdicts: Mapping[str, Verdict]
    ) -> None:
        """It rests on all that its cases do, since their verdicts steer it."""
        own = [verdicts[use.case.id] for use in model.trace.modes[mode].uses]
        is_lost = any(f.cause.verdict in ("crash", "timeout") for f in whole.findings)
        if model.key and not is_lost and all(verdict.repeatable for verdict in own):
            asked = {*whole.asked, *(key for verdict in own for key in verdict.asked)}
            self._cache.keep_whole(f"{model.key} {mode}", replace(whole, asked=(*sorted(asked),)))

    def verdicts(
        self,
        cases: Iterable[Case],
        checks: WholeModelChecks | None = None,
        provisional: ProvisionalRanking | None = None,
    ) -> dict[str, Verdict]:
        """Whole-model checks run between the cases, as these allow."""
        checks = checks or WholeModelChecks((), order_matters=False, known={})
        by_id = {case.id: case for case in cases}
        # A converted model reuses nothing that its calls were converted to.
        owners = {c: model for c, model in checks.owners.items() if not by_id[c].call.exported}
        verdicts = self._recalled(by_id, owners.keys() | checks.settled)
        self.cached.update(verdicts)
        self._settled.update(verdicts)
        wanted = {case.id: case for case in by_id.values() if case.id not in verdicts}
        # A model that runs live keeps its cases with one worker, which then has them compiled.
        telling = provisional.telling_cases() if provisional else ()
        early = [wanted.pop(case) for case in telling if case in wanted and case not in owners]
        batches = self._prepared(in_batches(wanted.values(), owners, self._scope.full_size))
        is_suspect = ("wrong", "error") if self.describe().order_matters else ()
        doubted, later = [], list[GraphJob]()
        # Models whose cases are all known have no worker to follow, and are left for last.
        checks.after(verdicts, verdicts)
        with (
            self._starting(),
            progress(f"{self._spec.label} cases", len(early) + len(wanted)) as advance,
        ):
            for done in self._likeliest_failures_first(early, batches, checks, later):
                if isinstance(done.job, GraphJob):
                    checks.take(done)
                    continue
                verdict = verdicts[done.job.case.id] = _verdict(done)
                if isinstance(done.result, Lost) and done.job.ahead:
                    doubted.append(replace(done.job, ahead=()))
                elif isinstance(done.result, Lost) and done.result.how != "timeout":
                    doubted.append(replace(done.job, after_crash=True))
                elif verdict.outcome in is_suspect:
                    doubted.append(done.job)
                else:
                    self._keep(done.job, verdict)
                    later += checks.after([done.job.case.id], verdicts)
                advance(*(f"{cause.lowering.op} ({cause.verdict})" for cause in verdict.causes))
                if provisional:
                    provisional.show(verdicts)
            # An earlier case may have damaged or filled the worker, so ask a fresh one.
            for done in self._pool.run([[job] for job in doubted], single_use=True):
                verdict = _verdict(done)
                if verdict.outcome != verdicts[done.job.case.id].outcome:
                    verdict = replace(
                        verdict, notes=(*verdict.notes, "it failed after other cases")
                    )
                verdicts[done.job.case.id] = verdict
                self._keep(done.job, verdict)
        return verdicts

    def _likeliest_failures_first(
        self,
        early: Sequence[Case],
        batches: list[list[CaseJob]],
        checks: WholeModelChecks,
        later: list[GraphJob],
    ) -> Iterator[Done]:
        """The early cases that look wrong when only traced, then the others, then the batches."""
        jobs = {c.id: self._with_originals(CaseJob(c, False, self._scope.full_size)) for c in early}
        # A cluster has the workers to run them all at once.
        traced = early if isinstance(self._pool, LocalWorkers) else ()
        suspects: list[CaseJob] = []
        for done in self._pool.run([[TraceJob(case)] for case in traced], later=suspects):
            if isinstance(done.job, CaseJob):
                yield done
            elif done.result:
                suspects.append(jobs.pop(done.job.case.id))
        first = _converted_together([[job] for job in jobs.values()])
        yield from self._pool.run([*first, *batches], tag=checks.tag, later=later)

    def _prepared(self, batches: list[list[CaseJob]]) -> list[list[CaseJob]]:
        return _converted_together([list(map(self._with_originals, batch)) for batch in batches])

    def _with_originals(self, job: CaseJob) -> CaseJob:
        return replace(job, originals=self._originals_of(job.case.id))

    def _originals_of(self, case: str) -> tuple[Case, ...]:
        return tuple(self._originals.get(case, {}).values())

    def _recalled(self, cases: Collection[str], owned: Collection[str]) -> dict[str, Verdict]:
        def stored(ids: Iterable[str], budget: int) -> dict[str, Verdict]:
            named = {self._name(case, budget): case for case in ids}
            return {named[name]: found for name, found in self._cache.verdicts(named).items()}

        usual = stored(cases, BUDGET).items()
        found = {c: v for c, v in usual if c not in owned or not _is_between_budgets(v)}
        return found | stored((c for c in cases if c in owned), WHOLE_MODEL_BUDGET)

    def _keep(self, job: CaseJob, verdict: Verdict) -> None:
        self._settled[job.case.id] = verdict
        budget = job.budget if _is_between_budgets(verdict) else BUDGET
        self._cache.keep_verdict(self._name(job.case.id, budget), verdict)

    def afresh(self, cases: Iterable[Case], verdicts: Mapping[str, Verdict]) -> dict[str, Verdict]:
        """Run cases again in fresh workers. One that ends otherwise leaves the cache.

        Each has a worker to itself, until a few with the same verdict and cause have held up so.
        """
        alike: dict[State, list[CaseJob]] = defaultdict(list)
        for case in cases:
            state = verdicts[case.id].state
            job = CaseJob(case, state.outcome == "crash", self._scope.full_size, before=state)
            alike[state].append(job)
        again: dict[str, Verdict] = {}
        total = sum(map(len, alike.values()))
        with self._starting(), progress(f"{self._spec.label} reruns", total) as advance:

            def run(jobs: Iterable[CaseJob], single_use: bool) -> None:
                for done in self._pool.run([[job] for job in jobs], single_use):
                    verdict = again[done.job.case.id] = _verdict(done)
                    if verdict.state != done.job.before:
                        self._cache.forget(self._name(done.job.case.id, BUDGET))
                    advance()

            run((job for jobs in alike.values() for job in jobs[:_ALONE]), single_use=True)
            alone, together = list[CaseJob](), list[CaseJob]()
            for state, jobs in alike.items():
                held = all(again[job.case.id].state == state for job in jobs[:_ALONE])
                shares = held and not self.describe().order_matters
                (together if shares else alone).extend(jobs[_ALONE:])
            run(alone, single_use=True)
            run(together, single_use=False)
        return again

    def probes(self, cases: Iterable[Case]) -> dict[str, tuple[Case, ...]]:
        """The neighbours of the smallest case of each kind of call."""
        found, jobs = {}, []
        for case in _one_of_each_kind(cases) if self._scope.probe else ():
            if (known := self._cache.recall(f"probes {case.id}", tuple[Case, ...])) is None:
                jobs.append([ProbeJob(case)])
            found[case.id] = known or ()
        with self._starting(), progress(f"{self._spec.label} probes", len(jobs)) as advance:
            for done in self._pool.run(jobs):
                if not isinstance(done.result, Lost):
                    found[done.job.case.id] = done.result
                    self._cache.keep(f"probes {done.job.case.id}", done.result)
                advance()
        return found

    def guidance(
        self, cases: Mapping[str, Case], verdicts: Mapping[str, Verdict], with_remedies: bool = True
    ) -> Guidance:
        private = {
            case: self._originals[case][original]
            for case in cases
            if (original := verdicts[case].shown_by)
        }
        with self._starting():
            title = f"{self._spec.label} guides"
            return gather(self._pool, title, cases, verdicts, self._cache, with_remedies, private)

    def run(self, batches: Iterable[Sequence[object]], single_use: bool = False) -> Iterator[Done]:
        """Hand any jobs to the backend's workers."""
        with self._starting():
            yield from self._pool.run(batches, single_use)

    def table(self, ops: Iterable[str]) -> Table:
        (done,) = self.run([[TableJob(tuple(ops))]])
        if isinstance(done.result, Lost):
            raise OpcovError(f"{self._spec.label} did not list its ops: {done.result.text}.")
        return done.result

    def rest(self) -> None:
        """Give the workers' memory back."""
        with self._starting():
            self._pool.retire_idle()

    @cached_property
    def _cache(self) -> Cache:
        self.describe()
        with self._starting():
            return Cache(self._store, self._pool.survey() if self._is_cached else None)

    def _name(self, case: str, budget: int) -> str:
        ids = " ".join((case, *self._originals.get(case, ())))
        return f"{ids} {'full' if self._scope.full_size else budget}"

    @contextlib.contextmanager
    def _starting(self) -> Iterator[None]:
        try:
            yield
        except StartError as error:
            name, python = self._spec.name, self._spec.python or "a node's interpreter"
            way_out = f" `opcov env create {name}` builds an interpreter that works."
            raise OpcovError(
                f"{name} does not start under {python}: {str(error).rstrip('.')}."
                + (way_out if describe(name).recipe else "")
            ) from None


def cases_of(traces: Iterable[Trace]) -> dict[str, Case]:
    recordings = (recording for trace in traces for recording in trace.modes.values())
    return {use.case.id: use.case for recording in recordings for use in recording.uses}


def in_batches(
    cases: Iterable[Case], owners: Mapping[str, str], full_size: bool
) -> list[list[CaseJob]]:
    """Cases on equal tensors tend to compile the same program, so one worker gets them all."""
    groups = defaultdict(list)
    for case in cases:
        shapes = tuple(sorted(spec.shape for spec in case.tensors))
        budget = WHOLE_MODEL_BUDGET if case.id in owners else BUDGET
        groups[shapes, owners.get(case.id)].append(CaseJob(case, False, full_size, budget))
    # The largest models and cases go first, so that no worker is left alone with one at the end.
    counts = Counter(owner for (_, owner), jobs in groups.items() for _ in jobs)
    order = sorted(groups, key=lambda key: (-counts[key[1]], -sum(map(math.prod, key[0]))))
    return [groups[key] for key in order]


def _converted_together(batches: list[list[CaseJob]]) -> list[list[CaseJob]]:
    """An op's calls tend to fail together, so they are kept from splitting other ops' batches."""
    jobs = [job for batch in batches for job in batch if job.case.call.exported]
    jobs.sort(key=lambda job: job.case.call.op)
    parts = (jobs[at : at + CONVERTED_AT_ONCE] for at in range(0, len(jobs), CONVERTED_AT_ONCE))
    others = ([job for job in batch if not job.case.call.exported] for batch in batches)
    return [
        *filter(None, others),
        *(
            [replace(part[0], ahead=ahead), *part[1:]]
            for part in parts
            for ahead in [tuple(case for job in part for case in job.originals or (job.case,))]
        ),
    ]


def _is_between_budgets(verdict: Verdict) -> bool:
    return BUDGET < verdict.size <= WHOLE_MODEL_BUDGET


def _one_of_each_kind(cases: Iterable[Case]) -> Iterable[Case]:
    kinds: dict[object, Case] = {}
    for case in sorted(
        cases, key=lambda c: (sum(math.prod(t.shape) or math.inf for t in c.tensors), c.id)
    ):
        call, tensors = case.call, tuple((len(t.shape), t.dtype) for t in case.tensors)
        if case.unchecked is None and case.reader is None and not call.vmap:
            how = (call.jit, call.exported, call.wrt)
            kinds.setdefault((call.op, len(call.args), *call.kwargs, tensors, how), case)
    return kinds.values()


def _verdict(done: Done) -> Verdict:
    if not isinstance(done.result, Lost):
        return replace(done.result, seconds=done.seconds)
    outcome, detail, lowering = done.result.outcome, done.result.text, done.last_stage.lowering
    verdict = next((note.verdict for note in done.notes if note.verdict), None)
    if verdict is None and lowering is not None:
        verdict = Verdict(outcome, detail, (Cause(lowering, outcome, detail),))
    verdict = verdict or Verdict("unchecked", f"outside the backend, {detail}")
    return replace(verdict, seconds=done.seconds, repeatable=False)
