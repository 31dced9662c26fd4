"""A model's live run by each route, and what its outcome means beside the known blockers."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import torch

from opcov.backends.routes import Route, Routes
from opcov.calls.arguments import Unsupported
from opcov.calls.graph import Graph, Step
from opcov.records.names import base_name
from opcov.records.traces import Site
from opcov.records.verdicts import Finding, RouteResult, WholeModel
from opcov.records.wholes import Blueprint, GraphJob
from opcov.tracers.recording.sites import frames_of, source_line
from opcov.worker.backend import Backend
from opcov.worker.judge.assess import Uncheckable
from opcov.worker.judge.blame import as_trial
from opcov.worker.judge.verdicts import check_trial
from opcov.worker.live.diagnosis import Diagnosis
from opcov.worker.live.running import AGAIN, Runner, Twist
from opcov.worker.live.trials import Failure, Report, Trials
from opcov.worker.live.values import NOT_FINITE
from opcov.worker.live.watching import Log
from opcov.worker.replay.check import first_differences
from opcov.worker.replay.hazards import hazards_of

# Calls that move a tensor, whose result a watcher could not place.
_MOVES = ("to", "cpu", "type", "type_as", "cuda", "numpy")


class LiveRun:
    """Raises Unavailable where the model cannot be built, or run on the CPU, beside the backend."""

    def __init__(self, backend: Backend, graph: Graph, job: GraphJob, routes: Routes) -> None:
        assert isinstance(job.blueprint, Blueprint)
        self._backend, self._graph, self._job, self._routes = backend, graph, job, routes
        self._route, *self._others = routes.of(job.mode)
        self._runner = Runner(backend, routes, job.blueprint, job.mode)
        has_autocast = any(step.call.autocast for step in graph.steps)
        self._trials = Trials(self._runner, routes, job.mode, has_autocast)
        # By failing case, the steps that it stands for.
        self._failing = defaultdict(list)
        for step in graph.steps:
            for case in job.failing.intersection((step.case, *step.alias_cases)):
                self._failing[case].append(step)

    def check(self) -> WholeModel:
        whole = self._main()
        # Another route blocks nothing, even if it takes the worker down.
        self._backend.notify(whole)
        others = (self._result(r, self._trials.run(r, Twist()).failure) for r in self._others)
        return replace(whole, routes=(*whole.routes, *others))

    def _main(self) -> WholeModel:
        plain = None if self._job.fatal else self._trials.run(self._route, Twist())
        if plain and plain.failure and plain.failure.error:
            self._runner.refuse_if_route_is_broken(self._route, plain.failure.error)
        if plain and not plain.failure:
            findings = tuple(self._novel_findings(plain.log))
            excused = self._unmade(plain.log) | self._job.loud
            return self._whole(plain, None, findings, excused)
        steps = (step for found in self._failing.values() for step in found)
        twist = Twist(frozenset(step.signature for step in steps if self._is_seen(step)))
        rest = self._trials.run(self._route, twist) if twist.steered or not plain else plain
        met = set(rest.log.sites).intersection(twist.steered or ())
        # With a gradient's only path steered, say, there is nothing left to compare.
        is_unsteerable = bool(twist.steered and rest.caveat and not met)
        if plain and not met:
            rest, twist = plain, Twist()
        excused = self._unmade(rest.log)
        known = self._failing.keys() - excused
        failure = plain.failure if plain else Failure("a call is fatal") if met else rest.failure
        if not rest.failure:
            return self._whole(rest, failure, (), excused)
        if known and is_unsteerable:
            return self._whole(rest, failure, (), excused, is_conclusive=False)
        return self._behind(rest, twist, failure, excused, known)

    def _behind(
        self,
        rest: Report,
        twist: Twist,
        failure: Failure | None,
        excused: frozenset[str],
        known: set[str],
    ) -> WholeModel:
        """What is still wrong once the known blockers take the CPU's results."""
        assert rest.failure is not None
        findings, pinned = tuple(self._novel_findings(rest.log)), set[int]()
        with contextlib.suppress(Exception):
            replayed, pinned = first_differences(self._backend, self._graph, self._job)
            findings += tuple(f for f in replayed if self._reaches(rest.log, f))
        # A fault that could not be steered around may be all that there is.
        steps = [(case, step) for case in known for step in self._failing[case]]
        if findings or any(case != s.case or not self._is_seen(s) for case, s in steps):
            return self._whole(rest, failure, findings, excused, is_conclusive=False)
        if lenient := self._with_leeway(rest.failure, twist, pinned):
            excused = excused if known else excused | self._job.loud
            return self._whole(lenient, failure if known else None, (), excused)
        diagnosis = Diagnosis(self._runner, self._trials, self._routes, self._route)
        return self._whole(rest, failure, tuple(diagnosis.findings(rest, twist)), excused)

    def _with_leeway(self, failure: Failure, twist: Twist, pinned: set[int]) -> Report | None:
        """A passing run, if the difference lay in ties, signs, steps or kinks, which are free."""
        if not failure.name or failure.name.startswith(AGAIN):
            return None
        steps = (self._graph.steps[index] for index in pinned)
        # A steered call passes no gradient on, which would hide the faults before it.
        free = {s.signature for s in steps if self._is_seen(s) and not self._has_gradient(s)}
        twists = (
            [replace(twist, steered=frozenset((*free, *(twist.steered or ()))))] if free else []
        )
        if self._job.mode.differentiates and NOT_FINITE not in failure.text:
            twists.append(replace(twists[-1] if twists else twist, nudged=True))
        # Such a route is steered without its compiler, so the difference must show there too.
        if twists and not (self._route.is_watchable or twist.steered):
            twists *= bool(self._trials.run(self._routes.eager, twist).failure)
        reports = (self._trials.run(self._route, each) for each in twists)
        return next((report for report in reports if not (report.failure or report.caveat)), None)

    def _has_gradient(self, step: Step) -> bool:
        return bool(step.call.wrt and self._graph.inexact.intersection(step.call.outputs))

    def _is_seen(self, step: Step) -> bool:
        """Whether a watcher meets the call, and can stand in for it."""
        op, name = step.call.op, base_name(step.call.op)
        is_overridden = op.startswith("torch.Tensor.") and name in self._runner.own_methods
        is_hidden = op.startswith("aten.") or op.endswith("__set__") or step.call.vmap
        is_property = op.startswith("torch.Tensor.") and not callable(
            getattr(torch.Tensor, name, id)
        )
        return bool(step.signature) and not (
            is_overridden or is_hidden or is_property or name in _MOVES
        )

    def _is_made(self, log: Log, step: Step) -> bool:
        """Only a run that got to its end shows that a call is not."""
        return step.signature in log.sites or not (log.finished and self._is_seen(step))

    def _unmade(self, log: Log) -> frozenset[str]:
        made = functools.partial(self._is_made, log)
        return frozenset(case for case, steps in self._failing.items() if not any(map(made, steps)))

    def _reaches(self, log: Log, finding: Finding) -> bool:
        steps = (s for s in self._graph.steps if (s.call.op, s.site) == (finding.op, finding.site))
        return any(self._is_made(log, step) for step in steps)

    def _novel_findings(self, log: Log) -> Iterator[Finding]:
        """The faults of calls that the model makes on the backend alone."""
        for inner in (each for each in log.novel if base_name(each.lowering.op) not in _MOVES):
            with contextlib.suppress(Uncheckable, Unsupported):
                verdict = check_trial(self._backend, as_trial(inner))
                site = Site(source=log.sites[inner.lowering.id])
                if verdict.outcome == "wrong" or log.raised_in == inner.lowering.id:
                    yield from (Finding(cause, inner.lowering.op, site) for cause in verdict.causes)

    def _whole(
        self,
        report: Report,
        failure: Failure | None,
        findings: tuple[Finding, ...],
        excused: frozenset[str],
        is_conclusive: bool = True,
    ) -> WholeModel:
        caveat = report.caveat and f"its values were not compared: {report.caveat}"
        mode, is_lazy = self._job.mode, self._backend.adapter.is_lazy
        hazards = hazards_of(self._graph, mode, is_lazy, lambda s: self._is_made(report.log, s))
        return WholeModel(
            "failed" if findings else "passed",
            caveat,
            findings,
            "live",
            (self._result(self._route, failure),),
            tuple(hazards),
            excused=excused,
            is_conclusive=is_conclusive and not (caveat or report.failure),
        )

    def _result(self, route: Route, failure: Failure | None) -> RouteResult:
        if failure is None:
            return RouteResult(route.name, "passed")
        where = source_line(frames_of(failure.error), self._runner.foreign) if failure.error else ""
        return RouteResult(route.name, "failed", failure.text + f" (at {where})" * bool(where))
