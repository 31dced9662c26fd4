"""One run of a script, on the CPU or on the backend, and what is seen of it."""

import contextlib
import functools
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch.optim import optimizer as optimizers
from torch.utils.data import DataLoader

from opcov.backends.routes import Routes
from opcov.calls import operations
from opcov.calls.arguments import tensors_in
from opcov.records.op_names import base_name
from opcov.tracers.programs.method_calls import is_in_a_library
from opcov.tracers.programs.recorder import inputs_of
from opcov.tracers.recording.call_sites import current_frames, source_line
from opcov.tracers.recording.eager import clipping_one_by_one
from opcov.worker.model.comparison import relative_error
from opcov.worker.model.layer_errors import Taps
from opcov.worker.model.result_keys import Key, Values, are_identical, state_of
from opcov.worker.model.script.gradients import Gradients
from opcov.worker.model.script.host_services import SAVING
from opcov.worker.model.script.observations import Observations
from opcov.worker.model.script.placement import Placement
from opcov.worker.model.subject import Edit

_HOST_READS = frozenset(("cpu", "item", "tolist", "numpy", "__float__", "__format__", "__repr__"))
# The calls of a layer whose outputs are handed out, and the optimizer's steps that are compared.
_TAPPED_CALLS, _COMPARED_STEPS = 2, 3
_TENSORS_IN_A_NAME = 16
_NO_WORKERS = property(lambda self: 0, lambda self, value: None)


@dataclass(frozen=True)
class Backward:
    """What a run does when the script calls `backward()`."""

    is_made: bool
    is_compared: bool
    # It is given this run's gradients, and gives those to go on from, if they are others.
    exchange: Callable[[Gradients], Gradients | None]


class Diverged(BaseException):
    """Not an Exception, so that the script's own handlers let it through."""


class Session:
    def __init__(
        self,
        routes: Routes | None,
        own_methods: Collection[str],
        taps: Taps,
        backward: Backward,
        edits: Sequence[Edit],
    ) -> None:
        self._routes, self._taps, self._backward, self._edits = routes, taps, backward, edits
        self._placement = Placement(routes, own_methods, self)
        self._seen = Observations(self._placement.download)
        # The outermost modules with weights that it calls, by their classes.
        self.modules = torch.nn.ModuleDict()
        self.repair: Edit | None = None
        self.on_first_call: Callable[[], None] = lambda: None
        # For each step of an optimizer, how many of its weights are on the backend.
        self.stepped: list[int] = []
        self.expected_steps: Sequence[int] = ()
        # The outputs of another run, the largest error beside those, and that at which to stop.
        self.expected: Values = {}
        self.error, self.most_error = 0.0, math.inf
        self.changed: set[str] = set()
        self.is_in_backward = False
        # The names of the services that it has used.
        self.used: set[str] = set()
        self._names: dict[torch.nn.Module, str] = {}
        self._module_depth = 0
        self._tapped = Counter[str]()
        # The tensors that it differentiates by, other than those of modules.
        self._leaves: dict[int, torch.Tensor] = {}
        self._at_first: Values = {}
        self._before_step: Values = {}
        self._hooks = contextlib.ExitStack()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        module_class, placement = torch.nn.Module, self._placement
        with self._hooks as stack:

            def patch(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
                original = getattr(owner, name)

                def patched(*args: Any, **kwargs: Any) -> Any:
                    return wrapper(original, *args, **kwargs)

                stack.enter_context(mock.patch.object(owner, name, patched))

            patch(module_class, "_call_impl", self._call_module)
            patch(module_class, "to", self._move_module)
            patch(module_class, "state_dict", self._state_dict)
            patch(torch, "save", self._save)
            for kind in self._routes.adapter.tensor_classes() if self._routes else ():
                patch(kind, "__setitem__", self._set_item)
            stack.enter_context(optimizers.register_optimizer_step_pre_hook(self._before_update))
            stack.enter_context(optimizers.register_optimizer_step_post_hook(self._after_update))
            # A backend's threads do not survive a fork.
            stack.enter_context(
                mock.patch.object(DataLoader, "num_workers", _NO_WORKERS, create=True)
            )
            stack.enter_context(torch._dynamo.config.patch(disable=True))
            stack.enter_context(clipping_one_by_one())
            stack.enter_context(placement.running())
            yield

    def finish(self, names: dict[str, Any]) -> Values:
        """With the modules' state, and the tensors that the script's global names hold."""
        placement = self._placement
        with placement.unwatched():
            state = self._state()
            first = self._at_first
            same = {key for key in first.keys() & state if are_identical(first[key], state[key])}
            self.changed = {key.name for key in state.keys() - same}
            self._seen.keep(state)
            for name, value in names.items():
                found = tensors_in(value) if not name.startswith("_") else []
                is_placed = all(placement.is_placed(placement.resolved(t)) for t in found)
                if is_placed and 0 < len(found) <= _TENSORS_IN_A_NAME:
                    self._seen.keep_result("passing", f"the last value of `{name}`", found)
        return self._seen.values

    def release(self) -> None:
        self.modules.clear()
        for each in (self._names, self._leaves):
            each.clear()

    def _state(self) -> Values:
        named = {Key("state", name): t for name, t in state_of(self.modules).items()}
        return self._seen.samples(named)

    def call_method(self, method: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._module_depth:
            return method(*args, **kwargs)
        name = f"the result of `{self._adopt(method.__self__)}.{method.__name__}`"
        args, kwargs = self._moved(args, kwargs)
        if not is_in_a_library(method):
            return method(*args, **kwargs)
        return self._inside(name, functools.partial(method, *args, **kwargs))

    def _call_module(self, original: Any, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._module_depth or self.is_in_backward:
            return original(module, *args, **kwargs)
        name = f"the output of `{self._adopt(module)}`"
        args, kwargs = self._moved(args, kwargs)
        self._module_depth += 1
        try:
            return self._inside(name, functools.partial(original, module, *args, **kwargs))
        finally:
            self._module_depth -= 1

    def _move_module(self, original: Any, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        for edit in self._edits:
            edit(module)
        return original(module, *args, **kwargs)

    def _inside(self, name: str, call: Callable[[], Any]) -> Any:
        placement = self._placement
        if self.error > self.most_error:
            raise Diverged
        placement.depth += 1
        try:
            with placement.on_backend():
                result = call()
        finally:
            placement.depth -= 1
        with placement.unwatched():
            if not torch.is_grad_enabled():
                placement.end_step()
            for key, found in self._seen.keep_result("output", name, result).items():
                if key in self.expected and found.is_floating_point():
                    self.error = max(self.error, relative_error(self.expected[key], found))
        return result

    def _moved(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        with self._placement.unwatched():
            self._note_leaves(list(map(self._placement.place, inputs_of(args, kwargs))))

        def moved(value: Any) -> Any:
            return self._placement.resolved(value) if isinstance(value, torch.Tensor) else value

        return tuple(map(moved, args)), {name: moved(value) for name, value in kwargs.items()}

    def _adopt(self, module: torch.nn.Module) -> str:
        """Move a module that is about to run, and give its name."""
        self.on_first_call()
        first = next(module.parameters(), next(module.buffers(), None))
        if first is None:
            return self._names.get(module, type(module).__name__)
        is_new = module not in self._names
        if is_new:
            kind = type(module).__name__
            name = f"{kind}_{len(self.modules) + 1}" if hasattr(self.modules, kind) else kind
            self.modules[name] = module
            for edit in self._edits:
                edit(module)
            for path, layer in module.named_modules(prefix=name):
                if self._names.setdefault(layer, path) == path and layer is not module:
                    self._tap(path, layer)
        if is_new or not self._placement.is_placed(first):
            self._placement.move(module, self._repair)
        if is_new and self._routes is None:
            with self._placement.unwatched():
                self._at_first = self._state() | self._at_first
        return self._names[module]

    def _repair(self) -> None:
        # It may name a module that the script has yet to call.
        with contextlib.suppress(AttributeError):
            if self.repair:
                self.repair(self.modules)

    def _tap(self, path: str, layer: torch.nn.Module) -> None:
        def hook(layer: torch.nn.Module, args: Any, output: Any) -> None:
            self._tapped[path] += 1
            if self._tapped[path] <= _TAPPED_CALLS:
                self._taps.take_layer(path, output)

        is_wanted = self._taps.layers is None or path in self._taps.layers
        if is_wanted and not isinstance(layer, torch.jit.ScriptModule):
            self._hooks.enter_context(layer.register_forward_hook(hook))

    def on_call(self, op: str, given: list[torch.Tensor]) -> None:
        self.on_first_call()
        with self._placement.unwatched():
            self._note_leaves(given)
            if base_name(op) in _HOST_READS:
                where = source_line(current_frames())
                self._seen.keep_result("passing", f"what {op} reads at {where}", given[0])

    def _note_leaves(self, tensors: list[torch.Tensor]) -> None:
        self._leaves |= {id(t): t for t in tensors if t.requires_grad and t.is_leaf}

    def _variables(self) -> dict[str, torch.Tensor]:
        weights = dict(self.modules.named_parameters(remove_duplicate=False))
        own = set(map(id, weights.values()))
        others = (tensor for key, tensor in self._leaves.items() if key not in own)
        return weights | {f"tensor {number}": t for number, t in enumerate(others, start=1)}

    def on_backward(self, run: Callable[[], Any], op: str) -> Any:
        placement, backward = self._placement, self._backward
        gives_results = base_name(op) == "grad"
        self.is_in_backward = True
        result = run() if backward.is_made or gives_results else None
        self.is_in_backward = False
        if gives_results:
            return result
        with placement.unwatched():
            variables = self._variables()
            own = {name: t.grad for name, t in variables.items() if t.grad is not None}
            if backward.is_compared and (turn := self._seen.turn("backward")):
                named = {Key("gradient", name, turn): gradient for name, gradient in own.items()}
                self._seen.keep(self._seen.samples(named))
            for name, gradient in (backward.exchange(own) or {}).items():
                if name in variables and variables[name].shape == gradient.shape:
                    with placement.on_backend():
                        variables[name].grad = placement.upload(gradient)
        return result

    def _before_update(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        with self._placement.unwatched():
            self._hand_twins_to(optimizer)
            number = len(self.stepped)
            weights = self._weights_of(optimizer, number)
            self.stepped.append(len(weights))
            if len(weights) < next(iter(self.expected_steps[number:]), 0):
                refuse_stale_optimizer()
            self._before_step = self._seen.samples(weights) if number < _COMPARED_STEPS else {}

    def _hand_twins_to(self, optimizer: torch.optim.Optimizer) -> None:
        """It chooses its kernels by the class of its weights."""
        for group in optimizer.param_groups:
            for at, old in enumerate(group["params"]):
                if (new := self._placement.resolved(old)) is not old:
                    group["params"][at] = new
                    if old in optimizer.state:
                        optimizer.state[new] = optimizer.state.pop(old)

    def _after_update(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        """A step is far smaller than the weights, which would therefore hide a wrong one."""
        with self._placement.unwatched():
            self._placement.end_step()
            if before := self._before_step:
                after = self._seen.samples(self._weights_of(optimizer, len(self.stepped) - 1))
                self._seen.keep({key: after[key] - before[key] for key in before})

    def _weights_of(self, optimizer: torch.optim.Optimizer, step: int) -> Values:
        placement = self._placement
        names = {id(tensor): name for name, tensor in reversed(self._variables().items())}
        weights = (p for group in optimizer.param_groups for p in group["params"])
        return {
            Key("passing", f"the optimizer's update of `{names.get(id(p), at)}`", step): p
            for at, p in enumerate(weights)
            if placement.is_placed(p)
        }

    def _state_dict(self, original: Any, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        """What is to be saved is on the host, as it was for the recording."""
        state = original(module, *args, **kwargs)
        if module in self._names:
            self.used.add(SAVING)
        if self._routes and not (args or "destination" in kwargs or kwargs.get("keep_vars")):
            with self._placement.unwatched():
                state.update(self._placement.download(dict(state)))
        return state

    def _save(self, original: Any, value: Any, *args: Any, **kwargs: Any) -> None:
        if isinstance(value, torch.nn.Module) or tensors_in(value):
            self.used.add(SAVING)
        with self._placement.unwatched():
            if self._routes and isinstance(value, torch.nn.Module):
                value = dict(state_of(value))
            original(self._placement.download(value), *args, **kwargs)

    def _set_item(self, original: Any, tensor: Any, index: Any, value: Any) -> None:
        """The backend's own method, which no mode sees."""
        moves_others = not self._placement.depth
        args, _ = self._placement.with_twins(operations.SET_ITEM, (index, value), {}, moves_others)
        with self._placement.on_backend():
            original(tensor, *args)


def refuse_stale_optimizer() -> None:
    raise RuntimeError("the optimizer holds the weights that the model had before it was moved")
