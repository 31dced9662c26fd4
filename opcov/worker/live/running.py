"""Running the real module on the CPU or by a route on the backend, and noting what it leaves."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch.nn.parameter import is_lazy
from torch.nn.utils.rnn import PackedSequence

from opcov.backends.routes import Caller, Inputs, Objective, Route, Routes, by_backward, by_call
from opcov.calls import gradients
from opcov.calls.nesting import reachable_tensors, with_tensors
from opcov.errors import one_line
from opcov.records.modes import Mode
from opcov.records.wholes import Blueprint, Phase
from opcov.tracers.loading.loaders import fresh_inputs, seed_everything
from opcov.tracers.recording.training import NO_GRADIENT
from opcov.worker.backend import Backend
from opcov.worker.judge.reference import as_tensor
from opcov.worker.live.subject import BrokenRoute, Subject, Unavailable
from opcov.worker.live.values import GRADIENT, OUTPUT, Named, named_values, state_of
from opcov.worker.live.watching import Follower, Leader, Log, Watcher
from opcov.worker.trial import densified, is_inexact

Repair = Callable[[torch.nn.Module], None]
_BEAT_SECONDS = 1
_NUDGE = 1e-2
_STEERED = "with steered calls"
AGAIN = "the second call's output"


@dataclass(frozen=True)
class Twist:
    """How a trial departs from what a user would do."""

    # The signatures of the calls that take the CPU's results. With any set, so do random draws.
    steered: frozenset[str] | None = None
    # Weights and inputs are moved off their ties and zeros.
    nudged: bool = False
    # Done to the module once it has been moved.
    repair: Repair | None = None


@dataclass
class Observed:
    log: Log
    values: Named = field(default_factory=dict)
    # The outputs of each call.
    calls: list[Named] = field(default_factory=list)
    error: BaseException | None = None
    # The names of the outputs that have a gradient.
    tracked: set[str] = field(default_factory=set)


class Runner:
    def __init__(self, backend: Backend, routes: Routes, blueprint: Blueprint, mode: Mode) -> None:
        self._backend, self._adapter, self._routes = backend, backend.adapter, routes
        self._mode, self._seconds = mode, blueprint.job.seconds
        self._route = routes.of(mode)[0].name
        packages = (self._adapter.package, *self._adapter.libraries)
        self.foreign = {"numpy", *(package.__name__ for package in packages)}
        # The backend's tensors answer these by themselves, so that no watcher sees them.
        kinds = type(self._adapter.upload(torch.zeros(1))).__mro__
        self.own_methods = {
            name for kind in kinds[: kinds.index(torch.Tensor)] for name in vars(kind)
        }
        # The signatures of the calls that have been seen to draw.
        self.random: set[str] = set()
        # The custom autograd Functions that its gradients pass through.
        self.functions: list[Any] = []
        self._first_state: Named = {}
        backend.notify(Phase(self._route, patience=self._seconds))
        self.subject = Subject(blueprint, mode)

    def on_cpu(self, twist: Twist, calls: int, overlay: Any = None) -> Observed:
        self._backend.notify(Phase(self._route, patience=self._seconds))
        module, inputs = self._fresh(twist, calls)
        watcher = Leader(twist.steered, self.foreign, self.random)
        observed = Observed(watcher.log)
        bind = by_backward if self._mode.differentiates else by_call
        # The fast path is for the CPU and CUDA alone, and gives other values at padding.
        slow = mock.patch.object(torch.backends.mha, "_is_fastpath_enabled", False)
        overlay = overlay or contextlib.nullcontext()
        with slow, overlay, self._catching(observed), _watched(module, watcher):
            caller = bind(module, self._objective(observed.tracked, None))
            self._call(caller, module, inputs, observed)
        self.random.update(key for key, _ in watcher.log.draws)
        return observed

    def on_backend(self, route: Route, twist: Twist, calls: int, lead: Observed) -> Observed:
        self._backend.notify(Phase(route.name, patience=self._seconds))
        module, inputs = self._fresh(twist, calls)
        adapter, beat = self._adapter, self._heart(route.name)
        is_eager = twist == Twist() and route is self._routes.eager
        watcher = Follower(twist.steered, self.foreign, lead.log, adapter, beat, is_eager)
        observed = Observed(watcher.log)
        beat("")
        with self._catching(observed), contextlib.ExitStack() as stack:
            moved = list(map(self._moved, inputs))
            stack.enter_context(adapter.running())
            self._routes.move(module)
            if twist.repair:
                twist.repair(module)
            if route.is_watchable:
                stack.enter_context(_watched(module, watcher))
            caller = route.bind(module, self._objective(lead.tracked, self._routes.device))
            self._call(caller, module, moved, observed)
        # A compiled call can leave the backend's random key unusable.
        adapter.seed(0)
        return observed

    def refuse_if_route_is_broken(self, route: Route, error: BaseException) -> None:
        """An error that a module which does nothing meets too says nothing about the model."""
        module, given = torch.nn.Identity(), torch.ones(())
        objective = Objective(lambda result: result, lambda _, inputs: {"x": inputs[0][0]})
        control = Observed(Log())
        with self._catching(control):
            inputs = self._moved(((given,), {}))
            with self._adapter.running():
                route.bind(module, objective)(inputs)
        self._adapter.seed(0)
        if type(control.error) is type(error) and str(control.error) == str(error):
            raise BrokenRoute(
                f"opcov cannot run even an empty module through {route.name} "
                f"on this version of the backend: {one_line(error, 200)}"
            )

    def _fresh(self, twist: Twist, calls: int) -> tuple[torch.nn.Module, list[Inputs]]:
        module, inputs = self.subject.fresh()
        if self._mode.differentiates:
            module.train()
        for layer in module.modules() if twist.steered is not None else ():
            # A checkpoint runs its layers again where no watcher sees them.
            if isinstance(layer, torch.nn.modules.dropout._DropoutNd):
                layer.p = 0.0
        seed_everything(0)
        for tensor in (*module.parameters(), *reachable_tensors(inputs)) if twist.nudged else ():
            if tensor.is_floating_point() and tensor.numel():
                size = float(tensor.detach().abs().nan_to_num(0, 0, 0).mean()) or 1
                tensor.data = tensor.data + _NUDGE * size * torch.rand_like(tensor)
        self._adapter.seed(0)
        return module, [fresh_inputs(inputs, None) for _ in range(calls)]

    def _call(
        self, caller: Caller, module: torch.nn.Module, inputs: list[Inputs], observed: Observed
    ) -> None:
        for given in inputs:
            result, found = caller(given)
            outputs, seen = _unpacked(result)
            observed.calls.append(self._fetch(dict(named_values(outputs, OUTPUT))))
            if len(observed.calls) == 1:
                first = self._fetch(seen) | observed.calls[0]
                sizes = dict(module.named_parameters(remove_duplicate=False))
                grads = {
                    f"{GRADIENT}`{name}`": torch.zeros(sizes[name].shape, dtype=sizes[name].dtype)
                    if g is None
                    else g
                    for name, g in found.items()
                    if g is not None or name in sizes
                }
                observed.values = first | self._fetch(grads)
        observed.values |= self._fetch_state(module)
        for name, value in observed.calls[-1].items() if len(inputs) > 1 else ():
            observed.values[name.replace(OUTPUT, AGAIN, 1)] = value

    def _fetch_state(self, module: torch.nn.Module) -> Named:
        """Most weights end every run alike, and all runs then share one copy of them."""
        state = state_of(module)
        names = {id(tensor): name for name, tensor in state.items()}
        found = self._fetch({name: state[name] for name in names.values()})
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            for name, tensor in found.items():
                first = self._first_state.setdefault(name, tensor)
                if first is not tensor and first.dtype == tensor.dtype and first.equal(tensor):
                    found[name] = first
        # A lazy layer that never ran has no values.
        return {n: found[names[id(t)]] for n, t in state.items() if names[id(t)] in found}

    def _moved(self, inputs: Inputs) -> Inputs:
        packed = (x for x in (*inputs[0], *inputs[1].values()) if isinstance(x, PackedSequence))
        on_host = {id(each.batch_sizes) for each in packed}
        tensors = (tensor for tensor in reachable_tensors(inputs) if id(tensor) not in on_host)

        def upload(tensor: torch.Tensor) -> torch.Tensor:
            moved = self._adapter.upload(tensor.detach())
            return moved.requires_grad_() if tensor.requires_grad else moved

        return with_tensors(inputs, [(t, upload(t)) for t in tensors])

    def _fetch(self, values: Mapping[str, Any]) -> Named:
        tensors = {
            n: v for n, v in values.items() if isinstance(v, torch.Tensor) and not is_lazy(v)
        }
        owned = [name for name, tensor in tensors.items() if self._adapter.owns(tensor)]
        copies = dict(zip(owned, self._adapter.download([tensors[n] for n in owned]), strict=True))
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            numbers = {
                n: as_tensor(v) for n, v in values.items() if not isinstance(v, torch.Tensor)
            }
            others = {
                n: densified(copies[n] if n in copies else t.clone()) for n, t in tensors.items()
            }
        return others | numbers

    def _objective(self, tracked: set[str], device: torch.device | str | None) -> Objective:
        """On the CPU, which has no `device`, this also notes which outputs have a gradient."""

        def loss(result: Any) -> torch.Tensor:
            outputs = dict(named_values(_unpacked(result)[0], OUTPUT))
            if device is None:
                tracked.update(n for n, t in outputs.items() if getattr(t, "requires_grad", False))
                self.functions = list(_custom_functions(outputs[name] for name in tracked))
            if not tracked:
                raise Unavailable(NO_GRADIENT)
            terms = []
            for position, name in enumerate(sorted(tracked)):
                output = outputs[name].abs() if outputs[name].is_complex() else outputs[name]
                like = torch.empty(output.shape, dtype=output.dtype, device="cpu")
                weights = gradients.cotangent(position, like)
                is_moved = device is not None and self._adapter.owns(output)
                terms.append((output * (weights.to(device) if is_moved else weights)).sum())
            return functools.reduce(torch.add, terms)

        def variables(module: torch.nn.Module, inputs: Inputs) -> dict[str, torch.Tensor]:
            named = module.named_parameters(remove_duplicate=False)
            weights = {name: p for name, p in named if name not in frozen}
            # With no weights to train, it hands gradients on to its inputs, as a loss does.
            floats = (p for p in named_values(inputs[0], "args") if _is_float(p[1]))
            keywords = (p for p in named_values(inputs[1], "kwargs") if _is_float(p[1]))
            return dict(weights) or dict((*floats, *keywords))

        everything = self.subject.module.named_parameters(remove_duplicate=False)
        frozen = {name for name, parameter in everything if not parameter.requires_grad}
        return Objective(loss, variables)

    def _heart(self, route: str) -> Callable[[str], None]:
        """Signs of life, which cease when the time for the whole run is up."""
        end, last = time.monotonic() + self._seconds, -math.inf

        def beat(site: str) -> None:
            nonlocal last
            if last + _BEAT_SECONDS < (now := time.monotonic()) < end:
                last = now
                self._backend.notify(Phase(route, site))

        return beat

    @contextlib.contextmanager
    def _catching(self, observed: Observed) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            observed.error = error


@contextlib.contextmanager
def _watched(module: torch.nn.Module, watcher: Watcher) -> Iterator[None]:
    """From inside `forward`, since a route may put modes of its own around the call."""
    inner, is_own = module.forward, "forward" in vars(module)

    @functools.wraps(inner)
    def forward(*args: Any, **kwargs: Any) -> Any:
        with watcher:
            result = inner(*args, **kwargs)
        watcher.log.finished = True
        seen, watcher.seen = watcher.seen, {}
        return {_STEERED: (result, seen)} if seen else result

    module.forward = forward
    try:
        yield
    finally:
        # Or the module would refer to itself, and its weights would outlive the run.
        vars(module).pop("forward", None)
        if is_own:
            module.forward = inner


def _unpacked(result: Any) -> tuple[Any, Named]:
    """The module's own result, and what its steered calls were given."""
    return result[_STEERED] if type(result) is dict and _STEERED in result else (result, {})


def _is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and is_inexact(value)


def _custom_functions(outputs: Iterable[torch.Tensor]) -> Iterator[Any]:
    seen, pending = set(), [output.grad_fn for output in outputs]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += (following for following, _ in node.next_functions)
            function = getattr(node, "_forward_cls", None)
            if function and not function.__module__.startswith("torch."):
                yield function
