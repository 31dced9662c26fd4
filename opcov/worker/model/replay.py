"""Recorded calls as a program: all of a Graph, or any part of it.

A call that cannot be compared in the program is cut out of it. What it reads becomes an output,
and what it made on the CPU becomes an input. Both sides run the very same program.
"""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch

from opcov.backends.routes import Route
from opcov.calls.arguments import Devices, short_name, tensors_in
from opcov.calls.dispatch_log import UNINITIALISED, OpLog
from opcov.calls.execute import cpu_autocast, invoke, run_on_cpu, store
from opcov.calls.exporting import Inputs
from opcov.calls.fx_program import ProgramBuilder, is_expressible
from opcov.calls.graph import Graph, Step, lineage
from opcov.records.cases import Call
from opcov.records.modes import Mode
from opcov.worker.backend import Backend
from opcov.worker.model.discontinuous_ops import is_choice
from opcov.worker.model.layer_errors import Taps
from opcov.worker.model.subject import Fresh, Subject

Slots = dict[int, torch.Tensor]
_CALL = Call("")


@dataclass(frozen=True)
class Line:
    """`take` fills a slot from the next input, `give` makes it an output, `tap` ends a layer."""

    kind: Literal["take", "call", "give", "tap", "drop"]
    slot: int = -1
    call: Call = _CALL
    # The call returns a tuple, or what is given is written to later.
    flag: bool = False
    path: str = ""


@dataclass
class Program:
    lines: list[Line] = field(default_factory=list)
    inputs: list[torch.Tensor] = field(default_factory=list)
    # Positions among the inputs: of those that stay on the CPU, and of those to differentiate by.
    host: set[int] = field(default_factory=set)
    trained: set[int] = field(default_factory=set)
    # The step that makes each output.
    makers: list[Step] = field(default_factory=list)


class Replay(Subject):
    def __init__(
        self, backend: Backend, graph: Graph, avoided: Collection[int], mode: Mode, route: Route
    ) -> None:
        self._backend = backend
        self.program = _Cutter(graph, avoided, mode, route).build()
        self._moved = [at for at in range(len(self.program.inputs)) if at not in self.program.host]

    @contextlib.contextmanager
    def fresh(self, runs: int, taps: Taps, route: Route | None) -> Iterator[Fresh]:
        program, adapter = self.program, self._backend.adapter
        run: Callable[..., list[torch.Tensor]]
        if route and route.watching != "calls":
            run = _as_graph(program, {} if route.convert else {"backend": adapter.device}, taps)
        else:
            calls = (line.call for line in program.lines)
            make = self._backend.invoker(calls) if route else _on_cpu

            def run(*tensors: torch.Tensor) -> list[torch.Tensor]:
                return _interpret(program.lines, tensors, make, taps)

        # On the CPU the program may write to these. Moving them makes copies anyway.
        is_copied = not route or route.convert
        given = [program.inputs[at] for at in self._moved]
        inputs: list[Inputs] = [
            (tuple(t.clone() if is_copied else t for t in given), {}) for _ in range(runs)
        ]
        yield _Module(run, {at: program.inputs[at] for at in program.host}), inputs

    def outputs(self, result: Any) -> Iterator[tuple[str, Any]]:
        for number, (step, tensor) in enumerate(zip(self.program.makers, result, strict=True)):
            place = f" at {step.site.source}" * bool(step.site.source)
            yield f"output[{number}], from {step.call.op}{place},", tensor

    def variables(self, module: torch.nn.Module, inputs: Inputs) -> dict[str, torch.Tensor]:
        pairs = zip(self._moved, inputs[0], strict=True)
        return {f"input[{at}]": tensor for at, tensor in pairs if at in self.program.trained}


class _Module(torch.nn.Module):
    def __init__(self, run: Callable[..., list[torch.Tensor]], host: Slots) -> None:
        super().__init__()
        self.run, self.host = run, sorted(host.items())

    def forward(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        every = list(tensors)
        for position, tensor in self.host:
            every.insert(position, tensor.clone())
        return self.run(*every)


def _on_cpu(call: Call, slots: Slots) -> Any:
    with cpu_autocast(call):
        return invoke(call, slots, {})


def _interpret(
    lines: Sequence[Line],
    tensors: Iterable[torch.Tensor],
    make: Callable[[Call, Slots], Any],
    taps: Taps,
) -> list[torch.Tensor]:
    slots: Slots = {}
    inputs, outputs = iter(tensors), []
    for line in lines:
        if line.kind == "take":
            slots[line.slot] = next(inputs)
        elif line.kind == "call":
            made = tensors_in(make(line.call, slots))
            store(line.call, made, slots)
            slots |= {line.slot: made[0]} if line.slot >= 0 else {}
        elif line.kind == "give":
            outputs.append(slots[line.slot].clone() if line.flag else slots[line.slot])
        elif line.kind == "drop":
            slots.pop(line.slot, None)
        elif taps.layers is None or line.path in taps.layers:
            taps.take_layer(line.path, slots[line.slot])
    return outputs


def _as_graph(program: Program, devices: Devices, taps: Taps) -> torch.fx.GraphModule:
    def tap(path: str, tensor: torch.Tensor) -> None:
        taps.take_layer(path, tensor)

    builder, outputs = ProgramBuilder(devices), []
    for line in program.lines:
        if line.kind == "take":
            builder.take(line.slot)
        elif line.kind == "call":
            node = builder.add(line.call, line.flag)
            builder.nodes |= {line.slot: node} if line.slot >= 0 else {}
        elif line.kind == "give":
            node = builder.nodes[line.slot]
            outputs.append(builder.add_function(torch.clone, node) if line.flag else node)
        elif line.kind == "tap" and line.path in (taps.layers or ()):
            builder.add_function(tap, line.path, builder.nodes[line.slot])
    return builder.finish(outputs)


class _Cutter:
    """Builds the program while it runs the graph on the CPU."""

    def __init__(self, graph: Graph, avoided: Collection[int], mode: Mode, route: Route) -> None:
        self._graph, self._avoided, self._mode, self._route = graph, avoided, mode, route
        self._program = Program()
        self._values: Slots = {}
        # The slots that the program holds, by their base, and those that it has yet to give out.
        self._held: dict[int, set[int]] = defaultdict(set)
        self._makers: dict[int, Step] = {}
        # The bases whose views no longer all share memory in the program.
        self._split: set[int] = set()
        self._parents, self._changing = graph.parents(), graph.changed_bases() | graph.host

    def build(self) -> Program:
        graph, ends, expired = self._graph, layer_ends(self._graph), defaultdict(list)
        for slot, index in graph.last_uses().items():
            expired[index].append(slot)
        for index, step, _ in graph.walk(self._values):
            if step.unchecked is None:
                self._advance(index, step)
            else:
                self._give(step.call.inputs)
            outputs = (*step.call.outputs, *step.writes)
            last = next((s for s in outputs if s in self._makers and s in graph.inexact), None)
            if last is not None:
                self._add(Line("tap", last, path=path) for path in ends.get(index, ()))
            self._drop(slot for slot in expired.get(index, ()) if slot not in self._changing)
        self._give(graph.results)
        return self._program

    def _advance(self, index: int, step: Step) -> None:
        call, log = step.call, OpLog()
        before = {s: self._snapshot(s) for s in call.inputs if s not in self._held[self._base(s)]}
        result = run_on_cpu(call, self._values, index, log)
        changed = dict.fromkeys((*call.outputs, *step.writes, *step.reshapes))
        made = [slot for slot in changed if slot is not None]
        is_whole = made and None not in changed and len(tensors_in(result)) == len(call.outputs)
        bases = [self._base(slot) for slot in (*step.writes, *step.reshapes)]
        if not is_whole or self._is_cut(index, step, log, result):
            self._give([*(() if step.views else call.inputs), *bases])
            self._split.update(bases, (self._base(view) for view, _ in step.views))
            self._drop([slot for base in bases for slot in self._held[base]])
            return
        for slot, tensor in before.items():
            self._take(slot, tensor)
        self._add([Line("call", call=call, flag=isinstance(result, tuple | list))])
        for slot in made:
            self._held[self._base(slot)].add(slot)
            self._makers[slot] = step
            if call.autocast and slot in self._graph.inexact and self._base(slot) == slot:
                # Later calls were recorded with the CPU's choice of dtype.
                dtype = {"dtype": short_name(self._values[slot].dtype)}
                self._add([Line("call", slot, Call("torch.Tensor.to", [{"tensor": slot}, dtype]))])
        self._split.update(bases if lost_write(index) in self._avoided else ())
        for base in bases:
            self._drop(self._held[base].difference(made) if base in self._split else ())
            self._makers.update(dict.fromkeys(self._held[base], step))
        if any(dispatch.depends_on_data for dispatch in log.dispatches):
            # And with the shapes that the CPU's values gave.
            self._give(made)
            self._drop(made)

    def _is_cut(self, index: int, step: Step, log: OpLog, result: Any) -> bool:
        call, mode, route = step.call, self._mode, self._route
        if index in self._avoided or log.undefined is not None or _draws(index, log):
            return True
        if log.dispatches and log.dispatches[-1].name in UNINITIALISED:
            return True
        if route.watching != "calls" and (call.autocast or not is_expressible(call)):
            return True
        if mode.differentiates and call.grad != "on":
            return True
        given = [self._values[slot] for slot in call.inputs]
        if route.watching == "none" and is_choice(call.op, given, tensors_in(result), False):
            return True
        is_traced = mode.compiles or route.convert is not None
        return is_traced and any(dispatch.depends_on_data for dispatch in log.dispatches)

    def _snapshot(self, slot: int) -> torch.Tensor:
        tensor = self._values[slot]
        return tensor.clone() if self._base(slot) in self._changing else tensor

    def _take(self, slot: int, tensor: torch.Tensor) -> None:
        program, graph, base = self._program, self._graph, self._base(slot)
        position = len(program.inputs)
        program.inputs.append(tensor)
        self._add([Line("take", slot)])
        self._held[base].add(slot)
        if slot in graph.host:
            program.host.add(position)
        elif slot in graph.trained and self._mode.differentiates:
            program.trained.add(position)
            if base in self._changing:
                # Autograd lets nothing write to a leaf.
                self._add([Line("call", slot, Call("torch.clone", [{"tensor": slot}]))])

    def _give(self, slots: Iterable[int]) -> None:
        for slot in slots:
            if step := self._makers.pop(slot, None):
                self._add([Line("give", slot, flag=self._base(slot) in self._changing)])
                self._program.makers.append(step)

    def _drop(self, slots: Iterable[int]) -> None:
        """If the program needs them again, it takes the CPU's."""
        for slot in list(slots):
            if slot in self._held[self._base(slot)]:
                self._held[self._base(slot)].remove(slot)
                self._makers.pop(slot, None)
                self._add([Line("drop", slot)])

    def _add(self, lines: Iterable[Line]) -> None:
        self._program.lines += lines

    def _base(self, slot: int) -> int:
        return lineage(slot, self._parents)[-1]


def lost_write(index: int) -> int:
    """Among the avoided steps, one that runs although its write does not reach the other views."""
    return -1 - index


def _draws(seed: int, log: OpLog) -> bool:
    if not any(torch.Tag.nondeterministic_seeded in each.op.tags for each in log.dispatches):
        return False
    untouched = torch.Generator().manual_seed(seed).get_state()
    has_own = any(each.arguments.get("generator") is not None for each in log.dispatches)
    return has_own or not torch.default_generator.get_state().equal(untouched)


def layer_ends(graph: Graph) -> dict[int, list[str]]:
    """By step, the paths of the layers whose last call it is, innermost first."""

    def within(path: str) -> list[str]:
        parts = path.split(".") if path else []
        return [".".join(parts[:count]) for count in range(len(parts), 0, -1)]

    paths = [step.site.module for step in graph.steps]
    called = set(paths)
    ends = {}
    for index, (path, following) in enumerate(zip(paths, [*paths[1:], ""], strict=False)):
        if path != following:
            left = (each for each in within(path) if each not in within(following))
            # A list of layers has a path, and is never called.
            ends[index] = [each for each in left if each in called or each[-1].isdigit()]
    return ends


def sliced(graph: Graph, kept: Collection[int]) -> Graph:
    """Some steps as a graph of their own. Its results are only what it does not use up itself."""
    kept = set(kept)
    steps = [step for index, step in enumerate(graph.steps) if index in kept]
    parents, changing, last = graph.parents(), graph.changed_bases(), max(kept, default=-1)
    values: Slots = {}
    constants: Slots = {}
    made: dict[int | None, None] = {}
    for index, step, _ in graph.walk(values):
        if index > last:
            break
        for slot in step.call.inputs if index in kept else ():
            if slot not in made and slot not in constants:
                is_shared = lineage(slot, parents)[-1] not in changing
                constants[slot] = values[slot] if is_shared else values[slot].clone()
        made |= dict.fromkeys((*step.call.outputs, *step.writes) if index in kept else ())
        if step.unchecked is None:
            run_on_cpu(step.call, values, index)
    inside = {slot for step in steps for slot in step.call.inputs}
    others = (step for index, step in enumerate(graph.steps) if index not in kept)
    wanted = {*graph.results, *(slot for step in others for slot in step.call.inputs)}
    written = [lineage(slot, parents) for step in steps for slot in step.writes]
    made |= dict.fromkeys(slot for chain in written for slot in chain if slot in constants)
    unread = {s for step in steps for s in step.call.outputs[1:] if s not in wanted}
    spent = inside | unread
    results = [s for s in made if s is not None and (s in wanted or s not in spent)]
    trained = {slot for step in steps for slot in step.call.wrt} & graph.inexact & constants.keys()
    return replace(graph, steps=steps, constants=constants, results=results, trained=trained)
