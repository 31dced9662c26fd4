"""Recorded calls through a converter, each as a small exported program.

Starting a conversion costs far more than one more call in it, so many can be converted ahead as one
program. That only saves time: a result that is not right is asked for again, of the call alone.
"""

import contextlib
import functools
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any
from unittest import mock

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from opcov.calls.arguments import Unsupported, tensors_in
from opcov.calls.dispatch_log import OpLog, storage_of
from opcov.calls.execute import cpu_autocast, invoke, run_on_cpu, store
from opcov.calls.exporting import as_returned, export
from opcov.errors import one_line
from opcov.records.cases import Call

Slots = dict[int, torch.Tensor]
Convert = Callable[[ExportedProgram], Callable[..., Any]]
# An op that a program was decomposed to, with its arguments.
Leftover = tuple[Any, tuple[Any, ...], dict[str, Any]]
_KEPT, _FEW = 8, 8
_OP = re.compile(r"\baten(?:\.|::)(\w+)")
_SCALARS = {bool: torch.bool, int: torch.int64, float: torch.float64}


class Snippet:
    """A call on some tensors, after the views that lead to it and before some that follow."""

    def __init__(
        self,
        tensors: Mapping[int, torch.Tensor],
        views: Sequence[Call],
        call: Call,
        later: Sequence[Call] = (),
        weights: Collection[int] = (),
    ) -> None:
        """`weights` are the slots that hold a model's parameters."""
        self.weights = [slot for slot in tensors if slot in weights]
        self.tensors, self._call = dict(tensors), replace(call, policy=None, exported=False)
        self._calls = (*views, self._call, *later)
        self._slots, log = {slot: t.clone() for slot, t in tensors.items()}, OpLog()
        results = [run_on_cpu(each, self._slots, log=log) for each in self._calls]
        self._leaves, self._structure = pytree.tree_flatten(results[len(views)])
        written = {storage_of(t) for each in log.dispatches for _, t in each.written}
        self._written = [slot for slot, t in self._slots.items() if storage_of(t) in written]
        seeded = (d for d in log.dispatches if torch.Tag.nondeterministic_seeded in d.op.tags)
        # Attention has that tag for its dropout, which is mostly off.
        self.draws = any(each.arguments.get("dropout_p") != 0 for each in seeded)
        layouts = [(slot, t.shape, t.dtype, t.stride()) for slot, t in tensors.items()]
        # Snippets of one form are one program.
        self.form = repr((self._calls, layouts))

    def forward(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Its results, and then what it wrote. It leaves its inputs alone."""
        given = zip(self.tensors, tensors, strict=True)
        slots = {slot: t.clone() if slot in self._written else t for slot, t in given}
        for call in self._calls:
            with cpu_autocast(call):
                returned = invoke(call, slots, {})
            store(call, tensors_in(returned), slots)
            if call is self._call:
                leaves = pytree.tree_leaves(returned)
        outputs = [
            torch.scalar_tensor(leaf, dtype=_SCALARS[type(own)]) if type(own) in _SCALARS else leaf
            for leaf, own in zip(leaves, self._leaves, strict=True)
            if own is not None
        ]
        return [*outputs, *(slots[slot] for slot in self._written)]

    def outcome(self, found: Sequence[torch.Tensor]) -> tuple[Any, Slots]:
        """From what `forward` gives: what the call returned, and all the slots afterwards."""
        values, leaves = iter(found), list[Any]()
        for own in self._leaves:
            value = None if own is None else next(values)
            leaves.append(value.item() if value is not None and type(own) in _SCALARS else value)
        written = dict(zip(self._written, values, strict=True))
        return pytree.tree_unflatten(leaves, self._structure), self._slots | written


@dataclass
class Conversion:
    # As it was given to the converter, and after each time that the converter decomposed it.
    programs: list[ExportedProgram]
    run: Callable[..., Any] | None = None
    error: Exception | None = None

    def __call__(self, snippets: Sequence[Snippet]) -> list[list[torch.Tensor]]:
        if self.run is None:
            raise self.error or RuntimeError("the converter returned None")
        with torch.no_grad():
            return as_returned(self.programs[0], self.run(*(t.clone() for t in _inputs(snippets))))

    @functools.cached_property
    def ops(self) -> list[list[Any]]:
        """For each snippet, the ops that the converter was left with."""
        program = self.programs[-1]
        (output,) = program.graph.find_nodes(op="output")
        structure: Any = self.programs[0].call_spec.out_spec
        results = output.args[0][len(output.args[0]) - structure.num_leaves :]
        order = {node: at for at, node in enumerate(program.graph.nodes)}
        return [
            list(dict.fromkeys(n.target for n in sorted(nodes, key=order.__getitem__)))
            for nodes in map(_computing_nodes, pytree.tree_unflatten(results, structure))
        ]


@dataclass(frozen=True)
class Converted:
    """What came of a snippet: its results or an error, and the ops that it was converted to."""

    ops: list[Any]
    results: list[torch.Tensor] | Exception
    in_batch: bool = False


@dataclass(frozen=True)
class _Batch:
    conversion: Conversion
    snippets: Sequence[Snippet]
    results: list[list[torch.Tensor]]


@dataclass
class ConvertedCalls:
    convert: Convert
    # Gives the matmul precision of the moment, which a conversion may build in.
    precision: Callable[[], str]
    # Whether running a batch again, with other values for one call, is cheaper than converting.
    reruns: bool
    # By form, each batch that has such a snippet, and its place there.
    _batched: dict[str, list[tuple[_Batch, int]]] = field(default_factory=dict)
    _alone: dict[tuple[str, str], Conversion] = field(default_factory=dict)

    def forget(self) -> None:
        self._batched.clear()
        self._alone.clear()

    def convert_ahead(self, snippets: Sequence[Snippet], beat: Callable[[], None]) -> None:
        """A batch that fails is split. `beat` is called before each conversion."""
        pending = [[each for each in snippets if not each.draws]]
        while pending:
            if len(part := pending.pop()) < 2:
                continue
            beat()
            conversion = None
            try:
                conversion = self._converted(part)
                batch = _Batch(conversion, part, conversion(part))
            except Exception as error:
                pending += _split(part, conversion, error)
                continue
            for at, each in enumerate(part):
                self._batched.setdefault(each.form, []).append((batch, at))

    def leave_batch(self, form: str) -> None:
        """From now on, such snippets are converted alone."""
        self._batched.pop(form, None)

    def run(self, snippet: Snippet) -> Converted:
        """Raises Unsupported if PyTorch cannot export it."""
        places = self._batched.get(snippet.form, [])
        for batch, at in places:
            if all(map(_is_same, snippet.tensors.values(), batch.snippets[at].tensors.values())):
                return Converted(batch.conversion.ops[at], batch.results[at], in_batch=True)
        for batch, at in places[: self.reruns]:
            try:
                results = batch.conversion(
                    [*batch.snippets[:at], snippet, *batch.snippets[at + 1 :]]
                )
            except Exception:
                break
            return Converted(batch.conversion.ops[at], results[at], in_batch=True)
        conversion = self._convert_alone(snippet)
        try:
            return Converted(conversion.ops[0], conversion([snippet])[0])
        except Exception as error:
            failure = Converted(conversion.ops[0], error.with_traceback(None))
        found = self._with_constant_weights(snippet)
        return failure if found is None else replace(failure, results=found)

    def _with_constant_weights(self, snippet: Snippet) -> list[torch.Tensor] | None:
        """A converter need not take as an input what every model gives it as a parameter."""
        given = {s: t.clone() for s, t in snippet.tensors.items() if s not in snippet.weights}
        if not (snippet.weights and given):
            return None

        class Layer(torch.nn.Module):
            def __init__(self) -> None:
                super().__init__()
                self.weights = torch.nn.ParameterList(
                    snippet.tensors[slot].clone() for slot in snippet.weights
                )

            def forward(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
                slots = dict(
                    zip((*given, *snippet.weights), (*tensors, *self.weights), strict=True)
                )
                return snippet.forward([slots[slot] for slot in snippet.tensors])

        try:
            program = export(Layer(), tuple(given.values()), {})
            with torch.no_grad():
                return as_returned(program, self.convert(program)(*given.values()))
        except Exception:
            # The first error is the one to report.
            return None

    def _convert_alone(self, snippet: Snippet) -> Conversion:
        key = (snippet.form, self.precision())
        found = self._alone.pop(key, None) or self._converted([snippet])
        self._alone = dict([*self._alone.items(), (key, found)][-_KEPT:])
        return found

    def leftovers(self, snippet: Snippet) -> list[Leftover]:
        """The calls that the converter was left with, as the CPU makes them."""
        program, found = self._convert_alone(snippet).programs[-1], list[Leftover]()

        class Interpreter(torch.fx.Interpreter):
            def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
                if _computes(target):
                    copies = pytree.tree_map_only(torch.Tensor, torch.clone, (args, dict(kwargs)))
                    found.append((target, *copies))
                return super().call_function(target, args, kwargs)

        given = tuple(tensor.clone() for tensor in snippet.tensors.values())
        with torch.no_grad():
            Interpreter(program.graph_module).run(*program._graph_module_flat_inputs(given, {}))
        return found

    def _converted(self, snippets: Sequence[Snippet]) -> Conversion:
        class Calls(torch.nn.Module):
            def forward(self, *tensors: torch.Tensor) -> list[list[torch.Tensor]]:
                given = iter(tensors)
                return [each.forward([next(given) for _ in each.tensors]) for each in snippets]

        try:
            found = Conversion([export(Calls(), tuple(t.clone() for t in _inputs(snippets)), {})])
        except Exception as error:
            raise Unsupported(f"torch.export does not take it: {one_line(error, 160)}") from None
        try:
            with _noting_decompositions(found.programs):
                found.run = self.convert(found.programs[0])
        except Exception as error:
            found.error = error
        return found


def _split(
    snippets: list[Snippet], conversion: Conversion | None, error: Exception
) -> list[list[Snippet]]:
    """By the first op that the error names, or else in halves. This only saves conversions."""
    if conversion and (named := _OP.search(str(error))):
        name = f"aten.{named[1]}"
        has_op = [any(str(op.overloadpacket) == name for op in ops) for ops in conversion.ops]
        parts = [
            [s for s, has in zip(snippets, has_op, strict=True) if has == wanted]
            for wanted in (True, False)
        ]
        if all(parts):
            return parts
        # The op may well fail in them all, and trying halves would then double the work.
        if parts[0] and len(snippets) <= _FEW:
            return []
    return [snippets[: len(snippets) // 2], snippets[len(snippets) // 2 :]]


def _computing_nodes(results: Sequence[Any]) -> list[torch.fx.Node]:
    """Those that the results depend on."""
    seen, pending = set(), [each for each in results if isinstance(each, torch.fx.Node)]
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending += node.all_input_nodes
    return [node for node in seen if _computes(node.target)]


def _inputs(snippets: Sequence[Snippet]) -> list[torch.Tensor]:
    return [tensor for each in snippets for tensor in each.tensors.values()]


def _computes(target: Any) -> bool:
    is_op = isinstance(target, torch._ops.OpOverload)
    return is_op and not target.__name__.startswith(("_assert", "sym_"))


def _is_same(first: torch.Tensor, second: torch.Tensor) -> bool:
    return torch.equal(*(t.reshape(-1).contiguous().view(torch.uint8) for t in (first, second)))


@contextlib.contextmanager
def _noting_decompositions(programs: list[ExportedProgram]) -> Iterator[None]:
    original = ExportedProgram.run_decompositions

    @functools.wraps(original)
    def noted(*args: Any, **kwargs: Any) -> ExportedProgram:
        programs.append(original(*args, **kwargs))
        return programs[-1]

    with mock.patch.object(ExportedProgram, "run_decompositions", noted):
        yield
