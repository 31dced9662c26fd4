"""The eager recorder: the torch calls of one CPU run, as `model.to(device)` would make them."""

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch._functorch.autograd_function import custom_function_call
from torch.overrides import TorchFunctionMode
from torch.utils import _device
from torch.utils.weak import WeakIdKeyDictionary

from opcov.calls import operations, vmap_levels
from opcov.calls.arguments import BACKEND, BATCHED, tensors_in
from opcov.calls.graph import Graph, Step
from opcov.calls.nested_tensors import reachable_tensors
from opcov.records.op_names import base_name
from opcov.records.traces import Site
from opcov.tracers.recording import training
from opcov.tracers.recording.builder import OTHER_TRANSFORM, GraphBuilder
from opcov.tracers.recording.call_sites import Frames, current_frames, source_line
from opcov.tracers.recording.hidden_calls import HiddenCalls
from opcov.tracers.recording.unreached import note_unreached

_SHAPE_READS = frozenset(
    ("shape", "size", "dim", "ndim", "ndimension", "numel", "nelement", "__len__")
)
# Reads of a tensor's description, and bookkeeping that never reaches a lowering.
_METADATA = frozenset(
    (
        *("stride", "storage_offset", "is_contiguous", "element_size", "get_device", "data_ptr"),
        *("is_floating_point", "is_complex", "is_signed", "is_conj", "is_neg", "is_inference"),
        *("is_same_size", "is_pinned", "is_shared", "has_names", "result_type", "dim_order"),
        *("_parse_to", "_has_compatible_shallow_copy_type"),
        *("requires_grad_", "retain_grad", "_is_view", "_is_zerotensor", "_assert"),
        *("__repr__", "__format__", "__hash__", "__dir__", "_use_cudnn_rnn_flatten_weight"),
    )
)
_OUTERMOST = str(Path(__file__).with_name("recorders.py"))
_COPYING_CONSTRUCTORS = (torch.tensor, torch.as_tensor, torch.asarray)


def record_eager(
    module: torch.nn.Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    *,
    placed: Iterable[torch.Tensor] | None = None,
    grad: bool = False,
    train: bool = False,
) -> Graph:
    """`placed` is what starts on the backend beside the module's state: by default, the inputs."""
    recorder = Recorder(module)
    builder = recorder.builder
    placed = reachable_tensors((args, kwargs)) if placed is None else placed
    for tensor in (*module.parameters(), *module.buffers(), *placed):
        builder.place(tensor)
    with (
        torch.set_grad_enabled(grad or train),
        recorder.recording(train),
    ):
        result = module(*args, **kwargs)
    if train:
        training.mark_differentiated(builder.graph, builder.slots_of(result))
    graph = builder.finish(result, args, kwargs, module)
    state = (*module.named_buffers(), *module.named_parameters())
    graph.state = {name: slot for name, tensor in state for slot in builder.slots_of(tensor)}
    note_unreached(graph, module, lambda tensor: bool(builder.slots_of(tensor)))
    return graph


class Recorder(TorchFunctionMode):
    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        self.builder = GraphBuilder()
        self.hidden_calls = HiddenCalls(self._handle_hidden)
        self._paths = {id(child): path for path, child in module.named_modules()}
        self._stack = [""]
        self._host: Any = WeakIdKeyDictionary()
        self._strides_read: Any = WeakIdKeyDictionary()

    @contextlib.contextmanager
    def recording(self, train: bool) -> Iterator[None]:
        with (
            training.watching_functions(self.builder) if train else contextlib.nullcontext(),
            clipping_one_by_one(),
            self._tracking_modules(),
            self.hidden_calls,
            self,
        ):
            yield

    @contextlib.contextmanager
    def _tracking_modules(self) -> Iterator[None]:
        thread = threading.get_ident()

        def enter(module: torch.nn.Module, args: Any) -> None:
            if threading.get_ident() != thread:
                self.builder.gap("calls in another thread")
            self._stack.append(self._paths.get(id(module), self._stack[-1]))

        def leave(module: torch.nn.Module, args: Any, result: Any) -> None:
            self._stack.pop()

        hooks = torch.nn.modules.module
        with (
            hooks.register_module_forward_pre_hook(enter),
            hooks.register_module_forward_hook(leave, always_call=True),
        ):
            yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is custom_function_call and vmap_levels.current_levels():
            # Function modes are off inside it, here as on a backend, so its aten calls count.
            return func(*args, **(kwargs or {}))
        with self.hidden_calls.paused():
            return self.handle(func, tuple(args), dict(kwargs or {}))

    def handle(
        self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        name = operations.name_of(func)
        tensors = tensors_in((args, kwargs))
        if vmap_levels.current_levels() is None:
            self.builder.gap(OTHER_TRANSFORM)
            return func(*args, **kwargs)
        on_device = [self.is_on_device(tensor) for tensor in tensors]
        if name == "torch.Tensor.device.__get__" and on_device[0]:
            # The model passes this on as `device=`, which tells its factories from the host's.
            return BATCHED if vmap_levels.unwrap(args[0])[1] else BACKEND
        if base_name(name) in ("stride", "as_strided") and args and on_device[0]:
            args = (self._as_on_backend(args[0], name), *args[1:])
        if name == "torch.Tensor.grad.__get__" and on_device[0] and func(*args) is not None:
            self.builder.place(func(*args))
        if self._is_metadata(name, args, kwargs):
            return func(*args, **kwargs)
        args, kwargs = _with_backend_devices(func, args, kwargs)
        to_device = self._destination(func, name, args, kwargs)
        if not (to_device or any(on_device)):
            result = func(*args, **kwargs)
            self._host.update(dict.fromkeys(tensors_in(result)))
            self.builder.graph.note_numbers(result)
            return result
        site = Site(self._stack[-1], source_line(_frames()))
        result = self.builder.record(name, func, args, kwargs, site, to_host=to_device is False)
        if type(result).__module__ == "torch.return_types":
            return _NamedResult(result, self.builder.graph.steps[-1])
        return result

    def _as_on_backend(self, tensor: torch.Tensor, name: str) -> torch.Tensor:
        """A model that asks for a view's strides gets dense ones, as it would from an XLA backend.

        Otherwise its `as_strided` would be recorded with numbers that only fit the CPU's layout.
        """
        if base_name(name) == "stride" and not tensor.is_contiguous():
            self._strides_read[tensor] = None
            return torch.empty(tensor.shape, device="meta")
        if tensor in self._strides_read:
            return self.handle(torch.Tensor.contiguous, (tensor,), {})
        return tensor

    def _handle_hidden(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if tensors_in((args, kwargs)):
            return self.handle(op, args, kwargs)
        result = op(*args, **kwargs)
        for tensor in tensors_in(result):
            self.builder.place(tensor)
            self.builder.gap(f"a tensor of unknown origin at {source_line(_frames())}")
        return result

    def is_on_device(self, tensor: torch.Tensor) -> bool:
        tensor = vmap_levels.unwrap(tensor)[0]
        if not self.builder.is_placed(tensor) and tensor not in self._host:
            self.builder.place_if_alias(tensor)
            if OTHER_TRANSFORM in self.builder.graph.gaps:
                # It may have come out of the transform.
                self.builder.place(tensor)
            self._host[tensor] = None
        return self.builder.is_placed(tensor)

    def _is_metadata(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        base = base_name(name)
        if base in _SHAPE_READS:
            # Only an in-place change of shape can leave a backend's answer stale.
            return not (args and self.builder.was_reshaped(args[0]))
        if base == "type":
            return len(args) == 1 and not kwargs
        return is_bookkeeping(name)

    def _destination(
        self, func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> bool | None:
        """Whether the results go to the backend or to the host, where the call decides it."""
        base = base_name(name)
        given = [*args, *kwargs.values()]
        devices = [value for value in given if isinstance(value, torch.device)]
        if devices:
            return devices[0] in (BACKEND, BATCHED)
        if base in ("to", "type_as") and len(given) > 1 and isinstance(given[1], torch.Tensor):
            return self.is_on_device(given[1])
        if name == operations.GET_ITEM:
            return None if self.is_on_device(args[0]) else False
        if base == "cpu" or (base == "type" and not isinstance(given[-1], torch.dtype | bool)):
            return False
        if func in _device._device_constructors():
            copies = func in _COPYING_CONSTRUCTORS and isinstance(given[0], torch.Tensor)
            return None if copies else False
        return None


def is_bookkeeping(name: str) -> bool:
    """Whether a call only reads or sets a tensor's description."""
    is_property = name.endswith((".__get__", ".__set__")) and name != operations.SET_DATA
    return is_property or base_name(name) in _METADATA or base_name(name) in _SHAPE_READS


def clipping_one_by_one() -> contextlib.AbstractContextManager[Any]:
    """Clipping works on all gradients at once only for plain tensors on the CPU or CUDA."""
    return mock.patch.multiple(
        torch.nn.utils.clip_grad,
        _has_foreach_support=lambda *_: False,
        _device_has_foreach_support=lambda *_: False,
    )


def _with_backend_devices(
    func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Spell out devices that were given as text or by `with torch.device(...)`."""
    if func is torch.Tensor.to and len(args) > 1 and isinstance(args[1], str):
        args = (args[0], torch.device(args[1]), *args[2:])
    if isinstance(kwargs.get("device"), str):
        kwargs["device"] = torch.device(kwargs["device"])
    by_default = _device.CURRENT_DEVICE == BACKEND and func in _device._device_constructors()
    if by_default and kwargs.get("device") is None:
        kwargs["device"] = BACKEND
    return args, kwargs


class _NamedResult(tuple[Any, ...]):
    """Notes whether the model reads a result by field name, which a plain tuple would not allow."""

    _result: Any
    _step: Step

    def __new__(cls, result: Any, step: Step) -> "_NamedResult":
        self = super().__new__(cls, result)
        self._result, self._step = result, step
        return self

    def __getattr__(self, name: str) -> Any:
        if name not in self._result.__match_args__:
            raise AttributeError(name)
        self._step.call = replace(self._step.call, named=True)
        return getattr(self._result, name)


def _frames() -> Frames:
    """Those of the model. Whoever called `opcov.check` is no part of it."""
    return itertools.takewhile(lambda frame: frame[0] != _OUTERMOST, current_frames())
