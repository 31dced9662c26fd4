"""The model check of a script. Each try takes the CPU's draws and choices from the start."""

import math
from collections.abc import Callable, Collection
from dataclasses import replace

from opcov.backends.routes import Route, Routes
from opcov.calls.call_keys import op_of
from opcov.calls.graph import Graph
from opcov.records.guidance import JAX_GRADIENTS
from opcov.records.verdicts import Excuse, WayOut, WholeModel
from opcov.records.whole_model_jobs import GraphJob, ModelSource, Rerun
from opcov.tracers.recording.call_sites import explained, frames_of, source_line
from opcov.worker.backend import Backend
from opcov.worker.model.advice import Advisor
from opcov.worker.model.call_interception import Log, Steering
from opcov.worker.model.check import BEHIND, ModelCheck
from opcov.worker.model.route_comparison import Report, Trials
from opcov.worker.model.running import Runner, RunVariant
from opcov.worker.model.script.subject import LiveScript
from opcov.worker.model.subject import Unavailable

# The relative errors of a module's output that are small beyond doubt, and large.
_NEAR, _FAR = 0.1, 0.5


class ScriptTrials(Trials):
    def __init__(self, runner: Runner, any_width: bool) -> None:
        super().__init__(runner, any_width)
        assert isinstance(runner.subject, LiveScript)
        self._script = runner.subject
        self.first.changed = self._script.changed
        self.draws = frozenset(key for key, _ in self.first.log.draws)

    def run(self, route: Route, variant: RunVariant, by_layer: bool = True) -> Report:
        steering = replace(variant.steering, draws=self.draws, choices=self._choices(route, Log()))
        variant = replace(variant, steering=steering)
        yardstick = self._yardstick(variant, 1)
        lead = yardstick.lead
        if lead.error:
            return Report("undecided", f"on the CPU, {explained(lead.error)}", lead=lead.log)
        self._script.expected = lead.values
        found = self.runner.on_backend(route, variant, 1, lead)
        if stop := self._script.stopped_by:
            # It has shown nothing of the calls that it did not get to.
            found.log.finished = False
            report = replace(self._judged(variant, yardstick, found, is_final=False), error=stop)
        elif found.error:
            report = self._raised(variant, found.error)
        elif found.log.strayed or any(key not in self.draws for key, _ in lead.log.draws):
            report = Report("undecided", "its random draws differ from run to run", variant=variant)
        else:
            report = self._judged(variant, yardstick, found)
        if report.grade == "undecided" and report.differences and by_layer:
            report = replace(self._by_layer(route, report, found), token=report.token)
        return replace(report, lead=lead.log, log=found.log)

    def in_backward(self, report: Report) -> bool:
        if report.error:
            return bool(self._script.latest and self._script.latest.is_in_backward)
        return any(each.key.role == "gradient" for each in report.differences[:1])


class ScriptCheck(ModelCheck):
    """The live script makes more calls than were recorded, so these go by op and line."""

    live_trials_class = ScriptTrials

    def __init__(
        self,
        backend: Backend,
        graph: Graph,
        job: GraphJob,
        routes: Routes,
        script: LiveScript,
        settle: Callable[[WholeModel], None],
    ) -> None:
        super().__init__(backend, graph, job, routes, script, settle)
        trials = self._live_trials
        assert isinstance(trials, ScriptTrials)
        self._script = script
        self._script_trials, made = trials, set(map(op_of, trials.first.log.sites))
        recorded = (
            s.call.op for s in graph.steps if s.signature and trials.is_steerable(s.call.op)
        )
        if absent := next((op for op in recorded if op not in made), None):
            raise Unavailable(f"it does not call {absent} when it is run a second time")
        # The backend does not make these in any try.
        drawn = set(map(op_of, trials.draws))
        for step in (step for step in graph.steps if step.call.op in drawn):
            self._not_met.pop(step.case, None)

    def by_main_route(self) -> WholeModel:
        whole = super().by_main_route()
        if whole.routes[0].result != "passed":
            return whole
        way = WayOut(self._script.changes(), (JAX_GRADIENTS.kind,) * self._route.has_stand_in)
        return replace(whole, way_out=None if way == WayOut() else way)

    def _routes_of(self, job: GraphJob) -> list[Route]:
        assert isinstance(job.model_source, ModelSource) and isinstance(
            job.model_source.script, Rerun
        )
        routes = self._routes.of_a_script(job.model_source.script.takes_gradients)
        if not routes:
            raise Unavailable("the backend has no way to run its backward()")
        return routes if job.mode.differentiates else routes[:1]

    def _attempt(self, avoided: Collection[int], nudged: bool = False) -> Report:
        # Once a known fault has shown, the rest of the run would only cost time.
        self._script.most_error = _FAR if self._job.silent and not avoided else math.inf
        report = super()._attempt(avoided)
        self._script.most_error = math.inf
        is_unexplained = report.grade == "wrong" and not self._failing
        if is_unexplained and self._route.has_stand_in and self._script_trials.in_backward(report):
            # That may be the stand-in's fault, so the backend's own way decides.
            raise Unavailable(f"{self._route.name} goes wrong: {report.text}")
        return report

    def _of_failure(
        self, first: Report, rest: Report, excused: dict[str, Excuse], known: set[str]
    ) -> WholeModel:
        if not all(map(self._can_avoid, self._steps_of(known))):
            return self._behind_blockers(first, rest, excused)
        trials, session = self._script_trials, self._script.latest
        if rest.error and session and session.error < _NEAR and not rest.log.raised_in:
            innermost = frames_of(rest.error)[:1]
            if source_line(innermost, trials.runner.foreign) == source_line(innermost) != "":
                # Python raised it, on right values, so no search among the calls would find it.
                advisor = Advisor(trials, self._graph, self._route)
                variant = RunVariant(Steering(rest.variant.steering.avoided))
                return self._whole(
                    first, rest, excused, tuple(advisor.findings(rest, variant, None))
                )
        return super()._of_failure(first, rest, excused, known)

    def _behind_blockers(
        self, first: Report, rest: Report, excused: dict[str, Excuse]
    ) -> WholeModel:
        """A check with the workaround on shows what lies there, for less than a replay."""
        return self._whole(first, replace(rest, grade="undecided", text=BEHIND), excused)

    def _steering(self, avoided: Collection[int]) -> Steering:
        steps = [self._graph.steps[index] for index in avoided if self._can_avoid(index)]
        places = {(step.call.op, step.site.source) for step in steps}
        sites = self._script_trials.first.log.sites.items()
        alike = (key for key, site in sites if (op_of(key), site) in places)
        return Steering(frozenset((*alike, *(step.signature for step in steps))))

    def _is_made(self, log: Log, index: int) -> bool:
        op = self._graph.steps[index].call.op if index >= 0 else ""
        return super()._is_made(log, index) or any(op_of(key) == op for key in log.sites)
