"""Putting a running script's tensors on the backend, by the rule that its recording followed.

A tensor on the host that must go there gets a twin, which takes its place in every later call. So
nothing that holds it, such as a list or an optimizer, has to be found and changed.
"""

import contextlib
from collections.abc import Callable, Collection, Iterator
from typing import Any, Protocol

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _python_dispatch
from torch.utils._pytree import tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from opcov.backends.routes import Routes
from opcov.calls import operations
from opcov.calls.arguments import BACKEND, tensors_in
from opcov.records.op_names import base_name
from opcov.tracers.programs.recorder import BACKWARD, is_tracked, moves_along
from opcov.tracers.recording.eager import is_bookkeeping
from opcov.worker.model.result_keys import registered_tensors


class Listener(Protocol):
    def on_call(self, op: str, given: list[torch.Tensor]) -> None:
        """Before a call that the script's own code makes on the backend."""

    def on_backward(self, run: Callable[[], Any], op: str) -> Any: ...


class Placement(TorchFunctionMode):
    """The modes that were on when it was made see the backend's calls, and none of the host's."""

    def __init__(
        self, routes: Routes | None, own_methods: Collection[str], listener: Listener
    ) -> None:
        super().__init__()
        # Where the backend's tensors look like the host's, they are told apart by a mark.
        self._routes = routes if routes and torch.device(routes.device).type != "cpu" else None
        self._own_methods, self._listener = own_methods if self._routes else (), listener
        self._marked: Any = WeakIdKeyDictionary()
        self._twins: Any = WeakIdKeyDictionary()
        self._dispatch_modes: list[Any] = []
        self._are_modes_on = False
        # How many calls of modules and of libraries' methods are running.
        self.depth = 0

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with _python_dispatch._disable_current_modes() as modes, self:
            self._dispatch_modes = modes[::-1]
            yield

    @contextlib.contextmanager
    def on_backend(self) -> Iterator[None]:
        """With its dispatch modes, which would also take what the script builds on the host."""
        modes = [] if self._are_modes_on else self._dispatch_modes
        before, self._are_modes_on = self._are_modes_on, True
        for mode in modes:
            _python_dispatch._push_mode(mode)
        try:
            yield
        finally:
            self._are_modes_on = before
            for _ in modes:
                _python_dispatch._pop_mode()

    @contextlib.contextmanager
    def unwatched(self) -> Iterator[None]:
        """For work on the host, and for opcov's own."""
        modes = [torch.overrides._pop_mode() for _ in range(torch._C._len_torch_function_stack())]
        are_on = self._are_modes_on and self._dispatch_modes
        try:
            with _python_dispatch._disable_current_modes() if are_on else contextlib.nullcontext():
                yield
        finally:
            for mode in reversed(modes):
                torch.overrides._push_mode(mode)

    def is_placed(self, tensor: torch.Tensor) -> bool:
        if self._routes is None:
            return tensor in self._marked
        with torch._C.DisableTorchFunction():
            return self._routes.adapter.owns(tensor)

    def resolved(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._twins.get(tensor, tensor)

    def place(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.is_placed(found := self.resolved(tensor)):
            return found
        with self.unwatched():
            twin = self.upload(tensor)
            self._twins[tensor] = twin.requires_grad_() if tensor.requires_grad else twin
        return twin

    def move(self, module: torch.nn.Module, repair: Callable[[], None]) -> None:
        """As `module.to(device)` does, which may put new tensors in the place of its own."""
        with self.unwatched():
            before = registered_tensors(module)
            for tensor in before.values():
                self._twins.pop(tensor, None)
            if self._routes is None:
                self._marked.update(dict.fromkeys(before.values()))
                return
            with self._routes.adapter.running():
                if not all(map(self.is_placed, before.values())):
                    self._routes.move(module)
                repair()
            after = registered_tensors(module)
            for name, old in reversed(before.items()):
                if after[name] is not old:
                    self._twins[old] = after[name]

    def upload(self, tensor: torch.Tensor) -> torch.Tensor:
        """This and `download` are to be called `unwatched`."""
        if self._routes:
            return self._routes.adapter.upload(tensor.detach())
        self._marked[copy := tensor.detach().clone()] = None
        return copy

    def download(self, value: Any) -> Any:
        """Nested values with their tensors on the CPU, where these may still be the script's."""
        value = tree_map_only(torch.Tensor, self.resolved, value)
        return self._routes.adapter.to_host(value) if self._routes else value

    def end_step(self) -> None:
        if self._routes:
            self._routes.adapter.end_step()

    def with_twins(self, op: str, args: Any, kwargs: Any, moves_others: bool) -> tuple[Any, Any]:
        def placed(tensor: torch.Tensor) -> torch.Tensor:
            if self.is_placed(found := self.resolved(tensor)):
                return found
            with torch._C.DisableTorchFunction():
                moves = tensor.requires_grad or (moves_others and moves_along(op, tensor))
            return self.place(tensor) if moves else tensor

        return tree_map_only(torch.Tensor, placed, (args, kwargs))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, op = kwargs or {}, operations.name_of(func)
        if op == operations.SET_DATA and self._routes is None and self.is_placed(args[1]):
            self._marked[args[0]] = None
        given = tensors_in((args, kwargs))
        are_placed = list(map(self.is_placed, given))
        if all(are_placed):
            is_placed = bool(given)
        elif is_placed := self._goes_to_the_backend(op, given):
            receiver, moves = args[0] if args else None, not (self.depth or is_bookkeeping(op))
            args, kwargs = self.with_twins(op, args, kwargs, moves)
            if op.startswith("torch.Tensor.") and args[0] is not receiver:
                func = self._as_its_class_has_it(func, op)
        devices = [each for each in (*args, *kwargs.values()) if isinstance(each, torch.device)]
        if not (is_placed or BACKEND in devices or self.depth or self._names_the_backend(devices)):
            with self.unwatched():
                return func(*args, **kwargs)
        if self._routes is None and is_placed and op == "torch.Tensor.device.__get__":
            return BACKEND
        if is_placed and not self.depth and not is_bookkeeping(op):
            self._listener.on_call(op, tensors_in((args, kwargs)))
        if self._routes and BACKEND in devices:
            args = list(map(self._with_real_device, args))
            kwargs = {name: self._with_real_device(value) for name, value in kwargs.items()}
        with self.on_backend(), self._autocasting():
            if func in BACKWARD:
                return self._listener.on_backward(lambda: func(*args, **kwargs), op)
            result = func(*args, **kwargs)
        stays = devices[0] == BACKEND if devices else is_placed and base_name(op) != "cpu"
        if self._routes is None and stays:
            self._marked.update(dict.fromkeys(tensors_in(result)))
        return result

    def _goes_to_the_backend(self, op: str, given: list[torch.Tensor]) -> bool:
        """For a call with a tensor on the host."""
        if any(self.is_placed(self.resolved(tensor)) for tensor in given):
            # Moving a module asks these of each weight and its copy.
            return (
                base_name(op) != "_has_compatible_shallow_copy_type" and op != operations.SET_DATA
            )
        with torch._C.DisableTorchFunction():
            return not is_bookkeeping(op) and is_tracked(op, given)

    def _as_its_class_has_it(self, func: Any, op: str) -> Any:
        """A twin's class may answer by itself what was asked of the tensor on the host."""
        name, _, access = op.removeprefix("torch.Tensor.").partition(".")
        if name not in self._own_methods:
            return func
        if access == "__set__":
            return lambda twin, value: setattr(twin, name, value)
        if access or not callable(getattr(torch.Tensor, name, None)):
            return lambda twin: getattr(twin, name)
        return lambda twin, *args, **kwargs: getattr(twin, name)(*args, **kwargs)

    def _names_the_backend(self, devices: list[torch.device]) -> bool:
        kind = self._routes and self._routes.adapter.device.type
        return any(device.type == kind for device in devices)

    def _with_real_device(self, value: Any) -> Any:
        assert self._routes is not None
        is_named = isinstance(value, torch.device) and value == BACKEND
        return self._routes.adapter.device if is_named else value

    @contextlib.contextmanager
    def _autocasting(self) -> Iterator[None]:
        """The script's autocast is the CPU's, since that serves its requests for CUDA."""
        if not (self._routes and torch.is_autocast_enabled("cpu")):
            yield
            return
        dtype = torch.get_autocast_dtype("cpu")
        with torch.autocast("cpu", enabled=False), self._routes.adapter.autocasting(dtype):
            yield
