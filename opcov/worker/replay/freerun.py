"""Running a whole Graph on the backend with nothing adopted, so that errors can add up or fuse.

A plain CPU run goes alongside. If they differ, so does one with rounding noise added after each
call, which shows how much this model amplifies honest differences.
"""

import contextlib
from collections.abc import Iterable, Iterator

import torch

from opcov.calls.execute import copy_call, run_on_cpu
from opcov.calls.graph import Graph, Step
from opcov.errors import one_line
from opcov.records.jobs import Stage
from opcov.records.verdicts import NARROWING, Cause, Finding, Lowering, Outcome
from opcov.worker.backend import Backend
from opcov.worker.judge.blame import NARROWING_ADVICE, NARROWING_CURE
from opcov.worker.replay.drifting import drift, with_noise
from opcov.worker.replay.lockstep import Plan

_DOUBLES = (torch.float64, torch.complex128)


class _Diverged(Exception):
    def __init__(self, index: int, outcome: Outcome, detail: str) -> None:
        self.index, self.outcome, self.detail = index, outcome, detail


def run_freely(backend: Backend, graph: Graph, plan: Plan) -> Finding | None:
    # Noise only ever widens the tolerance, and doubles the CPU's work.
    first = _FreeRun(backend, graph, plan, is_noisy=False).run()
    if first and first.cause.verdict == "wrong":
        return _FreeRun(backend, graph, plan, is_noisy=True).run()
    return first


class _FreeRun:
    def __init__(self, backend: Backend, graph: Graph, plan: Plan, is_noisy: bool) -> None:
        self._backend = backend
        self._graph = graph
        self._plan = plan
        self._plain: dict[int, torch.Tensor] = {}
        self._is_noisy = is_noisy
        self._noisy = {} if is_noisy else self._plain
        self._device: dict[int, torch.Tensor] = {}
        self._makers: dict[int, int] = {}
        self._computed: set[int] = set()
        self._generator = torch.Generator().manual_seed(0)
        self._has_doubles = False

    def run(self) -> Finding | None:
        graph = self._graph
        runs = (self._plain, self._device, *[self._noisy] * self._is_noisy)
        try:
            for index, step, constants in graph.walk(*runs):
                for slot in (*constants, *self._plan.resent.get(index, ())):
                    self._send(slot)
                if step.unchecked is None:
                    self._advance(index, step)
            resent = self._plan.resent.get(len(graph.steps), ())
            self._compare(slot for slot in graph.results if slot not in resent)
        except _Diverged as diverged:
            return self._finding(diverged)
        return None

    def _advance(self, index: int, step: Step) -> None:
        call = step.call
        pinned = index in self._plan.pinned
        if pinned and not (step.views or step.writes):
            self._compare(call.inputs)
        run_on_cpu(call, self._plain, index)
        made = [
            s for s in dict.fromkeys((*call.outputs, *step.writes, *step.reshapes)) if s is not None
        ]
        if self._is_noisy:
            self._advance_noisy(index, step, made)
        if pinned:
            self._pin(index, step, made)
            return
        self._has_doubles |= any(self._plain[slot].dtype in _DOUBLES for slot in made)
        self._makers.update(dict.fromkeys(made, index))
        self._computed.difference_update(made)
        with self._answering(index):
            self._backend.call(call, self._device, index)

    def _advance_noisy(self, index: int, step: Step, made: list[int]) -> None:
        noisy, pinned = self._noisy, index in self._plan.pinned
        if not pinned or step.views or step.reshapes:
            run_on_cpu(step.call, noisy, index)
        for slot in made:
            is_written = slot in step.writes
            if pinned and is_written:
                noisy[slot].copy_(self._plain[slot])
            elif pinned and slot not in noisy:
                noisy[slot] = self._plain[slot].clone()
            elif index in self._plan.rounding and (is_written or slot not in step.call.inputs):
                noisy[slot].copy_(with_noise(noisy[slot], self._generator))

    def _pin(self, index: int, step: Step, made: list[int]) -> None:
        for slot in made:
            self._makers.pop(slot, None)
            if slot in step.writes and index not in self._plan.detoured:
                self._overwrite(index, slot)
            else:
                self._send(slot)

    def _overwrite(self, index: int, slot: int) -> None:
        """Write the CPU's values in place, so that the tensor's views see them too."""
        target = self._device[slot]
        self._send(slot)
        with self._answering(index):
            self._backend.call(copy_call(0, 1), {0: target, 1: self._device[slot]})
        self._device[slot] = target

    def _compare(self, slots: Iterable[int]) -> None:
        made = [slot for slot in slots if slot in self._makers]
        if made and self._backend.adapter.is_lazy:
            self._compute(made)
        for slot in made:
            with self._answering(self._makers[slot]):
                observed = self._backend.download(self._device[slot])
            if problem := drift(self._plain[slot], self._noisy[slot], observed):
                raise _Diverged(self._makers[slot], "wrong", problem)

    def _compute(self, slots: list[int]) -> None:
        """These in one program, with what is made on the way to them and read again later.

        A lazy backend would otherwise compile all that came before anew for each value.
        """
        pending, alive = slots[::-1], []
        while pending:
            if (slot := pending.pop()) in self._makers and slot not in self._computed:
                self._computed.add(slot)
                alive += [self._device[slot]] if slot in self._device else []
                pending += self._graph.steps[self._makers[slot]].call.inputs
        # Reading them one by one then tells which of them raises.
        with contextlib.suppress(_Diverged), self._answering(self._makers[slots[0]]):
            self._backend.adapter.to_host(alive)

    @contextlib.contextmanager
    def _answering(self, index: int) -> Iterator[None]:
        step = self._graph.steps[index]
        self._backend.position = Stage(op=step.call.op, site=step.site)
        self._backend.announce(self._program(index))
        try:
            yield
        except Exception as error:
            raise _Diverged(index, "error", one_line(error)) from None
        finally:
            self._backend.announce(None)

    def _program(self, index: int) -> Lowering:
        op = self._plan.lowerings[index].op
        return Lowering(f"program:{op}", op)

    def _finding(self, diverged: _Diverged) -> Finding:
        lowering, step = self._program(diverged.index), self._graph.steps[diverged.index]
        context = "each call is right alone, but not the run up to this one"
        if self._backend.adapter.narrows and self._has_doubles and diverged.outcome == "wrong":
            lowering, context = Lowering(NARROWING, lowering.op), NARROWING_CURE
        advice = NARROWING_ADVICE if lowering.id == NARROWING else None
        cause = Cause(lowering, diverged.outcome, f"{context}: {diverged.detail}", advice)
        return Finding(cause, step.call.op, step.site)

    def _send(self, slot: int) -> None:
        self._device[slot] = self._backend.upload(self._plain[slot], slot, self._graph)
