"""One build of a backend, as the gate puts cases to it."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from opcov.backends.registry import describe
from opcov.cache.store import Store, digest
from opcov.cache.verdicts import Cache
from opcov.errors import OpcovError
from opcov.records.backends import BackendInfo, Settings
from opcov.records.cases import Case
from opcov.records.gate import (
    CarefulJob,
    Examination,
    ExamineJob,
    How,
    MadeCases,
    OnBuild,
    SettingJob,
    Span,
    Started,
    StartJob,
)
from opcov.records.jobs import Code, Survey
from opcov.records.verdicts import FAILURES, Cause, Verdict
from opcov.runtime.environments import BackendSpec
from opcov.runtime.local_workers import DevicePool, worker_variables
from opcov.runtime.resources import Resources
from opcov.runtime.worker_pool import Done, Lost, Server, StartError

T = TypeVar("T")
# The most cases on equal tensors that stay with one worker, to share what it compiled.
_BATCH = 32


def start_server(spec: BackendSpec, settings: Settings, scratch: Path, is_cached: bool) -> Server:
    """It imports torch at once, so that this overlaps with other work."""
    server = Server(scratch)
    variables = {"OPCOV_PROGRAMS": str(scratch)} | worker_variables(spec, scratch, is_cached)
    arguments = (spec.adapter, spec.name, settings)
    try:
        server.execute(spec.python, variables, "opcov.worker.gate.builds:Builds", *arguments)
    except OSError as error:
        server.close()
        raise OpcovError(f"Cannot run {spec.python}: {error.strerror}.") from None
    return server


class Build:
    """Workers that import the backend from `root`. See `OnBuild` for "" and None."""

    def __init__(
        self, title: str, spec: BackendSpec, server: Server, root: str | None, resources: Resources
    ) -> None:
        self.title, self.spec, self.root = title, spec, root
        self.converts = describe(spec.name).is_converter
        self._pool = DevicePool(server, resources)
        self.cache = Cache(Store(), None)
        self.deadline, self.is_head = math.inf, False
        # The setting that its cache goes by, until its own workers have confirmed it.
        self._assumed: Survey | None = None

    def run(
        self,
        batches: Iterable[Sequence[Any]],
        single_use: bool = False,
        tag: Callable[[Any], Hashable] | None = None,
        later: list[Any] | None = None,
    ) -> Iterator[Done]:
        orders = [[OnBuild(self.root, job, self.deadline) for job in batch] for batch in batches]
        if orders and (assumed := self._assumed):
            self._assumed = None
            if self.setting() != assumed:
                self._pool.later.is_in_doubt = True
        try:
            for done in self._pool.run(orders, single_use, tag and (lambda on: tag(on.job))):
                yield replace(done, job=done.job.job)
        except StartError as error:
            raise self.refusal(str(error)) from None

    def ask(self, job: object) -> Any:
        result = self._patiently(job)
        if isinstance(result, Lost | str):
            raise self.refusal(getattr(result, "text", str(result)))
        return result

    def start(self, watched: frozenset[Span], modules: Sequence[str]) -> Started:
        """Import it, and some more of its modules, in a worker that does nothing else."""
        result = self._patiently(StartJob(watched, tuple(modules)), single_use=True)
        return Started({"": result.text}) if isinstance(result, Lost) else result

    def _patiently(self, job: object, single_use: bool = False) -> Any:
        # The limit for one call says nothing about how long importing a build may take.
        limits, deadline = self._pool.limits, self.deadline
        self._pool.limits, self.deadline = (
            replace(limits, seconds=max(limits.seconds, 120)),
            math.inf,
        )
        (done,) = self.run([[job]], single_use)
        self._pool.limits, self.deadline = limits, deadline
        return done.result

    def describe(self) -> BackendInfo:
        info: BackendInfo = self.ask(None)
        self._pool.runs_on(self.spec.name, info.platform)
        return info

    def setting(self) -> Survey | None:
        """All that its answers rest on, but for the code in `root`."""
        return self.ask(SettingJob(bool(self.root)))

    def use_cache(self, store: Store, setting: Survey | None, code: str) -> None:
        """The setting may be another build's, so that this one need not start."""
        if setting:
            self._assumed = setting if self.root and not self.is_head else None
            key, parts = digest(f"gate {setting.key} {code}"), {**setting.parts, "the base": code}
            own = replace(
                setting, key=key, code=Code(code, code), parts=parts, later=self._pool.later
            )
            self.cache = Cache(store, own)

    def examine(
        self, cases: Iterable[Case], how: How, watched: frozenset[Span] = frozenset()
    ) -> dict[str, Examination]:
        """By case id. Those that the deadline cut off are absent."""
        found, groups, name = {}, defaultdict(list), how.replace("glance", "run")

        def is_whole(seen: Examination) -> bool:
            """A glance is a run, but for a random op."""
            return how != "glance" or not (seen.verdict and seen.verdict.rule == "random")

        for case in {case.id: case for case in cases}.values():
            known = None if watched else self.cache.recall(f"{name} {case.id}", Examination)
            if known and is_whole(known):
                found[case.id] = known
            else:
                groups[_shapes(case)].append(ExamineJob(case, how, watched, self.root or ""))
        batches = [g[at : at + _BATCH] for g in groups.values() for at in range(0, len(g), _BATCH)]
        # What runs while many cases are converted at once could be put down to none of them.
        if self.converts and how in ("glance", "run") and not watched:
            batches = _converted_together([job for batch in batches for job in batch])
        for done in self._examined(sorted(batches, key=len, reverse=True)):
            if isinstance(done.result, Lost):
                found[done.job.case.id] = seen_of_loss(done) if how != "trace" else Examination()
            elif isinstance(seen := done.result, Examination):
                found[done.job.case.id] = seen
                # Today's head is tomorrow's base, where a failure that is not one would excuse any.
                outcome = seen.verdict.outcome if seen.verdict else "ok"
                is_sure = outcome not in FAILURES or not self.is_head
                if is_sure and is_whole(seen) and (seen.verdict is None or seen.verdict.repeatable):
                    self.cache.keep(f"{name} {done.job.case.id}", replace(seen, executed=()))
        return found

    def _examined(self, batches: list[list[ExamineJob]]) -> Iterator[Done]:
        """A case is not at fault for the loss of a worker that was converting others with it."""
        again = []
        for done in self.run(batches, tag=_shapes_of_job):
            if isinstance(done.result, Lost) and done.job.ahead:
                again.append([replace(done.job, ahead=())])
            else:
                yield done
        yield from self.run(again) if again else ()

    def answers(self, jobs: Sequence[Any], kind: type[T]) -> list[T | str | None]:
        """For each job its result, or why it has none. None if the deadline came first."""
        names = {id(job): digest(repr(job)) for job in jobs}
        found: dict[str, Any] = {name: self.cache.recall(name, kind) for name in names.values()}
        waiting = {names[id(job)]: job for job in jobs if found[names[id(job)]] is None}
        answered = list(self.run([job] for job in waiting.values()))
        # An invalid input can kill PyTorch, at once or in a later job of that worker.
        lost = (e.job for e in answered if isinstance(e.result, Lost) and e.result.how == "crash")
        again = self.run([[CarefulJob(job)] for job in lost], single_use=True)
        for done in (*answered, *(replace(each, job=each.job.job) for each in again)):
            result, name = done.result, names[id(done.job)]
            found[name] = result.text if isinstance(result, Lost) else result
            if not (isinstance(found[name], str | None) or getattr(result, "error", None)):
                self.cache.keep(name, result)
        return [found[names[id(job)]] for job in jobs]

    def make(self, jobs: Sequence[Any]) -> list[MadeCases | None]:
        return [
            MadeCases((), a) if isinstance(a, str) else a for a in self.answers(jobs, MadeCases)
        ]

    def rest(self) -> None:
        """End the workers, so that what follows gets fresh ones."""
        self._pool.retire_idle()

    def close(self) -> None:
        self.rest()
        self._pool.leave_device()

    def refusal(self, why: str) -> OpcovError:
        name = self.spec.name
        way_out = f" `opcov env create {name}` builds an interpreter that has what it needs."
        return OpcovError(
            f"{name} does not start {self.title}, under {self.spec.python}: {why.rstrip('.')}."
            + (way_out if "No module" in why and describe(name).recipe else "")
        )


def _converted_together(jobs: list[ExamineJob]) -> list[list[ExamineJob]]:
    jobs = sorted(jobs, key=lambda job: job.case.call.op)
    parts = (jobs[at : at + _BATCH] for at in range(0, len(jobs), _BATCH))
    return [[replace(p[0], ahead=tuple(job.case for job in p)), *p[1:]] for p in parts]


def _shapes(case: Case) -> Hashable:
    return tuple(sorted((spec.shape, spec.dtype) for spec in case.tensors))


def _shapes_of_job(job: ExamineJob) -> Hashable:
    return _shapes(job.case)


def seen_of_loss(done: Done) -> Examination:
    outcome, text, lowering = done.result.outcome, done.result.text, done.last_stage.lowering
    verdict = Verdict("unchecked", f"outside the backend, {text}", repeatable=False)
    if lowering is not None:
        verdict = Verdict(outcome, text, (Cause(lowering, outcome, text),), repeatable=False)
    return Examination(verdict=verdict, is_lost=lowering is None or done.result.how != "crash")
