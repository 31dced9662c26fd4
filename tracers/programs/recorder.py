"""The eager recorder, for a program that moves nothing or moves things to CUDA.

A module that is called is on the backend, and so are its inputs, whatever has a gradient, and
whatever meets one of these in the program's own code. Inside a module, or a library's method such
as `generate`, nothing more is moved. Loading data, saving and moving modules stay on the host.
"""

import contextlib
import functools
import io
import re
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils.rnn import PackedSequence
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import dataloader

from opcov.calls import operations
from opcov.calls.arguments import tensors_in
from opcov.calls.nested_tensors import reachable_tensors
from opcov.errors import OpcovError
from opcov.records.op_groups import TAKES_LENGTHS
from opcov.records.op_names import base_name
from opcov.tracers.loading.loaders import Model
from opcov.tracers.loading.pickled_models import pack
from opcov.tracers.programs.method_calls import is_in_a_library
from opcov.tracers.programs.to_recordings import Captured
from opcov.tracers.recording.call_sites import current_frames, source_line
from opcov.tracers.recording.eager import Recorder

BACKWARD = (torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad)
# The lengths of packed sequences belong on the CPU.
_BUILDS = re.compile("to|data|detach|is_.*|.*_like|new_.*|__(deepcopy|reduce_ex)__")
_ON_THE_HOST = (
    (dataloader.DataLoader, "__iter__"),
    (dataloader._BaseDataLoaderIter, "__next__"),
    (torch.nn.Module, "_apply"),
    (torch.nn.Module, "state_dict"),
    (torch, "save"),
    (torch, "load"),
    (DistributedDataParallel, "__init__"),
    (DistributedDataParallel, "_pre_forward"),
)
_DISTRIBUTED = "DistributedDataParallel's own collectives ran on the CPU, and were not checked"


@dataclass(frozen=True)
class Mark:
    """How far a recording has got."""

    steps: int
    kinds: int
    backward_passes: int
    # Those that have been forgotten too, and only those in the graph.
    all_calls: int
    calls: int
    slots: int


class ProgramRecorder(Recorder):
    def __init__(self) -> None:
        super().__init__(torch.nn.Module())
        self.captured = Captured(self.builder.graph)
        # Calls of an outermost module, backward passes and steps of an optimizer.
        self.steps = 0
        # The kinds of call so far. Sizes and numbers may change for ever, and do not count.
        self.kinds: set[object] = set()
        self.is_paused = False
        self._module = self._library_depth = 0
        self._backward_passes = self._calls = 0
        self._has_optimizer = self._has_stepped = False
        self._on_first_call: Callable[[], None] | None = None

    @property
    def awaits_optimizer(self) -> bool:
        return self._has_optimizer and not self._has_stepped

    def mark(self) -> Mark:
        counts = (self.steps, len(self.kinds), self._backward_passes, self._calls)
        return Mark(*counts, len(self.builder.graph.steps), self.builder.slot_count)

    def forget_since(self, mark: Mark) -> None:
        self.builder.forget_since(mark.calls, mark.slots)
        self.captured.losses[:] = [slot for slot in self.captured.losses if slot < mark.slots]

    def start_over(self, first_slot: int, on_first_call: Callable[[], None]) -> None:
        """In a child process, whose parent reports all that came before."""
        self.builder.start_over(first_slot)
        self.captured, self._on_first_call = Captured(self.builder.graph), on_first_call

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        before, self.is_paused = self.is_paused, True
        try:
            yield
        finally:
            self.is_paused = before

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for owner, name in _ON_THE_HOST:
                stack.enter_context(
                    mock.patch.object(owner, name, self._pausing(getattr(owner, name)))
                )
            stack.enter_context(
                torch.nn.modules.module.register_module_forward_pre_hook(self._enter)
            )
            stack.enter_context(register_optimizer_step_post_hook(self._note_optimizer_step))
            stack.enter_context(self._noting_optimizers())
            stack.enter_context(torch._dynamo.config.patch(disable=True))
            stack.enter_context(self.recording(train=True))
            yield

    def _noting_optimizers(self) -> contextlib.AbstractContextManager[Any]:
        original = torch.optim.Optimizer.__init__

        @functools.wraps(original)
        def initialise(*args: Any, **kwargs: Any) -> None:
            self._has_optimizer = True
            original(*args, **kwargs)

        return mock.patch.object(torch.optim.Optimizer, "__init__", initialise)

    def _note_optimizer_step(self, *_: Any) -> None:
        self._has_stepped = True
        self.count_step()

    def count_step(self) -> None:
        self.steps += 1

    def handle(
        self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if self.is_paused:
            return func(*args, **kwargs)
        name, before = operations.name_of(func), len(self.builder.graph.steps)
        if func in BACKWARD:
            self.captured.losses += self.builder.slots_of(args[0])
            self._backward_passes += 1
            self.count_step()
            return self._pausing(func)(*args, **kwargs)
        if name.startswith("profiler."):
            return func(*args, **kwargs)
        if not (self._is_metadata(name, args, kwargs) or name.startswith("torch.nn.init.")):
            self._place_together(name, tensors_in((args, kwargs)))
        result = super().handle(func, args, kwargs)
        for step in self.builder.graph.steps[before:]:
            self.kinds.add((step.call.op, step.site, self._module))
            self._calls += 1
            if first := self._on_first_call:
                self._on_first_call = None
                first()
        return result

    def _handle_hidden(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.handle(op, args, kwargs) if tensors_in((args, kwargs)) else op(*args, **kwargs)

    def _place_together(self, name: str, tensors: list[torch.Tensor]) -> None:
        if not (is_tracked(name, tensors) or any(map(self.is_on_device, tensors))):
            return
        is_inside = len(self._stack) > 1 or self._library_depth
        for tensor in tensors:
            if tensor.requires_grad or (not is_inside and moves_along(name, tensor)):
                self.builder.place(tensor)

    def call_method(self, method: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.is_paused or len(self._stack) > 1:
            return method(*args, **kwargs)
        self._paths |= {id(child): path for path, child in method.__self__.named_modules()}
        self._pausing(self._place_call)(method.__self__, args, kwargs)
        self._library_depth += (step := is_in_a_library(method))
        try:
            return method(*args, **kwargs)
        finally:
            self._library_depth -= step

    def _place_call(self, module: torch.nn.Module, args: Any, kwargs: Any) -> None:
        weights = (p for p in module.parameters() if not torch.nn.parameter.is_lazy(p))
        for tensor in (*weights, *module.buffers(), *inputs_of(args, kwargs)):
            self.builder.place(tensor)

    def _enter(self, module: torch.nn.Module, args: tuple[Any, ...]) -> None:
        if self.is_paused or len(self._stack) > 1:
            return
        self._paths |= {id(child): path for path, child in module.named_modules()}
        self._pausing(self._adopt)(module, args)
        self.count_step()

    def _adopt(self, module: torch.nn.Module, args: tuple[Any, ...]) -> None:
        weights = [p for p in module.parameters() if not torch.nn.parameter.is_lazy(p)]
        keywords = _keywords_of_the_call(module)
        self._place_call(module, args, keywords)
        # A loss may be made anew for each step.
        self._module = id(module) if weights else self._module
        if weights and (size := sum(map(torch.numel, weights))) > self.captured.size:
            self.captured.size, file = size, io.BytesIO()
            if isinstance(module, DistributedDataParallel):
                module = module.module
                self.captured.notes.append(_DISTRIBUTED)
            try:
                pack(Model(module, args, keywords), file)
                self.captured.module = file.getvalue()
            except OpcovError as error:
                self.captured.module = str(error)

    def _pausing(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def paused(*args: Any, **kwargs: Any) -> Any:
            with self.paused():
                return function(*args, **kwargs)

        return paused


def is_tracked(op: str, tensors: list[torch.Tensor]) -> bool:
    """Whether autograd follows a call, which does more than build a module."""
    if not torch.is_grad_enabled() or op.startswith("torch.nn.init."):
        return False
    has_gradient = any(tensor.requires_grad and not tensor.is_meta for tensor in tensors)
    if not has_gradient or _BUILDS.fullmatch(base_name(op)):
        return False
    # A library computes with weights as it loads them, to tell whether two are tied for example.
    caller = next((frame[0] for frame in current_frames() if source_line([frame])), "")
    return "-packages/" not in caller


def moves_along(op: str, tensor: torch.Tensor) -> bool:
    """Whether a tensor on the host must follow the others of a call to the backend."""
    is_lengths = op in TAKES_LENGTHS and not tensor.is_floating_point()
    return bool(tensor.dim()) and not is_lengths


def inputs_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """Those of a module's call that go to the backend."""
    given = (*args, *kwargs.values())
    packed = {id(each.batch_sizes) for each in given if isinstance(each, PackedSequence)}
    found = (t for t in reachable_tensors(given) if not torch.nn.parameter.is_lazy(t))
    return [tensor for tensor in found if id(tensor) not in packed]


def _keywords_of_the_call(module: torch.nn.Module) -> dict[str, Any]:
    """A hook on all modules is not told the keywords, but the frame that calls it holds them."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    calls = (frame.f_locals for frame in frames if frame.f_code.co_name == "_call_impl")
    return next((dict(found["kwargs"]) for found in calls if found.get("self") is module), {})
