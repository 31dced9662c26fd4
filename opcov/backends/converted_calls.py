"""Recorded calls through a converter, each as a small exported program.

Starting a conversion costs far more than one more call in it, so many can be converted ahead as one
program. That only saves time: a result that is not right is asked for again, of the call alone.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any
from unittest import mock

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from opcov.calls.arguments import Unsupported, tensors_in
from opcov.calls.execute import cpu_autocast, invoke, run_on_cpu, store
from opcov.calls.exporting import as_returned, export
from opcov.calls.oplog import OpLog, storage_of
from opcov.errors import one_line
from opcov.records.cases import Call

Slots = dict[int, torch.Tensor]
Convert = Callable[[ExportedProgram], Callable[..., Any]]
# An op that a program was decomposed to, with its arguments.
Leftover = tuple[Any, tuple[Any, ...], dict[str, Any]]
_KEPT = 8
_SCALARS = {bool: torch.bool, int: torch.int64, float: torch.float64}


class Snippet:
    """A call on some tensors, after the views that lead to it and before some that follow."""

    def __init__(
        self,
        tensors: Mapping[int, torch.Tensor],
        views: Sequence[Call],
        call: Call,
        later: Sequence[Call] = (),
    ) -> None:
        self.tensors, self._call = dict(tensors), replace(call, policy=None)
        self._calls = (*views, self._call, *later)
        self._slots, log = {slot: t.clone() for slot, t in tensors.items()}, OpLog()
        results = [run_on_cpu(each, self._slots, log=log) for each in self._calls]
        self._leaves, self._structure = pytree.tree_flatten(results[len(views)])
        written = {storage_of(t) for each in log.dispatches for _, t in each.written}
        self._written = [slot for slot, t in self._slots.items() if storage_of(t) in written]
        self.draws = any(torch.Tag.nondeterministic_seeded in d.op.tags for d in log.dispatches)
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

    @property
    def ops(self) -> list[Any]:
        """Those that the converter was left with."""
        targets = (node.target for node in self.programs[-1].graph.nodes)
        return list(dict.fromkeys(filter(_computes, targets)))


@dataclass
class ConvertedCalls:
    convert: Convert
    _ahead: dict[str, list[tuple[Snippet, list[torch.Tensor]]]] = field(default_factory=dict)
    _alone: dict[str, Conversion] = field(default_factory=dict)

    def convert_ahead(self, snippets: Sequence[Snippet], beat: Callable[[], None]) -> None:
        """A batch that fails is split. `beat` is called before each conversion."""
        self._ahead.clear()
        pending = [[each for each in snippets if not each.draws]]
        while pending:
            if len(batch := pending.pop()) < 2:
                continue
            beat()
            try:
                results = self._converted(batch)(batch)
            except Exception:
                pending += (batch[: len(batch) // 2], batch[len(batch) // 2 :])
                continue
            for each, found in zip(batch, results, strict=True):
                self._ahead.setdefault(each.form, []).append((each, found))

    def take_ahead(self, snippet: Snippet) -> list[torch.Tensor] | None:
        """What it gave in a batch. That is handed out once."""
        known = self._ahead.get(snippet.form, [])
        for at, (other, _) in enumerate(known):
            if all(map(_is_same, snippet.tensors.values(), other.tensors.values())):
                return known.pop(at)[1]
        return None

    def alone(self, snippet: Snippet) -> Conversion:
        """Raises Unsupported if PyTorch cannot export it."""
        found = self._alone.pop(snippet.form, None) or self._converted([snippet])
        self._alone = dict([*self._alone.items(), (snippet.form, found)][-_KEPT:])
        return found

    def leftovers(self, snippet: Snippet) -> list[Leftover]:
        """The calls that the converter was left with, as the CPU makes them."""
        program, found = self.alone(snippet).programs[-1], list[Leftover]()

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
