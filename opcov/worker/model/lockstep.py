"""For a model that goes wrong: judging each recorded call in turn, on the model's real values.

A mirror on the CPU keeps PyTorch's aliasing and adopts the backend's values after each call. So
errors do not pile up, and an input that differs before a call comes from a write that went astray.
"""

import contextlib
from collections.abc import Collection
from dataclasses import replace

import torch

from opcov.calls import operations
from opcov.calls.arguments import tensors_in
from opcov.calls.execute import run_on_cpu, store
from opcov.calls.graph import Graph, Step, lineage
from opcov.records.jobs import Stage
from opcov.records.op_names import base_name
from opcov.records.verdicts import FAILURES, Cause, Finding, Lowering, Verdict
from opcov.worker.backend import Backend
from opcov.worker.judge.aliasing import lost_write
from opcov.worker.judge.assess import Assessment, Uncheckable, conclude, reference_for
from opcov.worker.judge.blame import own_lowering
from opcov.worker.judge.differentiation import DERIVATIVE, KINK
from opcov.worker.judge.structure import same_values
from opcov.worker.judge.verdicts import check_gradient, check_trial
from opcov.worker.trial import HALVES, Trial

# A call judged more loosely than this can make an honest difference that later calls amplify.
_LOOSE = 1e-4


class LockStep:
    def __init__(
        self, backend: Backend, graph: Graph, bad_cases: Collection[str], bad_steps: Collection[int]
    ) -> None:
        self.findings: list[Finding] = []
        # Steps that are right although they may differ from the CPU by more than rounding.
        self.loose: set[int] = set()
        self.imprecise: set[int] = set()
        # Steps that fail on the tensors that earlier calls left, and not on fresh ones.
        self.suspects: list[int] = []
        # Calls that reshape a tensor and leave its `size()` as it was. Only Python can read that.
        self.stale_shapes: list[Finding] = []
        self._lowerings: dict[int, Lowering] = {}
        self._backend = backend
        self._graph = graph
        self._bad_cases = bad_cases
        self._bad_steps = bad_steps
        self._parents = graph.parents()
        self._mirror: dict[int, torch.Tensor] = {}
        self._device: dict[int, torch.Tensor] = {}
        # Base tensors whose views are known not to share memory on the backend.
        self._split: set[int] = set()
        # Every write so far as (step, slot), and how many of them each slot was checked against.
        self._writes: list[tuple[int, int]] = []
        self._checked: dict[int, int] = {}
        self._makers: dict[int, int] = {}

    def run(self) -> None:
        graph = self._graph
        for index, step, constants in graph.walk(self._mirror, self._device):
            self._backend.position = Stage(step=index, op=step.call.op, site=step.site)
            for slot in constants:
                self._send(slot)
            if step.unchecked is None:
                self._advance(index, step)
        for slot in graph.results:
            if slot in self._mirror and self._is_stale(slot):
                self._repair(slot)

    def judge_gradients(self) -> None:
        """The model's real values may hold kinks and faults that its cases' values did not."""
        graph, values = self._graph, dict[int, torch.Tensor]()
        for index, step, _ in graph.walk(values):
            call = step.call
            if call.wrt and index not in self.loose and not self._is_bad(index, step):
                self._backend.position = Stage(step=index, op=call.op, site=step.site)
                host = frozenset(graph.host.intersection(call.inputs))
                with contextlib.suppress(Uncheckable):
                    trial = Trial(call, {slot: values[slot] for slot in call.inputs}, (), host)
                    verdict = check_gradient(self._backend, trial)
                    self.findings += (Finding(c, call.op, step.site) for c in verdict.causes)
                    if verdict.outcome == "imprecise":
                        self.imprecise.add(index)
                    elif {KINK, DERIVATIVE} & set(verdict.notes):
                        self.loose.add(index)
            if step.unchecked is None:
                run_on_cpu(call, values, index)

    def _is_bad(self, index: int, step: Step) -> bool:
        return step.case in self._bad_cases or index in self._bad_steps

    def _advance(self, index: int, step: Step) -> None:
        call = step.call
        stale = [slot for slot in call.inputs if self._is_stale(slot)]
        # Taking a view of stale values, or overwriting them, does no harm yet.
        overwrites = base_name(call.op) in operations.OVERWRITES
        unread = stale if step.views else [s for s in stale if overwrites and s == call.inputs[0]]
        for slot in stale:
            if slot not in unread:
                self._repair(slot)
        if any(case in self._bad_cases for case in step.alias_cases):
            self._split.update(self._base(slot) for slot in step.writes)

        if self._is_bad(index, step) or not self._run_on_backend(index, step, judged=not unread):
            self._run_on_cpu_alone(index, step)
        self._writes += [(index, slot) for slot in step.writes]
        made = [slot for slot in (*call.outputs, *step.reshapes) if slot is not None]
        for slot in (*made, *step.writes):
            self._checked[slot] = -1 if unread else len(self._writes)
            if slot not in step.writes:
                self._makers[slot] = index

    def _run_on_backend(self, index: int, step: Step, judged: bool) -> bool:
        """Whether the backend's result stands, with the mirror brought up to it."""
        call, backend, graph = step.call, self._backend, self._graph
        inputs = {slot: self._mirror[slot] for slot in call.inputs}
        host, tracked = frozenset(graph.host & inputs.keys()), graph.requires_grad & inputs.keys()
        reference = reference_for(Trial(call, inputs, (), host, frozenset(tracked)), seed=index)
        if reference.has_free_choice:
            # A trial steers draws and choices by itself, and checks the backend's own.
            is_steered = reference.is_discrete or reference.rule.comparison == "distribution"
            self.loose.update([index] * (not is_steered))
            # The model's later shapes and branches were recorded with the CPU's choice.
            return False
        with backend.answering(call, reference.label):
            attempt = backend.attempt_in(call, self._device, index)
        if (
            call.autocast
            and attempt.result
            and attempt.result.float_dtypes != reference.result.float_dtypes
        ):
            # The backend's autocast chose otherwise, and later calls were recorded with the CPU's.
            return False
        if not judged and attempt.result is not None:
            run_on_cpu(call, self._mirror, index)
            self._lowerings[index] = Lowering(reference.label, reference.label)
            return True
        found = conclude(backend, reference, attempt, briefly=True)
        self._lowerings[index] = replace(own_lowering(backend, found), op=reference.label)
        if found.failed:
            self._report(index, step, found)
            for slot in call.inputs:
                self._split.add(self._base(slot))
                self._send(slot)
            return False
        self._adopt(index, step, found)
        for slot in step.reshapes:
            tensor, due = self._device[slot], self._mirror[slot].shape
            for own in {tensor.shape, tensor.size()} - {due}:
                detail = f"afterwards Python reads its size as {list(own)}, and not {list(due)}"
                cause = Cause(self._lowerings[index], "wrong", detail)
                self.stale_shapes.append(Finding(cause, call.op, step.site))
        if step.views or step.reshapes:
            return True
        # Every call in half floats is judged loosely, which a trial's yardstick allows for.
        rounds = reference.rule.comparison != "exact" and not reference.dtypes & set(HALVES)
        if found.outcome == "imprecise":
            self.imprecise.add(index)
        elif rounds and found.judgement.resolution > _LOOSE:
            self.loose.add(index)
        return True

    def _adopt(self, index: int, step: Step, found: Assessment) -> None:
        reference, result = found.reference, found.attempt.result
        assert result is not None
        if step.views or step.writes or step.reshapes:
            run_on_cpu(step.call, self._mirror, index)
        else:
            store(step.call, tensors_in(reference.result.outputs), self._mirror)
        views = {view for view, _ in step.views}
        for position, slot in reference.output_slots.items():
            is_fresh = slot is not None and slot not in views and slot not in step.call.inputs
            if slot is not None and is_fresh and reference.is_read(position):
                self._mirror[slot].copy_(result.outputs[position])
        for slot in step.writes:
            self._mirror[slot].copy_(result.arguments[slot])

    def _run_on_cpu_alone(self, index: int, step: Step) -> None:
        run_on_cpu(step.call, self._mirror, index)
        for slot in dict.fromkeys((*step.call.outputs, *step.writes, *step.reshapes)):
            if slot is not None:
                self._send(slot)
        changed = (*(view for view, _ in step.views), *step.writes, *step.reshapes)
        self._split.update(map(self._base, changed))

    def _report(self, index: int, step: Step, failure: Assessment) -> None:
        alone = check_trial(self._backend, failure.reference.trial)
        if alone.outcome in FAILURES:
            self._record(step, alone.causes)
        else:
            self.suspects.append(index)

    def _record(self, step: Step, causes: tuple[Cause, ...]) -> None:
        self.findings += [Finding(cause, step.call.op, step.site) for cause in causes]
        verdict = Verdict(causes[0].verdict, causes=causes)
        self._backend.notify(replace(self._backend.position, verdict=verdict))

    def _is_stale(self, slot: int) -> bool:
        if self._checked.get(slot) == len(self._writes):
            return False
        if not same_values(self._mirror[slot], self._backend.download(self._device[slot])):
            return True
        self._checked[slot] = len(self._writes)
        return False

    def _repair(self, slot: int) -> None:
        if self._base(slot) not in self._split:
            self._report_stale(slot)
            self._split.add(self._base(slot))
        self._send(slot)

    def _report_stale(self, slot: int) -> None:
        chain = lineage(slot, self._parents)
        others = [(index, writer) for index, writer in self._writes if writer != slot]
        related = [write for write in others if self._base(write[1]) == chain[-1]]
        index, writer = (related or others or self._writes)[-1]
        step = self._graph.steps[index]
        write = self._lowering(index).op
        if related:
            written = lineage(writer, self._parents)
            apart = [s for s in written if s not in chain] or [
                s for s in chain if s not in written
            ][::-1]
            cause = lost_write(self._lowering(self._parents[apart[0]][1]), write)
        else:
            # PyTorch made a copy where the backend kept using the same memory.
            bases = (chain[-1], self._base(writer))
            maker = self._lowering(max(self._makers.get(base, -1) for base in bases))
            shared = Lowering(f"aliasing:{maker.op}", maker.op, maker.source, "aliasing")
            cause = Cause(shared, "wrong", f"{maker.op} makes no copy, so {write} changes both")
        self._record(step, (cause,))

    def _lowering(self, index: int) -> Lowering:
        op = self._graph.steps[index].call.op
        return self._lowerings.get(index) or Lowering(op, op)

    def _send(self, slot: int) -> None:
        self._device[slot] = self._backend.upload(self._mirror[slot], slot, self._graph)
        self._checked[slot] = len(self._writes)

    def _base(self, slot: int) -> int:
        return lineage(slot, self._parents)[-1]
