"""The user's own program through a converter: called twice, and at other sizes if it takes them.

Nothing inside a converted program can be watched or steered. So what it does not show to be right
is left to a replay of its recorded calls, which goes around failing calls and random draws.
"""

import contextlib
import copy
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch.export import ExportedProgram

from opcov.backends.routes import Caller, Harness, Route, Routes
from opcov.calls.exporting import Inputs, export_flat, flat_inputs, is_dynamic, other_sizes
from opcov.calls.graph import Graph
from opcov.errors import one_line
from opcov.records.modes import Mode
from opcov.records.op_names import without_overload
from opcov.records.traces import Site
from opcov.records.verdicts import Cause, Excuse, Finding, Lowering, RouteResult, WholeModel
from opcov.records.whole_model_jobs import GraphJob, ModelSource
from opcov.worker.backend import Backend
from opcov.worker.model.check import BEHIND
from opcov.worker.model.findings import in_subgraph
from opcov.worker.model.harmless_faults import harmless_cases
from opcov.worker.model.layer_errors import Taps
from opcov.worker.model.route_comparison import RESULTS, Report, Trials
from opcov.worker.model.running import Runner, RunVariant
from opcov.worker.model.subject import BrokenRoute, Fresh, LiveModel

# The calls with the user's own inputs. Only a second shows whether state is kept.
_OWN = 2


class ExportedModel(LiveModel):
    def __init__(self, model_source: ModelSource, mode: Mode) -> None:
        super().__init__(model_source, mode)
        self._resized: list[Inputs] = []
        self._unused: ExportedProgram | None = None
        with self.fresh(1, Taps(frozenset(), frozenset(), None), None) as (module, (inputs,)):
            try:
                self._unused = program = self.exported(module, inputs)
            except Exception as error:
                raise BrokenRoute(f"torch.export failed: {one_line(error, 200)}") from None
        self.is_dynamic = is_dynamic(program)
        self._resized = list(filter(self._is_taken, other_sizes(program, inputs)))
        self.runs = _OWN + len(self._resized)

    def exported(self, module: torch.nn.Module, inputs: Inputs) -> ExportedProgram:
        """One that no converter has had, since running it may change its state."""
        model, program, self._unused = self._pristine, self._unused, None
        if program:
            return program
        # A deep copy would rename an input that is called `input`, and no longer be valid.
        source = self._build().program if model.program else None
        return export_flat(source or module, inputs, model.dynamic_shapes)

    @contextlib.contextmanager
    def fresh(self, runs: int, taps: Taps, route: Route | None) -> Iterator[Fresh]:
        with super().fresh(runs, taps, route) as (module, inputs):
            inputs[_OWN : _OWN + len(self._resized)] = copy.deepcopy(self._resized)
            yield module, inputs[:runs]

    def _is_taken(self, inputs: Inputs) -> bool:
        """Repeating an input's values may make it one that the model refuses."""
        args, kwargs = copy.deepcopy(inputs)
        with self.fresh(1, Taps(frozenset(), frozenset(), None), None) as (module, _):
            try:
                with torch.no_grad():
                    module(*args, **kwargs)
            except Exception:
                return False
        return True


class ConvertedCheck:
    """Raises Unavailable where the model cannot be built and run beside the converter."""

    def __init__(self, backend: Backend, graph: Graph, job: GraphJob, routes: Routes) -> None:
        assert isinstance(job.model_source, ModelSource)
        self._backend, self._graph, self._job = backend, graph, job
        self._subject = ExportedModel(job.model_source, job.mode)
        self._plain = routes.converted()
        self._route = replace(self._plain, bind=self._bind, convert=self._subject.exported)
        runner = Runner(backend, routes, self._subject, job.mode, job.model_source.job.seconds)
        self._trials = Trials(runner, any(step.call.autocast for step in graph.steps))
        # The shapes of the inputs of each call that was begun.
        self._given: list[list[list[int]]] = []

    def run(
        self, replayed: Callable[[], WholeModel], settle: Callable[[WholeModel], None]
    ) -> WholeModel:
        job, subject = self._job, self._subject
        report = self._trials.run(self._route, RunVariant())
        route = RouteResult(self._route.name, RESULTS[report.grade], report.text or None)
        live = WholeModel(RESULTS[report.grade], evidence="live", routes=(route,))
        # A run that raises nothing has not met these.
        has_run = not report.error or len(self._given) > 1
        excused: dict[str, Excuse] = dict.fromkeys(job.loud if has_run else (), "not_met")
        later = self._later_fault(report) if report.grade == "wrong" else ()
        if report.grade == "right" or later:
            excused |= harmless_cases(self._backend, self._graph, job)
            live = replace(live, findings=later, covers_gaps=True)
            if subject.is_dynamic and subject.runs == _OWN and not later:
                reason = "opcov found no other size of its dynamic dims that the model takes"
                live = replace(live, result="inconclusive", reason=reason)
            return replace(live, excused=tuple(sorted(excused.items())))
        is_explained = bool(job.failing - excused.keys())
        unplaced = self._unplaced(report) if report.grade == "wrong" and not is_explained else ()
        live = replace(live, findings=unplaced, excused=tuple(sorted(excused.items())))
        settle(live)
        rest = replayed()
        if is_explained and any(each.cause.verdict == "error" for each in rest.findings):
            # A converter may refuse what going round a blocker leaves, such as an unused input.
            rest = replace(rest, result="inconclusive", reason=BEHIND, findings=(), repros=())
        if rest.findings or is_explained:
            return replace(rest, evidence="live", routes=live.routes, excused=live.excused)
        if report.grade == "wrong":
            may_be_a_tie = not report.error and self._trials.first.log.choices
            if may_be_a_tie and rest.result == "passed":
                reason = f"{report.text}, which another choice among near ties may explain"
                return replace(live, result="inconclusive", reason=reason, findings=())
            return live
        # A replay has one size and no state, and its draws are the CPU's.
        first = self._trials.first
        if first.log.draws and not (first.changed or subject.is_dynamic):
            return replace(rest, routes=live.routes, excused=live.excused)
        return replace(live, reason=report.text)

    def _bind(self, program: ExportedProgram, harness: Harness) -> Caller:
        call, self._given = self._plain.bind(program, harness), []

        def noted(inputs: Inputs) -> Any:
            self._given.append([list(tensor.shape) for tensor in flat_inputs(inputs)])
            return call(inputs)

        return noted

    def _later_fault(self, report: Report) -> tuple[Finding, ...]:
        """That of a program whose first call is right."""
        runs = (each.key.run for each in report.differences)
        run = len(self._given) - 1 if report.error else min(runs, default=0)
        if run < 1:
            return ()
        if run < _OWN or (self._trials.first.changed and not report.error):
            written = ", ".join(f"`{name}`" for name in sorted(self._trials.first.changed)[:3])
            name, context = "state between calls", "the first call is right"
            context += f", and what it writes to {written} is lost" * bool(written)
        else:
            shapes = ", ".join(map(str, self._given[run]))
            name, context = "dynamic shapes", f"it is right at its own size and not at {shapes}"
        return tuple(in_subgraph((), report, self._route.name, context, name))

    def _unplaced(self, report: Report) -> tuple[Finding, ...]:
        if missing := report.error and self._backend.adapter.missing_op(report.error):
            op = without_overload(missing)
            cause = Cause(Lowering(op, op), "missing", f"{missing} has no lowering")
            return (Finding(cause, op, Site()),)
        name = "dynamic shapes" if self._subject.is_dynamic else "the whole model"
        context = "each call is right alone, and the whole is not"
        return tuple(in_subgraph((), report, self._route.name, context, name))
