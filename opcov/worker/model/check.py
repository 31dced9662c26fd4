"""One subject by a mode's main route, and what its outcome means beside the failing cases."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace

from opcov.backends.routes import Route, Routes
from opcov.calls.arguments import Unsupported
from opcov.calls.graph import Graph
from opcov.errors import one_line
from opcov.records.modes import Mode
from opcov.records.op_names import base_name
from opcov.records.traces import Site
from opcov.records.verdicts import (
    Excuse,
    Finding,
    RouteResult,
    WholeModel,
)
from opcov.records.whole_model_jobs import GraphJob, ModelSource
from opcov.tracers.recording.call_sites import frames_of, source_line
from opcov.worker.backend import Backend
from opcov.worker.judge.assess import Uncheckable
from opcov.worker.judge.blame import as_trial
from opcov.worker.judge.verdicts import check_trial
from opcov.worker.model.call_interception import Log, Steering
from opcov.worker.model.findings import in_subgraph, place_of
from opcov.worker.model.harmless_faults import harmless_cases
from opcov.worker.model.hazards import hazards_of
from opcov.worker.model.locate_fault import Locator
from opcov.worker.model.lockstep import LockStep
from opcov.worker.model.replay import Replay, lost_write
from opcov.worker.model.route_comparison import MOVES, RESULTS, Report, Trials
from opcov.worker.model.running import Runner, RunVariant
from opcov.worker.model.subject import BrokenRoute, Live, LiveModel, Subject, Unavailable

BEHIND = "a blocker could not be stepped around, so nothing is known of what lies behind it"
# For a job with no model to build, and so with no time set for that.
_SECONDS = 600
# Calls that are only imprecise excuse this much error in the whole, and no more.
_IMPRECISE = 0.1


class ModelCheck:
    """Of the real module if there is one, and otherwise of its recorded calls.

    Raises Unavailable where the subject cannot be run on the CPU beside the backend.
    """

    live_trials_class = Trials

    def __init__(
        self,
        backend: Backend,
        graph: Graph,
        job: GraphJob,
        routes: Routes,
        live: Live | None,
        settle: Callable[[WholeModel], None],
    ) -> None:
        """`settle` is told what is known so far, in case the worker does not live to say more."""
        self._backend, self._graph, self._job, self._routes = backend, graph, job, routes
        self._live, self._settle, self._mode = live, settle, job.mode
        self._route, *self._others = self._routes_of(job)
        self._live_trials = self._trials_of(live, job.mode) if live else None
        self._trials = self._live_trials
        # A run that raises nothing has not met these.
        self._not_met: dict[str, Excuse] = dict.fromkeys(job.loud, "not_met")
        # By failing case, the steps that it stands for.
        self._failing: dict[str, list[int]] = defaultdict(list)
        for index, step in enumerate(graph.steps):
            for case in job.failing.intersection((step.case, *step.alias_cases)):
                self._failing[case].append(index if case == step.case else lost_write(index))

    def by_main_route(self) -> WholeModel:
        job = self._job
        harmless = harmless_cases(self._backend, self._graph, job)
        plain = self._attempt(()) if self._live and not job.fatal else None
        if plain and plain.grade != "wrong":
            excused = self._not_met | self._unmade(plain.log)
            excused |= harmless if plain.grade == "right" else {}
            return self._whole(plain, plain, excused, tuple(self._novel_findings(plain.log)))
        not_met = self._not_met if plain and not (plain.error or plain.log.raised_in) else {}
        for case in not_met:
            self._failing.pop(case, None)
        rest = self._around(self._failing.keys() - harmless.keys(), plain)
        if rest.grade == "wrong" and harmless:
            rest = self._around(self._failing.keys(), rest)
            # If the failure goes with them, they were not harmless after all.
            harmless = harmless if rest.grade == "wrong" else {}
        excused = not_met | self._unmade(rest.log)
        excused |= harmless if rest.grade != "undecided" else {}
        known = self._failing.keys() - excused.keys()
        first = plain or (Report("wrong", "a call of it fails") if known else rest)
        # An argument of a call that is avoided may be unreadable, as a faulty view is.
        is_stuck = rest.error and rest.log.raised_in in rest.variant.steering.avoided
        if (rest.grade == "undecided" or is_stuck) and known and self._live:
            return self._behind_blockers(first, rest, excused)
        if rest.grade != "wrong":
            return self._whole(first, rest, excused)
        return self._of_failure(first, rest, excused, known)

    def by_other_routes(self) -> Iterator[RouteResult]:
        """They block nothing."""
        for route in self._others:
            try:
                if self._live_trials:
                    yield self._result(route, self._live_trials.run(route, RunVariant()))
            except Unavailable as why:
                yield RouteResult(route.name, "not_run", str(why))

    def _of_failure(
        self, first: Report, rest: Report, excused: dict[str, Excuse], known: set[str]
    ) -> WholeModel:
        """What is still wrong once the known blockers take the CPU's results."""
        job, route, avoided = self._job, self._route, self._steps_of(self._failing)
        lock_step = LockStep(self._backend, self._graph, job.bad_cases, job.bad_steps)
        # This pass only looks for a cause. If it cannot go on, the failure stands as it is.
        with contextlib.suppress(Exception):
            # It makes calls as they are, which says nothing of a converter.
            if not route.convert:
                lock_step.run()
            if self._mode.differentiates and not lock_step.findings:
                lock_step.judge_gradients()
        has_strayed = self._live and not rest.lead.sites.keys() <= rest.log.sites.keys()
        found = (*lock_step.findings, *(lock_step.stale_shapes if has_strayed else ()))
        found = tuple(each for each in found if self._reaches(rest.log, each))
        if findings := (*self._novel_findings(rest.log), *found):
            return self._whole(first, rest, excused, findings)
        if not all(map(self._can_avoid, self._steps_of(known))):
            return self._behind_blockers(first, rest, excused)
        is_slight = all(each.error <= _IMPRECISE for each in rest.differences)
        loose = lock_step.loose | (lock_step.imprecise if is_slight else set())
        loose = set() if lock_step.suspects else loose
        if not lock_step.suspects and (lenient := self._with_leeway(rest, avoided, loose)):
            excused = excused if known else self._not_met | excused
            return self._whole(first if known else lenient, lenient, excused)
        assert self._trials is not None
        if rest.error and not known and self._trials.runs_unwatched(route):
            raise BrokenRoute(f"it runs on the backend, but not while opcov watches: {rest.text}")
        context = "each call is right alone, and the whole is not"
        unplaced = in_subgraph((), rest, route.name, context, "the whole model")
        whole = self._whole(first, rest, excused, tuple(unplaced))
        self._settle(whole)
        # The calls of a program are not those of its one live module, and are replayed apart.
        is_part = isinstance(job.model_source, ModelSource) and job.model_source.is_part
        is_part = is_part and isinstance(self._live, LiveModel)
        graph = Graph() if is_part else self._graph
        replay = functools.partial(self._replay, avoided=(), route=route)
        bad = {index for index, step in enumerate(graph.steps) if step.case in job.bad_cases}
        locator = Locator(self._trials, route, rest, graph, replay, job.is_private)
        return locator.located(whole, lock_step.suspects, avoided | loose | bad)

    def _behind_blockers(
        self, first: Report, rest: Report, excused: dict[str, Excuse]
    ) -> WholeModel:
        """The real module cannot be steered around every call, and its recorded calls can."""
        whole = self._whole(first, replace(rest, grade="undecided", text=BEHIND), excused)
        self._settle(whole)
        with contextlib.suppress(Unavailable):
            avoided = self._steps_of(self._failing) | self._unchecked_steps()
            avoided |= {i for i, s in enumerate(self._graph.steps) if s.case in self._job.loud}
            trials, _ = self._replay(self._graph, avoided, self._route)
            if trials.run(self._route, RunVariant()).grade == "right":
                return replace(whole, result="passed", reason=None)
        return whole

    def _with_leeway(self, report: Report, avoided: set[int], loose: set[int]) -> Report | None:
        """A right run, if the difference lay in ties, signs or kinks, which are free."""
        keys = [each.key for each in report.differences]
        if not keys or keys[0].run or keys[0].role == "chosen":
            return None
        # A steered call passes no gradient on, which would hide the faults before it.
        free = {
            i for i in loose if self._can_avoid(i) and not (self._live and self._has_gradient(i))
        }
        tries = [False] * bool(free)
        if self._mode.differentiates and not report.differences[0].is_gross:
            tries.append(True)
        # Such a route is steered without its compiler, so the difference must show there too.
        if tries and self._live_trials and self._route.watching != "calls" and not avoided:
            tries *= self._live_trials.run(self._routes.eager, RunVariant()).grade == "wrong"
        trials = self._trials
        for nudged in tries:
            if (again := self._attempt(avoided | free, nudged)).grade == "right":
                return again
        self._trials = trials
        return None

    def _around(self, cases: Collection[str], earlier: Report | None) -> Report:
        """A run in which these cases take the CPU's results, unless it would be the earlier one."""
        steps = self._steps_of(cases)
        if (
            earlier
            and self._live
            and self._steering(steps).avoided == earlier.variant.steering.avoided
        ):
            return earlier
        report = self._attempt(steps)
        is_unmet = report.log.finished and report.variant.steering.avoided.isdisjoint(
            report.log.sites
        )
        return earlier if earlier and self._live and is_unmet else report

    def _attempt(self, avoided: Collection[int], nudged: bool = False) -> Report:
        route = self._route
        if self._live_trials:
            variant = RunVariant(self._steering(avoided), nudged=nudged)
        else:
            avoided = {*avoided, *self._unchecked_steps()}
            self._trials, _ = self._replay(self._graph, avoided, route)
            variant = RunVariant(nudged=nudged)
        assert self._trials is not None
        report = self._trials.run(route, variant)
        if report.error and variant == RunVariant():
            self._trials.runner.refuse_if_route_is_broken(route, report.error)
        return report

    def _replay(
        self, graph: Graph, avoided: Collection[int], route: Route
    ) -> tuple[Trials, Replay]:
        # A script's steps of training are not one function to differentiate.
        is_script = bool(self._live and self._live.takes_own_gradients)
        mode = replace(self._mode, differentiates=False) if is_script else self._mode
        try:
            replay = Replay(self._backend, graph, avoided, mode, route)
        except Exception as error:
            raise Unavailable(
                f"its calls do not replay on the CPU here: {one_line(error)}"
            ) from None
        return self._trials_of(replay, mode), replay

    def _routes_of(self, job: GraphJob) -> list[Route]:
        return self._routes.of(job.mode)

    def _trials_of(self, subject: Subject, mode: Mode) -> Trials:
        model_source = self._job.model_source
        seconds = model_source.job.seconds if isinstance(model_source, ModelSource) else _SECONDS
        runner = Runner(self._backend, self._routes, subject, mode, seconds)
        kind = self.live_trials_class if subject.is_live else Trials
        return kind(runner, any(step.call.autocast for step in self._graph.steps))

    def _steps_of(self, cases: Collection[str]) -> set[int]:
        return {index for case in cases for index in self._failing[case]}

    def _unchecked_steps(self) -> set[int]:
        unchecked = self._job.bad_cases - self._job.failing
        return {index for index, step in enumerate(self._graph.steps) if step.case in unchecked}

    def _steering(self, avoided: Collection[int]) -> Steering:
        steps = (self._graph.steps[index] for index in avoided if self._can_avoid(index))
        return Steering(frozenset(step.signature for step in steps))

    def _can_avoid(self, index: int) -> bool:
        if self._live_trials is None or index < 0:
            return self._live_trials is None
        step = self._graph.steps[index]
        return bool(step.signature and not step.call.vmap) and self._live_trials.is_steerable(
            step.call.op
        )

    def _has_gradient(self, index: int) -> bool:
        call = self._graph.steps[index].call
        return bool(call.wrt and self._graph.inexact.intersection(call.outputs))

    def _is_made(self, log: Log, index: int) -> bool:
        """Only a live run that got to its end shows that a call is not."""
        index = max(index, lost_write(index))
        is_known = self._live is not None and log.finished and self._can_avoid(index)
        return not is_known or self._graph.steps[index].signature in log.sites

    def _unmade(self, log: Log) -> dict[str, Excuse]:
        failing = self._failing.items()
        return {
            c: "not_made" for c, steps in failing if not any(self._is_made(log, i) for i in steps)
        }

    def _reaches(self, log: Log, finding: Finding) -> bool:
        steps = enumerate(self._graph.steps)
        return any(
            self._is_made(log, i) for i, s in steps if place_of(s) == (finding.op, finding.site)
        )

    def _novel_findings(self, log: Log) -> Iterator[Finding]:
        """The faults of calls that the model makes on the backend alone."""
        for inner in (each for each in log.novel if base_name(each.lowering.op) not in MOVES):
            with contextlib.suppress(Uncheckable, Unsupported):
                verdict = check_trial(self._backend, as_trial(inner))
                site = Site(source=log.sites[inner.lowering.id])
                if verdict.outcome == "wrong" or log.raised_in == inner.lowering.id:
                    yield from (Finding(cause, inner.lowering.op, site) for cause in verdict.causes)

    def _whole(
        self,
        first: Report,
        last: Report,
        excused: dict[str, Excuse],
        findings: tuple[Finding, ...] = (),
    ) -> WholeModel:
        """`first` is how the model fares as it is, and `last` how it does behind its blockers."""
        graph, steering = self._graph, last.variant.steering
        made = {id(s) for index, s in enumerate(graph.steps) if self._is_made(last.log, index)}
        hazards = hazards_of(
            graph, self._mode, self._backend.adapter.is_lazy, lambda s: id(s) in made
        )
        steered = (s for s in graph.steps if s.signature in steering.avoided | steering.draws)
        return WholeModel(
            "failed" if findings else RESULTS[last.grade],
            last.text if last.grade == "undecided" else None,
            findings,
            "live" if self._live else "replay",
            (self._result(self._route, first),),
            () if self._mode.exports else tuple(hazards),
            excused=tuple(sorted(excused.items())),
            covers_gaps=self._live is not None and last.grade == "right",
            steered=frozenset(step.case for step in steered),
            layers=last.layers,
            tokens=first.token,
        )

    def _result(self, route: Route, report: Report) -> RouteResult:
        foreign = self._trials.runner.foreign if self._trials else ()
        where = source_line(frames_of(report.error), foreign) if report.error else ""
        reason = report.text + f" (at {where})" * bool(where)
        return RouteResult(route.name, RESULTS[report.grade], reason or None)
