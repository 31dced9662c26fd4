"""A whole Graph as one program: compiled, exported or differentiated.

Calls that are known to fail or that have many right answers are cut out. What they read becomes an
output of the program, and what they make becomes an input. The CPU runs the same program.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import torch

from opcov.backends.base import Evidence
from opcov.calls import gradients
from opcov.calls.arguments import Devices, tensors_in
from opcov.calls.execute import copy_call, run_on_cpu
from opcov.calls.graph import Graph, Step, lineage
from opcov.calls.oplog import OpLog
from opcov.calls.program import ProgramBuilder, is_expressible
from opcov.errors import one_line
from opcov.records.cases import Call
from opcov.records.jobs import Stage
from opcov.records.modes import Mode
from opcov.records.names import without_overload
from opcov.records.verdicts import Cause, Finding, Lowering, Outcome
from opcov.worker.backend import Backend
from opcov.worker.judge.assess import Uncheckable
from opcov.worker.judge.differentiation import DERIVATIVE, KINK
from opcov.worker.judge.verdicts import check_gradient
from opcov.worker.replay.drifting import GRADIENT_SLACK, NEGLIGIBLE, drift, with_noise
from opcov.worker.replay.lockstep import Plan
from opcov.worker.replay.repeats import repeated_steps
from opcov.worker.trial import Trial


@dataclass
class _Program:
    on_cpu: torch.fx.GraphModule
    on_backend: torch.fx.GraphModule
    inputs: list[torch.Tensor] = field(default_factory=list)
    host: set[int] = field(default_factory=set)
    # The inputs to differentiate by, and the first step that reads each.
    trained: dict[int, int] = field(default_factory=dict)
    # The step that makes each output.
    makers: list[int] = field(default_factory=list)


def check_as_program(backend: Backend, graph: Graph, plan: Plan, mode: Mode) -> list[Finding]:
    backend.position = Stage(op=f"the program of {mode.name} mode")
    check = _Check(backend, graph, plan, mode)
    finding = check.run()
    if finding is None or not mode.differentiates:
        return [finding] if finding else []
    # The model's real values may hold kinks and faults that its cases' values did not.
    findings = list(gradient_findings(backend, graph, check.cut))
    return [*findings, *filter(None, [check.run()])]


def gradient_findings(backend: Backend, graph: Graph, cut: set[int]) -> Iterator[Finding]:
    """Judge each call's gradient on the model's real values, and add those that differ to `cut`."""
    values: dict[int, torch.Tensor] = {}
    for index, step, _ in graph.walk(values):
        call = step.call
        if call.wrt and index not in cut:
            backend.position = Stage(op=call.op, site=step.site)
            host = frozenset(graph.host.intersection(call.inputs))
            with contextlib.suppress(Uncheckable):
                trial = Trial(call, {slot: values[slot] for slot in call.inputs}, (), host)
                verdict = check_gradient(backend, trial)
                yield from (Finding(cause, call.op, step.site) for cause in verdict.causes)
                if verdict.outcome != "ok" or {KINK, DERIVATIVE} & set(verdict.notes):
                    cut.add(index)
        if step.unchecked is None:
            run_on_cpu(call, values, index)


class _Check:
    def __init__(self, backend: Backend, graph: Graph, plan: Plan, mode: Mode) -> None:
        self._backend, self._graph, self._plan, self._mode = backend, graph, plan, mode
        self.cut = set(plan.pinned)

    def run(self) -> Finding | None:
        program = _Cutter(self._graph, self._plan, self.cut, self._mode, self._devices()).build()
        if not program.makers or (self._mode.differentiates and not program.trained):
            return None
        plain = self._on_cpu(program, program.inputs)
        run = self._route(program)
        adapter, name = self._backend.adapter, self._name()
        self._backend.announce(Lowering(f"program:{name}", name))
        evidence = Evidence()
        try:
            given = [
                t.clone() if at in program.host else adapter.upload(t)
                for at, t in enumerate(program.inputs)
            ]
            with adapter.observing() as evidence, torch.no_grad():
                observed = adapter.to_host(list(run(*given)))
        except Exception as error:
            return self._raised(error, evidence)
        finally:
            self._backend.announce(None)
        if not self._compare(program, plain, plain, observed):
            return None
        generator = torch.Generator().manual_seed(0)
        noisy = self._on_cpu(program, [with_noise(t, generator) for t in program.inputs])
        return self._compare(program, plain, noisy, observed)

    def _devices(self) -> Devices:
        return {} if self._mode.exports else {"backend": self._backend.adapter.device}

    def _name(self) -> str:
        route = self._mode.exports and self._backend.adapter.export_route
        return route or ("backward pass" if self._mode.differentiates else "compiled model")

    def _on_cpu(self, program: _Program, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        if self._mode.differentiates:
            wrt = list(program.trained)
            return gradients.by_autograd(program.on_cpu, inputs, wrt, gradients.cotangent)
        with torch.no_grad():
            return program.on_cpu(*(tensor.clone() for tensor in inputs))

    def _route(self, program: _Program) -> Callable[..., Sequence[torch.Tensor]]:
        adapter, module, wrt = self._backend.adapter, program.on_backend, list(program.trained)
        if self._mode.compiles:
            return adapter.compiled(module)
        if self._mode.differentiates:
            return lambda *tensors: adapter.vjp(module, tensors, wrt, gradients.cotangent)
        try:
            with torch.no_grad():
                exported = torch.export.export(module, tuple(program.inputs), strict=False)
                # PyTorch would write code that guards their shapes, and nobody would run it.
                exported.example_inputs = None
                run = adapter.exported(exported)
        except Exception as error:
            raise Uncheckable(f"PyTorch could not prepare it: {one_line(error, 160)}") from None
        # Inputs that the program writes to come first.
        return lambda *tensors: run(*tensors)[-len(program.makers) :]

    def _raised(self, error: Exception, evidence: Evidence) -> Finding:
        name, missing = self._name(), self._backend.adapter.missing_op(error)
        outcome: Outcome = "missing" if missing else "error"
        detail = f"{missing} has no lowering" if missing else one_line(error)
        op = without_overload(missing or "")
        lowering = Lowering(op, op) if missing else evidence.raised_in
        cause = Cause(
            lowering or Lowering(f"program:{name}", name), outcome, f"in the {name}: {detail}"
        )
        return Finding(cause, name, Stage().site)

    def _compare(self, program: _Program, *runs: list[torch.Tensor]) -> Finding | None:
        is_train = self._mode.differentiates
        steps = list(program.trained.values()) if is_train else program.makers
        sizes = (float(tensor.nan_to_num(0, 0, 0).norm()) for tensor in runs[0] if is_train)
        floor, slack = NEGLIGIBLE * max(sizes, default=0), GRADIENT_SLACK if is_train else 1
        # An error starts at the first wrong output, and at the last wrong gradient.
        rows = sorted(zip(steps, *runs, strict=True), key=lambda row: row[0], reverse=is_train)
        for index, plain, noisy, observed in rows:
            if problem := drift(plain, noisy, observed, slack, floor):
                step, name = self._graph.steps[index], self._name()
                what = "the gradient of a weight of" if is_train else "the result of"
                context = f"each call is right alone, but not the {name}"
                detail = f"{context}: {what} {step.call.op} differs: {problem}"
                cause = Cause(Lowering(f"program:{name}", name), "wrong", detail)
                return Finding(cause, step.call.op, step.site)
        return None


class _Cutter:
    """Builds the program while it replays the graph on the CPU."""

    def __init__(
        self, graph: Graph, plan: Plan, cut: set[int], mode: Mode, devices: Devices
    ) -> None:
        self._graph, self._plan, self._cut, self._mode = graph, plan, cut, mode
        self._builders = (ProgramBuilder({}), ProgramBuilder(devices))
        self._values: dict[int, torch.Tensor] = {}
        self._inputs: list[torch.Tensor] = []
        self._host: set[int] = set()
        self._trained: dict[int, int] = {}
        self._makers: dict[int, int] = {}
        # Slots that depend on a trained weight, and the program's outputs with their makers.
        self._tracked: set[int] = set()
        self._outputs: list[tuple[int, list[torch.fx.Node]]] = []
        self._parents = graph.parents()
        self._changing = graph.changed_bases()

    def build(self) -> _Program:
        graph = self._graph
        # A compiler fuses across layers, and a gradient passes through all of them.
        repeats = repeated_steps(graph) if self._mode.exports else ()
        for index, step, _ in graph.walk(self._values):
            if index in repeats:
                self._leave_out(index, step)
                continue
            absent = [slot for slot in step.call.inputs if slot not in self._builders[0].nodes]
            for slot in (*absent, *self._plan.resent.get(index, ())):
                self._take(slot, index)
            if step.unchecked is None:
                self._advance(index, step)
        stale = self._plan.resent.get(len(graph.steps), ())
        self._expose([slot for slot in graph.results if slot not in stale])
        on_cpu, on_backend = (
            builder.finish(nodes[side] for _, nodes in self._outputs)
            for side, builder in enumerate(self._builders)
        )
        makers = [index for index, _ in self._outputs]
        return _Program(on_cpu, on_backend, self._inputs, self._host, self._trained, makers)

    def _leave_out(self, index: int, step: Step) -> None:
        self._expose(step.call.inputs)
        for slot in step.call.inputs:
            self._makers.pop(slot, None)
        if step.unchecked is None:
            run_on_cpu(step.call, self._values, index)

    def _advance(self, index: int, step: Step) -> None:
        call, log = step.call, OpLog()
        result = run_on_cpu(call, self._values, index, log)
        changed = dict.fromkeys((*call.outputs, *step.writes, *step.reshapes))
        made = [slot for slot in changed if slot is not None]
        is_whole = made and None not in changed and len(tensors_in(result)) == len(call.outputs)
        if is_whole and not self._is_cut(index, call, log):
            for builder in self._builders:
                builder.add(call, isinstance(result, tuple | list))
            self._makers.update(dict.fromkeys(made, index))
            if self._tracked.intersection(call.wrt):
                self._tracked.update(self._graph.inexact.intersection(made))
            return
        if not step.views:
            self._expose(call.wrt if self._mode.differentiates else call.inputs)
        for slot in made:
            if slot in step.writes and index not in self._plan.detoured:
                # In place, so that the tensor's views see it too.
                self._values[-1] = self._values[slot]
                self._take(-1, index)
                for builder in self._builders:
                    builder.add(copy_call(slot, -1), False)
            else:
                self._take(slot, index)
            self._makers.pop(slot, None)

    def _is_cut(self, index: int, call: Call, log: OpLog) -> bool:
        if index in self._cut or call.autocast or not is_expressible(call):
            return True
        if self._mode.differentiates:
            return call.grad != "on"
        return self._mode.exports and any(d.depends_on_data for d in log.dispatches)

    def _take(self, slot: int, index: int) -> None:
        position = len(self._inputs)
        self._inputs.append(self._values[slot].clone())
        self._tracked.discard(slot)
        if slot in self._graph.host:
            self._host.add(position)
        elif slot in self._graph.trained:
            self._trained[position] = index
            self._tracked.add(slot)
        for builder in self._builders:
            builder.take(slot)

    def _expose(self, slots: Sequence[int]) -> None:
        for slot in slots:
            if slot not in self._makers or (
                self._mode.differentiates and slot not in self._tracked
            ):
                continue
            nodes = [builder.nodes[slot] for builder in self._builders]
            if lineage(slot, self._parents)[-1] in self._changing:
                snapshot = replace(copy_call(slot, slot), op="torch.clone", args=[{"tensor": slot}])
                nodes = [builder.add(snapshot, False) for builder in self._builders]
            self._outputs.append((self._makers[slot], nodes))
