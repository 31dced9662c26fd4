"""One build of a backend, as the gate on a change puts cases to it."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from opcov.backends.descriptors import describe
from opcov.cache.store import Store, digest
from opcov.cache.verdicts import Cache
from opcov.errors import OpcovError
from opcov.records.aiming import ExamineJob, How, Line, On, Seen, SettingJob
from opcov.records.backends import BackendInfo, Settings
from opcov.records.cases import Case
from opcov.records.jobs import Code, Survey
from opcov.records.verdicts import Cause, Verdict
from opcov.runtime.environments import BackendSpec
from opcov.runtime.local import DevicePool, worker_variables
from opcov.runtime.pool import Done, Lost, Server, StartError
from opcov.runtime.resources import Resources

T = TypeVar("T")
# The most cases on equal tensors that stay with one worker, to share what it compiled.
_BATCH = 32


def start_server(spec: BackendSpec, settings: Settings, scratch: Path, is_cached: bool) -> Server:
    """It imports torch at once, so that this overlaps with other work."""
    server = Server(scratch)
    variables = {"OPCOV_PROGRAMS": str(scratch)} | worker_variables(spec, scratch, is_cached)
    arguments = (spec.adapter, spec.name, settings)
    try:
        server.execute(spec.python, variables, "opcov.worker.builds:Builds", *arguments)
    except OSError as error:
        server.close()
        raise OpcovError(f"Cannot run {spec.python}: {error.strerror}.") from None
    return server


class Build:
    """Workers that import the backend from `root`. See `On` for "" and None."""

    def __init__(
        self, title: str, spec: BackendSpec, server: Server, root: str | None, resources: Resources
    ) -> None:
        self.title, self.spec, self.root = title, spec, root
        self._pool = DevicePool(server, resources)
        self.cache = Cache(Store(), None)
        self.deadline = math.inf
        # The setting that its cache goes by, until its own workers have confirmed it.
        self._assumed: Survey | None = None

    def run(
        self,
        batches: Iterable[Sequence[Any]],
        single_use: bool = False,
        tag: Callable[[Any], Hashable] | None = None,
        later: list[Any] | None = None,
    ) -> Iterator[Done]:
        orders = [[On(self.root, job, self.deadline) for job in batch] for batch in batches]
        if orders and (assumed := self._assumed):
            self._assumed = None
            if self.setting() != assumed:
                self._pool.later.is_in_doubt = True
        try:
            for done in self._pool.run(orders, single_use, tag and (lambda on: tag(on.job))):
                yield replace(done, job=done.job.job)
        except StartError as error:
            raise self._refusal(str(error)) from None

    def ask(self, job: object) -> Any:
        # The limit for one call says nothing about how long importing a build may take.
        limits = self._pool.limits
        self._pool.limits = replace(limits, seconds=max(limits.seconds, 120))
        (done,) = self.run([[job]])
        self._pool.limits = limits
        if isinstance(done.result, Lost | str):
            raise self._refusal(getattr(done.result, "text", str(done.result)))
        return done.result

    def describe(self) -> BackendInfo:
        info: BackendInfo = self.ask(None)
        if self.root and not Path(info.folder).is_relative_to(self.root):
            raise self._refusal(f"an import hook leads to {info.folder} instead")
        self._pool.runs_on(self.spec.name, info.platform)
        return info

    def setting(self) -> Survey | None:
        """All that its answers rest on, but for the code in `root`."""
        return self.ask(SettingJob(bool(self.root)))

    def use_cache(self, store: Store, setting: Survey | None, code: str) -> None:
        """The setting may be another build's, so that this one need not start."""
        if setting:
            self._assumed = setting if self.root else None
            key, parts = digest(f"gate {setting.key} {code}"), {**setting.parts, "the base": code}
            own = replace(
                setting, key=key, code=Code(code, code), parts=parts, later=self._pool.later
            )
            self.cache = Cache(store, own)

    def examine(
        self, cases: Iterable[Case], how: How, watched: frozenset[Line] = frozenset()
    ) -> dict[str, Seen]:
        """By case id. Those that the deadline cut off are absent."""
        found, groups = {}, defaultdict(list)
        for case in {case.id: case for case in cases}.values():
            if known := self.cache.recall(f"{how} {case.id}", Seen):
                found[case.id] = known
            else:
                groups[_shapes(case)].append(ExamineJob(case, how, watched))
        batches = [g[at : at + _BATCH] for g in groups.values() for at in range(0, len(g), _BATCH)]
        for done in self.run(sorted(batches, key=len, reverse=True), tag=_shapes_of_job):
            if isinstance(done.result, Lost):
                found[done.job.case.id] = Seen(verdict=_loss(done) if how != "trace" else None)
            elif isinstance(seen := done.result, Seen):
                found[done.job.case.id] = seen
                if seen.verdict is None or seen.verdict.repeatable:
                    self.cache.keep(f"{how} {done.job.case.id}", seen)
        return found

    def answers(
        self, jobs: Sequence[Any], kind: type[T], cache: Cache | None = None
    ) -> list[T | None]:
        """For each job its result, from the cache where possible. None if it gave none."""
        names, cache = {id(job): digest(repr(job)) for job in jobs}, cache or self.cache
        found = {name: cache.recall(name, kind) for name in names.values()}
        for done in self.run([job] for job in jobs if found[names[id(job)]] is None):
            if isinstance(done.result, str):
                raise OpcovError(f"PyTorch's OpInfo does not load: {done.result}")
            if done.result is not None and not isinstance(done.result, Lost):
                found[names[id(done.job)]] = done.result
                cache.keep(names[id(done.job)], done.result)
        return [found[names[id(job)]] for job in jobs]

    def rest(self) -> None:
        """End the workers, so that what follows gets fresh ones."""
        self._pool.retire_idle()

    def close(self) -> None:
        self.rest()
        self._pool.leave_device()

    def _refusal(self, why: str) -> OpcovError:
        name = self.spec.name
        way_out = f" `opcov env create {name}` builds an interpreter that has what it needs."
        return OpcovError(
            f"{name} does not start {self.title}, under {self.spec.python}: {why.rstrip('.')}."
            + (way_out if "No module" in why and describe(name).recipe else "")
        )


def _shapes(case: Case) -> Hashable:
    return tuple(sorted((spec.shape, spec.dtype) for spec in case.tensors))


def _shapes_of_job(job: ExamineJob) -> Hashable:
    return _shapes(job.case)


def _loss(done: Done) -> Verdict:
    outcome, text, lowering = done.result.outcome, done.result.text, done.last_stage.lowering
    if lowering is None:
        return Verdict("unchecked", f"outside the backend, {text}", repeatable=False)
    return Verdict(outcome, text, (Cause(lowering, outcome, text),), repeatable=False)
