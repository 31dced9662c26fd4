"""Recording one built model in each mode."""

import contextlib
from typing import Any

import torch

from opcov.calls.exporting import export, is_dynamic
from opcov.calls.graph import Graph
from opcov.calls.nested_tensors import reachable_tensors
from opcov.errors import OpcovError, one_line
from opcov.records.modes import Mode
from opcov.tracers.loading.loaders import Model, cast, fresh_inputs
from opcov.tracers.recording import unreached
from opcov.tracers.recording.eager import record_eager
from opcov.tracers.recording.export import record_export, weights_read
from opcov.tracers.recording.training import NO_GRADIENT


class ModelRecorder:
    def __init__(self, model: Model, dtype: str | None) -> None:
        self.model = self._built = model
        self._dtype = dtype
        cast(model.module, dtype)
        if any(map(torch.nn.parameter.is_lazy, reachable_tensors(model.module))):
            # A first call gives lazy layers their weights, by means that are no calls of the model.
            args, kwargs = fresh_inputs((model.args, model.kwargs), dtype)
            model.module(*args, **kwargs)
        buffers = (b for b in model.module.buffers() if not torch.nn.parameter.is_lazy(b))
        self._state = [(buffer, buffer.clone()) for buffer in buffers]

    def record(self, mode: Mode) -> Graph:
        model = self.model = self._built.in_mode(mode)
        graph = self._record(model, mode)
        if mode.exports and (model.dynamic_shapes or (model.program and is_dynamic(model.program))):
            graph.gaps.append("other sizes of its dynamic dims")

        def call() -> object:
            args, kwargs = self._fresh_inputs()
            with model.shortcuts:
                return model.module(*args, **kwargs)

        graph.open_gaps = [*model.gaps] or unreached.gaps_of(graph, model.module, call)
        return graph

    def _record(self, model: Model, mode: Mode) -> Graph:
        if model.program:
            if not mode.exports:
                raise OpcovError("a .pt2 file holds only the exported graph")
            return record_export(model.program, model.args, model.kwargs)
        if mode.exports:
            try:
                program = export(model.module, *self._fresh_inputs())
            except Exception as error:
                raise OpcovError(f"torch.export failed: {one_line(error, 200)}") from None
            with model.shortcuts:
                graph = record_export(program, *self._fresh_inputs())
            read = set(map(id, weights_read(program)))
            unreached.note_unreached(graph, model.module, lambda tensor: id(tensor) in read)
            return graph
        if not mode.differentiates:
            return self._record_calls(self._fresh_inputs(), train=False)
        # This process has its own copy of the module, and `train` is its last mode.
        model.module.train()
        graph = self._record_calls(self._fresh_inputs(), train=True)
        if NO_GRADIENT in graph.gaps:
            # With no weights to train, it hands gradients on to its inputs, as a loss does.
            inputs = self._fresh_inputs()
            with contextlib.suppress(RuntimeError):
                for tensor in reachable_tensors(inputs):
                    tensor.requires_grad_(tensor.is_floating_point() or tensor.is_complex())
                return self._record_calls(inputs, train=True)
        return graph

    def fails_alone(self, mode: Mode) -> bool:
        """Whether the model raises with no recorder watching."""
        args, kwargs = self._fresh_inputs()
        try:
            with torch.set_grad_enabled(mode.differentiates or self.model.needs_grad):
                (self.model.program.module() if self.model.program else self.model.module)(
                    *args, **kwargs
                )
        except (Exception, SystemExit):
            return True
        return False

    def _record_calls(self, inputs: Any, train: bool) -> Graph:
        model = self.model
        placed = reachable_tensors((inputs, model.module if model.built_on_device else None))
        with torch._dynamo.config.patch(disable=True), model.shortcuts:
            return record_eager(
                model.module, *inputs, placed=placed, grad=model.needs_grad, train=train
            )

    def _fresh_inputs(self) -> Any:
        """A run may write to its inputs and buffers, and each mode must start from the same."""
        for buffer, initial in self._state:
            buffer.data = initial.clone()
        return fresh_inputs((self.model.args, self.model.kwargs), self._dtype)
