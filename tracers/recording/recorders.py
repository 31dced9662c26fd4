"""Recording one built model in each mode."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch

from opcov.calls.arguments import constant
from opcov.calls.graph import Graph
from opcov.errors import OpcovError, one_line
from opcov.records.modes import Mode
from opcov.tracers.loading.loaders import Model
from opcov.tracers.recording.builder import reachable_tensors
from opcov.tracers.recording.eager import record_eager
from opcov.tracers.recording.export import export, record_export
from opcov.tracers.recording.training import NO_GRADIENT


class ModelRecorder:
    def __init__(self, model: Model, dtype: str | None) -> None:
        self.model = model
        self._dtype = dtype and constant("dtype", dtype)
        if self._dtype:
            for tensor in (*model.module.parameters(), *model.module.buffers()):
                tensor.data = self._cast(tensor.data)
        self._state = [(buffer, buffer.clone()) for buffer in model.module.buffers()]

    def record(self, mode: Mode) -> Graph:
        model = self.model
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
                return record_export(program, *self._fresh_inputs())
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

    def _record_calls(self, inputs: Any, train: bool) -> Graph:
        model = self.model
        placed = reachable_tensors((inputs, model.module if model.built_on_device else None))
        with torch._dynamo.config.patch(disable=True), model.shortcuts:
            return record_eager(
                model.module, *inputs, placed=placed, grad=model.needs_grad, train=train
            )

    def _cast(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self._dtype) if self._dtype and tensor.is_floating_point() else tensor

    def _fresh_inputs(self) -> Any:
        """A run may write to its inputs and buffers, and each mode must start from the same."""
        for buffer, initial in self._state:
            buffer.data = initial.clone()
        inputs = (self.model.args, self.model.kwargs)
        return copy.deepcopy(inputs, dict(self._replacements(inputs)))

    def _replacements(self, inputs: Any) -> Iterator[tuple[int, torch.Tensor]]:
        """For inputs that change dtype, and those in an autograd graph, which cannot be copied."""
        for tensor in reachable_tensors(inputs):
            if self._dtype or not tensor.is_leaf:
                fresh = self._cast(tensor.detach()).clone()
                yield id(tensor), fresh.requires_grad_(tensor.requires_grad and tensor.is_leaf)
