"""Where a model goes wrong whose calls are all right: in a few together, or between them."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace

from opcov.backends.routes import Route
from opcov.calls.graph import Graph, Step
from opcov.records.verdicts import NARROWING, Cause, Finding, Lowering, Repro, WholeModel
from opcov.worker.judge.blame import NARROWING_ADVICE, NARROWING_CURE
from opcov.worker.model.advice import Advisor
from opcov.worker.model.call_interception import Steering
from opcov.worker.model.findings import in_subgraph, outcome_of, place_of
from opcov.worker.model.minimise_subgraph import Piece, Shrinker, around_call, around_onset
from opcov.worker.model.replay import Replay
from opcov.worker.model.repro import repro_of
from opcov.worker.model.route_comparison import Growth, Report, Trials
from opcov.worker.model.running import RunVariant
from opcov.worker.model.subject import Unavailable

# A piece of more calls than this goes by the layer in which its error starts.
_FEW_CALLS = 8


@dataclass(frozen=True)
class Locator:
    # Those of the subject that failed, and how it did.
    trials: Trials
    route: Route
    report: Report
    graph: Graph
    replay: Callable[[Graph], tuple[Trials, Replay]]
    is_private: bool

    def located(
        self, whole: WholeModel, suspects: Iterable[int], avoided: Collection[int]
    ) -> WholeModel:
        """`suspects` are steps that were seen to fail in their context."""
        graph, report, subject = self.graph, self.report, self.trials.runner.subject
        advisor = Advisor(self.trials, graph, self.route) if subject.is_live else None
        if advisor and (findings := advisor.of_the_route(report)):
            return replace(whole, findings=tuple(findings))
        growth = None if report.error else self.trials.growth(self.route, report)
        whole = replace(whole, layers=growth.layers if growth else ())
        raised = (i for i, step in enumerate(graph.steps) if step.signature == report.log.raised_in)
        hints = [around_call(graph, i) for each in (suspects, raised) for i in [*each][:1]]
        hints += around_onset(graph, growth) if growth else ()
        if piece := Shrinker(graph, self._failure_of).smallest(hints, avoided):
            if narrowing := self._by_narrowing(piece):
                return replace(whole, findings=(narrowing,))
            findings = self._in_piece(piece.graph.steps, growth)
            repro = self._repro(piece, findings[0].cause.lowering.id)
            return replace(whole, findings=tuple(findings), repros=(repro,) if repro else ())
        if advisor is None:
            return whole
        variant = RunVariant(Steering(report.variant.steering.avoided))
        return replace(whole, findings=tuple(advisor.findings(report, variant, growth)))

    def _failure_of(self, part: Graph) -> Report | None:
        """That of some recorded calls, if it is of the kind that is being looked for."""
        try:
            trials, _ = self.replay(part)
        except Unavailable:
            return None
        found = trials.run(self.route, RunVariant(), by_layer=bool(self.report.variant.layers))
        is_alike = found.grade == "wrong" and type(found.error) is type(self.report.error)
        return found if is_alike else None

    def _by_narrowing(self, piece: Piece) -> Finding | None:
        adapter, last = self.trials.runner.routes.adapter, piece.graph.steps[-1]
        with adapter.widened():
            if not adapter.narrows or self._failure_of(piece.graph):
                return None
        lowering, detail = Lowering(NARROWING, last.ops[0]), f"{NARROWING_CURE}: {self.report.text}"
        cause = Cause(lowering, outcome_of(self.report), detail, NARROWING_ADVICE)
        return Finding(cause, *place_of(last))

    def _in_piece(self, steps: list[Step], growth: Growth | None) -> list[Finding]:
        name, context = None, "these calls are right alone and not together"
        if len(steps) == 1:
            context = "this call is right alone and not in a program"
        elif len(steps) > _FEW_CALLS:
            start = (growth and growth.layer) or steps[0].site.module
            name = f"{len(steps)} calls" + f" from {start}" * bool(start)
            if not self.report.error:
                context = "each call is right alone, and the error builds up"
                context += f" from `{start}` on" * bool(start)
        return in_subgraph(map(place_of, steps), self.report, self.route.name, context, name)

    def _repro(self, piece: Piece, blocker: str) -> Repro | None:
        trials, replay = self.replay(piece.graph)
        adapter, mode = trials.runner.routes.adapter, trials.runner.mode
        tolerances = (each.tolerance for each in piece.report.differences)
        tolerance = max(1e-3, 4 * trials.precision.step, *tolerances)
        private = self.graph if self.is_private else None
        return repro_of(adapter, blocker, piece.graph, replay.program, mode, tolerance, private)
