"""The export tracer: the aten graph of `torch.export`, neither decomposed nor functionalized."""

import re
from typing import Any

import torch
from torch.export import ExportedProgram

from opcov.calls import vmap_levels
from opcov.calls.arguments import BACKEND, tensors_in
from opcov.calls.dispatch_log import bind
from opcov.calls.graph import Graph
from opcov.errors import one_line
from opcov.records.traces import Site
from opcov.tracers.recording.builder import OTHER_TRANSFORM, GraphBuilder
from opcov.tracers.recording.call_sites import source_line
from opcov.tracers.recording.hidden_calls import HiddenCalls

_FRAME = re.compile(r'File "(.+)", line (\d+)')


def record_export(program: ExportedProgram, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Graph:
    builder = GraphBuilder()
    inputs = program._graph_module_flat_inputs(args, kwargs)
    with torch.no_grad():
        result = _Interpreter(program.graph_module, builder).run(*inputs)
    return builder.finish(result, inputs)


def weights_read(program: ExportedProgram) -> list[torch.Tensor]:
    signature, state = program.graph_signature, {**program.constants, **program.state_dict}
    names = {**signature.inputs_to_parameters, **signature.inputs_to_buffers}
    used = (node.name for node in program.graph.nodes if node.users and node.name in names)
    return tensors_in([state.get(names[name]) for name in used])


class _Interpreter(torch.fx.Interpreter):
    def __init__(self, module: torch.fx.GraphModule, builder: GraphBuilder) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._builder = builder
        self._site = Site()

    def run_node(self, n: torch.fx.Node) -> Any:
        modules = list(n.meta.get("nn_module_stack", {}).values())
        frames = [(file, int(line)) for file, line in _FRAME.findall(n.stack_trace or "")]
        self._site = Site(modules[-1][0] if modules else "", source_line(reversed(frames)))
        result = super().run_node(n)
        for tensor in tensors_in(result):
            self._builder.place(tensor)
        return result

    def call_function(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if isinstance(target, torch._ops.HigherOrderOperator):
            return self._call_higher_order(target, args, kwargs)
        if not isinstance(target, torch._ops.OpOverload) or target.__name__.startswith("sym_"):
            return target(*args, **kwargs)
        if target.__name__.startswith("_assert"):
            return None
        if vmap_levels.current_levels() is None:
            self._builder.gap(OTHER_TRANSFORM)
            return target(*args, **kwargs)
        args, kwargs = _for_backend(target, args, kwargs)
        return self._builder.record(str(target), target, args, kwargs, self._site)

    def _call_higher_order(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        match target.name():
            case "wrap_with_set_grad_enabled":
                with torch.set_grad_enabled(args[0]):
                    return self._call_graph(*args[1:])
            case "wrap_with_autocast":
                with torch.autocast(*args[:4]):
                    return self._call_graph(*args[4:])
            case "flat_apply":
                # An opaque Python call, such as the indexing that transformers does under vmap.
                with HiddenCalls(self.call_function):
                    return target(*args, **kwargs)
            case "cond":
                predicate, if_true, if_false, operands = args
                taken, other = (if_true, if_false) if predicate else (if_false, if_true)
                try:
                    self._call_graph(other, *operands)
                except Exception as error:
                    self._builder.gap(f"the other branch of a cond raises {one_line(error)}")
                return self._call_graph(taken, *operands)
        name = f"higher_order.{target.name()}"
        reason = f"opcov cannot see into {name}"
        return self._builder.record_unchecked(name, target, args, kwargs, self._site, reason)

    def _call_graph(self, module: torch.fx.GraphModule, *args: Any) -> Any:
        return _Interpreter(module, self._builder).run(*args)


def _for_backend(
    op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Restore the positional defaults that export drops, and aim every device at the backend."""
    bound = bind(op, args, kwargs)
    if bound.get("device") is not None or ("device" in bound and not tensors_in(bound)):
        bound["device"] = BACKEND
    positional = [parameter.name for parameter in op._schema.arguments if not parameter.kwarg_only]
    keywords = {
        name: value
        for name, value in bound.items()
        if name not in positional and (name in kwargs or value is BACKEND)
    }
    return tuple(bound[name] for name in positional), keywords
