"""Recorded calls as one fx module, which a compiler or an exporter can take whole."""

import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import fx

from opcov.calls import operations
from opcov.calls.arguments import Devices, decode, rewrite
from opcov.records.cases import Call
from opcov.records.op_names import base_name


def is_expressible(call: Call) -> bool:
    """Whether the call can stand in generated code."""
    found: list[Any] = []
    rewrite(
        [call.args, *call.kwargs.values()],
        dict.fromkeys(("numpy", "generator", "type"), found.append),
    )
    is_named = all(key.isidentifier() for key in call.kwargs)
    return is_named and not (found or call.vmap or call.op == operations.SET_DATA)


class ProgramBuilder:
    def __init__(self, devices: Devices) -> None:
        self._graph = fx.Graph()
        self._devices = devices
        self._first: fx.Node | None = None
        self._inputs = 0
        self.nodes: dict[int, fx.Node] = {}

    def take(self, slot: int) -> None:
        """Fill a slot from the program's next input."""
        with self._graph.inserting_before(self._first or self._graph._root):
            self.nodes[slot] = self._graph.placeholder(f"x{self._inputs}")
        self._inputs += 1

    def add(self, call: Call, is_sequence: bool) -> fx.Node:
        function = operations.resolve(call.op)
        args = tuple(decode(call.args, self.nodes, self._devices, 0))
        kwargs = {k: decode(v, self.nodes, self._devices, 0) for k, v in call.kwargs.items()}
        name = base_name(call.op)
        if not call.op.startswith("torch.Tensor."):
            node = self._graph.call_function(function, args, kwargs)
        elif call.op in (operations.GET_ITEM, operations.SET_ITEM):
            node = self._graph.call_function(getattr(operator, name.strip("_")), args)
        elif callable(getattr(torch.Tensor, name)):
            node = self._graph.call_method(name, args, kwargs)
        else:
            node = self._graph.call_function(getattr, (args[0], name))
        self._first = self._first or node
        for position, slot in enumerate(call.outputs):
            if slot is not None and slot not in self.nodes:
                pick = (node, position)
                self.nodes[slot] = (
                    self._graph.call_function(operator.getitem, pick) if is_sequence else node
                )
        return node

    def add_function(self, function: Callable[..., Any], *args: Any) -> fx.Node:
        node = self._graph.call_function(function, args)
        self._first = self._first or node
        return node

    def finish(self, outputs: Iterable[fx.Node]) -> fx.GraphModule:
        self._graph.output(list(outputs))
        return fx.GraphModule(torch.nn.Module(), self._graph)
