"""Which calls of a training step are differentiated, and by which of their arguments."""

import contextlib
import inspect
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any
from unittest import mock

import torch

from opcov.calls import operations
from opcov.calls.graph import Graph, lineage
from opcov.records.op_names import base_name
from opcov.tracers.recording.builder import GraphBuilder

CUSTOM = "the custom backward of"
NO_GRADIENT = "no output depends on a tensor that requires grad"
# No gradient passes these, so what a backend does with gradients before them cannot matter.
_DEAD_ENDS = re.compile(r"(detach|data|round|floor|ceil|trunc|sign)_?|.*_like|new_.*")
# Bookkeeping of hooks and checkpoints, whose backward hands on what it is given.
_TRANSPARENT = ("BackwardHookFunction", "_NoopSaveInputs", "_DDPSink")


@contextlib.contextmanager
def watching_functions(builder: GraphBuilder) -> Iterator[None]:
    """A custom backward is Python code that the recorder never sees."""
    # A classmethod in some releases of torch, and inherited from C++ in others.
    original = inspect.getattr_static(torch.autograd.Function, "apply")

    def apply(function: type, *args: Any, **kwargs: Any) -> Any:
        first = len(builder.graph.steps)
        tracked = any(isinstance(arg, torch.Tensor) and arg.requires_grad for arg in args)
        if tracked and torch.is_grad_enabled() and function.__name__ not in _TRANSPARENT:
            builder.gap(f"{CUSTOM} {function.__name__}")
        result = original.__get__(None, function)(*args, **kwargs)
        for step in builder.graph.steps[first:]:
            step.tracked = []
        return result

    with mock.patch.object(torch.autograd.Function, "apply", classmethod(apply)):
        yield


def mark_differentiated(graph: Graph, outputs: list[int]) -> None:
    """Set `wrt` on the calls that lead from a tracked tensor to the model's outputs.

    That includes calls which must stop a gradient, such as `detach` and any under `no_grad`.
    """
    # How weights are marked for differentiation is up to each backend.
    graph.trained, graph.requires_grad = graph.requires_grad, set()
    parents = graph.parents()
    wanted = graph.inexact.intersection(outputs)
    wanted_bases = {lineage(slot, parents)[-1] for slot in wanted}
    for step in reversed(graph.steps):
        call = step.call
        # An update of a weight starts the next step, and no gradient goes back through it.
        written = {lineage(slot, parents)[-1] for slot in step.writes} - graph.trained
        if not (wanted.intersection(call.outputs) or written & wanted_bases):
            continue
        if call.op == operations.SET_DATA or (step.writes and call.grad != "on"):
            continue
        if step.tracked and call.vmap:
            graph.gaps += {"gradients of calls under vmap"}.difference(graph.gaps)
        else:
            step.call = replace(call, wrt=tuple(step.tracked))
        if not _DEAD_ENDS.fullmatch(base_name(call.op)):
            sources = graph.inexact.intersection(call.inputs)
            wanted |= sources
            wanted_bases.update(lineage(slot, parents)[-1] for slot in sources)
    if not any(step.call.wrt for step in graph.steps):
        graph.gaps.append(NO_GRADIENT)
