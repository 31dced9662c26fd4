"""Running calls on the backend and bringing back what they leave."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from opcov.backends.base import Adapter, Evidence
from opcov.backends.converted_calls import Snippet
from opcov.calls import gradients, vmap_levels
from opcov.calls.arguments import Devices, Unsupported, constant, tensors_in
from opcov.calls.execute import as_function, invoke, run_on_cpu, store
from opcov.calls.fx_program import ProgramBuilder, is_expressible
from opcov.calls.graph import Graph
from opcov.calls.operations import resolve
from opcov.errors import one_line
from opcov.records.cases import Call
from opcov.records.gate import Program
from opcov.records.jobs import Stage
from opcov.records.verdicts import Lowering
from opcov.worker.trial import Result, Trial, densified

Slots = MutableMapping[int, torch.Tensor]


@dataclass
class Attempt:
    result: Result | None = None
    error: Exception | None = None
    evidence: Evidence = field(default_factory=Evidence)
    # The error came before the call, from moving its inputs or from taking their views.
    in_setup: bool = False
    notes: list[str] = field(default_factory=list)
    # The form of its snippet, if it was converted as one program with other calls.
    batched_as: str | None = None


class Backend:
    """An adapter, with the reporting that lets the main process explain a lost worker."""

    def __init__(self, adapter: Adapter, notify: Callable[[Any], None] = lambda _: None) -> None:
        self.adapter = adapter
        self.notify = notify
        # Where in a whole model the work is.
        self.position = Stage()
        # What the latest attempt has to add to its verdict.
        self._notes: list[str] = []
        self._program: tuple[Trial, Callable[..., Any]] | None = None

    def converts(self, call: Call) -> bool:
        """Whether the call reaches the backend as an exported program."""
        return self.adapter.is_converter or (call.exported and bool(self.adapter.export_route))

    @contextlib.contextmanager
    def answering(self, call: Call, label: str) -> Iterator[None]:
        """If the process dies or hangs in here, the backend's handling of this call is at fault."""
        self.announce(self.adapter.implementation(call.op, label, Evidence()))
        try:
            yield
        finally:
            self.announce(None)

    def announce(self, lowering: Lowering | None) -> None:
        self.notify(replace(self.position, lowering=lowering))

    def upload(self, tensor: torch.Tensor, slot: int, owner: Graph | Trial) -> torch.Tensor:
        """A copy of the tensor, placed and tracked as its slot was."""
        moved = tensor.clone() if slot in owner.host else self.adapter.upload(tensor)
        return moved.requires_grad_() if slot in owner.requires_grad else moved

    def prepare(self, trial: Trial) -> Slots:
        """The trial's tensors on the backend, with its views rebuilt there."""
        slots = {slot: self.upload(t, slot, trial) for slot, t in trial.tensors.items()}
        for view in trial.views:
            self.call(view, slots)
        return slots

    def call(self, call: Call, slots: Slots, seed: int = 0) -> Any:
        """Make the call as a model would, and put its outputs in their slots."""
        inference = call.grad == "inference"
        devices = self._devices(call)
        mode = torch.inference_mode() if inference else torch.set_grad_enabled(call.grad == "on")
        if call.vjp:
            function = as_function(call, lambda given: self._invoke(call, given, devices, seed))
            tensors, wrt = [slots[s] for s in call.inputs], list(map(call.inputs.index, call.wrt))
            return self.adapter.vjp(function, tensors, wrt, gradients.cotangent_for(call))
        with mode, self.adapter.running():
            returned = self._invoke(call, slots, devices, seed)
        store(call, tensors_in(returned), slots)
        return returned

    def invoker(self, calls: Iterable[Call]) -> Callable[[Call, Slots], Any]:
        """Makes any of these calls inside a program that is already running on the backend."""
        devices = self._devices(next((call for call in calls if call.vmap), Call("")))
        return lambda call, slots: self._invoke(call, slots, devices, 0)

    def _invoke(self, call: Call, slots: Slots, devices: Devices, seed: int) -> Any:
        call = replace(call, policy=None) if call.policy else call
        with self.adapter.overlay, self._autocasting(call):
            try:
                return invoke(call, slots, devices, seed)
            except Exception as error:
                returned = _call_as_exported(call, slots, devices, seed, error)
                note = f"{call.op} was called without its trailing defaults, with which it raises"
                self._notes.append(f"{note} {one_line(error, 120)}")
                return returned

    def _autocasting(self, call: Call) -> contextlib.AbstractContextManager[Any]:
        if call.autocast is None:
            return contextlib.nullcontext()
        return self.adapter.autocasting(constant("dtype", call.autocast))

    def program(self, trial: Trial) -> Program | None:
        """What the trial traces to, on a backend that shows this."""
        call, function, wrt = trial.call, self._closure(trial), list[int]()
        slots = self.prepare(replace(trial, views=(), requires_grad=frozenset()))
        tensors = list(slots.values())
        if call.vjp:
            devices = self._devices(call)
            function = as_function(call, lambda given: self._invoke(call, given, devices, 0))
            tensors, wrt = [slots[s] for s in call.inputs], list(map(call.inputs.index, call.wrt))
        with torch.no_grad():
            return self.adapter.program(function, tensors, wrt)

    def _closure(self, trial: Trial) -> Callable[..., Any]:
        """From the trial's tensors to the call's result and its arguments afterwards."""
        calls, devices = (*trial.views, trial.call), self._devices(trial.call)

        def closure(*tensors: torch.Tensor) -> list[Any]:
            slots = dict(zip(trial.tensors, tensors, strict=True))
            for call in calls:
                returned = self._invoke(call, slots, devices, 0)
                store(call, tensors_in(returned), slots)
            return [returned, *(slots[slot] for slot in trial.call.inputs)]

        return closure

    def _compiled(self, trial: Trial) -> Callable[..., Any]:
        if self.adapter.compiles_closures:
            return self.adapter.compiled(self._closure(trial))
        calls, devices = (*trial.views, trial.call), self._devices(trial.call)
        if not all(map(is_expressible, calls)):
            raise Unsupported(
                "opcov cannot hand torch.compile a call under vmap or on NumPy values"
            )
        builder, mirror = ProgramBuilder(devices), {s: t.clone() for s, t in trial.tensors.items()}
        for slot in trial.tensors:
            builder.take(slot)
        for call in calls:
            node = builder.add(call, isinstance(run_on_cpu(call, mirror), tuple | list))
        compiled = self.adapter.compiled(
            builder.finish([node, *map(builder.nodes.__getitem__, trial.call.inputs)])
        )

        def run(*tensors: torch.Tensor) -> Any:
            with self._autocasting(trial.call):
                return compiled(*tensors)

        return run

    def _attempt_compiled(self, trial: Trial, is_repeat: bool) -> Attempt:
        if not (is_repeat and self._program and self._program[0] is trial):
            self._program = (trial, self._compiled(trial))
        program, attempt = self._program[1], Attempt()
        self._notes = attempt.notes
        try:
            slots = self.prepare(replace(trial, views=(), requires_grad=frozenset()))
            with self.adapter.observing() as attempt.evidence, torch.no_grad():
                returned, *after = program(*slots.values())
            arguments = dict(zip(trial.call.inputs, after, strict=True))
            attempt.result = self._fetch(Result.of(returned, arguments))
        except Exception as error:
            attempt.error = error.with_traceback(None)
        return attempt

    def _attempt_converted(self, trial: Trial) -> Attempt:
        snippet = Snippet(trial.tensors, trial.views, trial.call, weights=trial.requires_grad)
        found = self.adapter.converted_calls.run(snippet)
        attempt = Attempt(batched_as=snippet.form if found.in_batch else None)
        attempt.evidence.lowerings = list(dict.fromkeys(map(self.adapter.lowering_of, found.ops)))
        if isinstance(found.results, Exception):
            return replace(attempt, error=found.results)
        returned, slots = snippet.outcome(found.results)
        arguments = {slot: slots[slot] for slot in trial.call.inputs}
        return replace(attempt, result=Result.of(returned, arguments))

    def _devices(self, call: Call) -> Devices:
        devices = {"backend": self.adapter.device, "batched": self.adapter.device}
        if call.vmap:
            sample = self.adapter.upload(torch.zeros(1))
            with vmap_levels.under([(1, "error")]):
                devices["batched"] = vmap_levels.wrap(sample, [(0, 1)]).device
        return devices

    def attempt(self, trial: Trial, label: str, seed: int = 0) -> Attempt:
        """A seed other than 0 asks for one more draw from a trial that was just attempted."""
        with self.answering(trial.call, label):
            if self.converts(trial.call):
                return self._attempt_converted(trial)
            if trial.call.jit:
                return self._attempt_compiled(trial, is_repeat=seed != 0)
            try:
                slots = self.prepare(trial)
            except Exception as error:
                return Attempt(error=error, in_setup=True)
            return self.attempt_in(trial.call, slots, seed)

    def attempt_in(self, call: Call, slots: Slots, seed: int = 0) -> Attempt:
        """Run a call on tensors that are already on the backend."""
        attempt = Attempt()
        self._notes = attempt.notes
        try:
            with self.adapter.observing() as attempt.evidence:
                returned = self.call(call, slots, seed)
            attempt.result = self._fetch(Result.of(returned, {s: slots[s] for s in call.inputs}))
        except Exception as error:
            attempt.evidence.raised_in_view = self.adapter.view_code_in(error)
            attempt.error = error.with_traceback(None)
        return attempt

    def _fetch(self, result: Result) -> Result:
        everything = tensors_in([result.outputs, result.arguments])
        owned = list({id(t): t for t in everything if self.adapter.owns(t)}.values())
        copies = dict(zip(map(id, owned), self.adapter.download(owned), strict=True))
        result.misplaced = {
            position: output.device.type
            for position, output in enumerate(result.outputs)
            if isinstance(output, torch.Tensor) and id(output) not in copies
        }
        result.outputs = [densified(copies.get(id(output), output)) for output in result.outputs]
        result.arguments = {slot: copies.get(id(t), t) for slot, t in result.arguments.items()}
        return result

    def slots_after(self, trial: Trial, later_views: Sequence[Call]) -> Slots:
        """All the tensors, once the trial's call and then some views have been made."""
        if self.converts(trial.call):
            snippet = Snippet(trial.tensors, trial.views, trial.call, later_views)
            results = self.adapter.converted_calls.run(snippet).results
            if isinstance(results, Exception):
                raise results
            return snippet.outcome(results)[1]
        slots = self.prepare(trial)
        for call in (trial.call, *later_views):
            self.call(call, slots)
        return slots

    def download(self, tensor: torch.Tensor) -> torch.Tensor:
        return self.adapter.to_host(tensor)


def _call_as_exported(
    call: Call, slots: Slots, devices: Devices, seed: int, error: Exception
) -> Any:
    """A lowering that never meets an op's trailing defaults need not accept them."""
    schema = getattr(resolve(call.op), "_schema", None)
    args = list(call.args)
    while schema and 0 < len(args) <= len(schema.arguments):
        parameter = schema.arguments[len(args) - 1]
        if not parameter.has_default_value() or parameter.default_value != args[-1]:
            break
        args.pop()
    if len(args) < len(call.args):
        # If this fails too, the error to report is that of the call as the model made it.
        with contextlib.suppress(Exception):
            return invoke(replace(call, args=args), slots, devices, seed)
    raise error
