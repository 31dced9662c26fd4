"""A backend for `torch.compile` that leaves some calls out of what it compiles."""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import fx
from torch.fx.passes.split_module import split_module
from torch.overrides import TorchFunctionMode

from opcov.calls import operations
from opcov.calls.arguments import tensors_in
from opcov.calls.call_keys import signature

Compiler = Callable[[fx.GraphModule, list[Any]], Callable[..., Any]]


def compiling_around(
    name: str, wanted: Collection[str], watcher: AbstractContextManager[Any]
) -> Compiler:
    """The calls with a wanted signature run under the watcher, between compiled pieces."""
    compile_graph = torch._dynamo.lookup_backend(name)

    def compiler(module: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        pieces, number = {}, 0
        for node in module.graph.nodes if wanted else ():
            is_apart = node.op in ("call_function", "call_method") and _signature(node) in wanted
            number += is_apart != number % 2
            pieces[node] = number
        if not number:
            return compile_graph(module, inputs)
        whole = split_module(module, module, pieces.__getitem__, keep_original_order=True)
        for label, piece in list(whole.named_children()):
            is_apart = int(label.rpartition("_")[2]) % 2 == 1
            setattr(whole, label, _Piece(piece, watcher if is_apart else compile_graph))
        return whole

    return compiler


class _Piece(torch.nn.Module):
    def __init__(self, graph: Any, way: Compiler | AbstractContextManager[Any]) -> None:
        super().__init__()
        self._graph, self._way = graph, way
        self._compiled: list[Callable[..., Any]] = []

    def forward(self, *inputs: Any) -> Any:
        if isinstance(self._way, AbstractContextManager):
            with self._way:
                return self._graph(*inputs)
        output = next(node for node in self._graph.graph.nodes if node.op == "output")
        if not self._compiled:
            # A compiler takes only a graph that returns a tuple.
            self._is_single = isinstance(output.args[0], fx.Node)
            output.args = ((output.args[0],) if self._is_single else output.args[0] or (),)
            self._graph.recompile()
            self._compiled.append(self._way(self._graph, list(inputs)))
        result = self._compiled[0](*inputs)
        return result[0] if self._is_single else result


class _Met(Exception):
    pass


class _Meeting(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise _Met(signature(operations.name_of(func), args, kwargs or {}))


def _signature(node: fx.Node) -> str:
    """As a function mode meets the call, which may be under another name and with keywords."""
    # Other nodes switch modes, such as autocast, and must not be run here.
    if not tensors_in(node.meta.get("example_value")):
        return ""
    function: Any = node.target
    args, kwargs = fx.map_arg((node.args, node.kwargs), lambda n: n.meta.get("example_value"))
    if isinstance(function, str):
        function, args = getattr(args[0], function), args[1:]
    try:
        with _Meeting():
            function(*args, **kwargs)
    except _Met as met:
        return str(met)
    except (AttributeError, TypeError):
        # An argument has no example, as a subgraph has not.
        pass
    return ""
