"""Running a subject on the CPU or by a route on the backend, and noting what it leaves."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar
from unittest import mock

import torch
from torch.nn.utils.rnn import PackedSequence

from opcov.backends.routes import Caller, Harness, Route, Routes, by_backward, by_call
from opcov.calls import gradients
from opcov.calls.exporting import Inputs
from opcov.calls.heap_trimming import trim_heap
from opcov.calls.nested_tensors import reachable_tensors, with_tensors
from opcov.errors import one_line
from opcov.records.modes import Mode
from opcov.records.whole_model_jobs import Phase
from opcov.tracers.loading.loaders import seed_everything
from opcov.tracers.recording.training import NO_GRADIENT
from opcov.worker.backend import Backend
from opcov.worker.judge.reference import as_tensor
from opcov.worker.model.call_interception import (
    BackendWatcher,
    Cues,
    Device,
    Log,
    Steering,
    Watcher,
)
from opcov.worker.model.layer_errors import Taps
from opcov.worker.model.result_keys import Key, Values, are_identical, state_of
from opcov.worker.model.rounding_noise import Rounding
from opcov.worker.model.subject import BrokenRoute, Edit, Subject, Unavailable
from opcov.worker.trial import densified

K = TypeVar("K")
_BEAT_SECONDS = 1
_NUDGE = 1e-2


@dataclass(frozen=True)
class RunVariant:
    """How a trial departs from what a user would do."""

    steering: Steering = field(default_factory=Steering)
    # The paths of the layers and the signatures of the calls whose results are handed out too.
    layers: frozenset[str] = frozenset()
    calls: frozenset[str] = frozenset()
    # Weights and inputs are moved off their ties and zeros.
    nudged: bool = False
    # Done to the module once it has been moved.
    repair: Edit | None = None
    # False shows whether an error is of the watcher's own making.
    is_watched: bool = True


@dataclass
class Observed:
    log: Log
    cues: Cues = field(default_factory=Cues)
    values: Values = field(default_factory=dict)
    error: BaseException | None = None
    # On the CPU: the outputs that have a gradient, the state that the program changes, the size of
    # each layer's output each time, their dtypes, and the classes among its inputs and results.
    tracked: set[str] = field(default_factory=set)
    changed: set[str] = field(default_factory=set)
    layer_sizes: Mapping[str, list[int]] = field(default_factory=dict)
    layer_dtypes: set[torch.dtype] = field(default_factory=set)
    uncarried: str | None = None
    # For each tapped layer, how much of the log's sequence came before its end.
    marks: dict[Key, int] = field(default_factory=dict)


class Runner:
    def __init__(
        self, backend: Backend, routes: Routes, subject: Subject, mode: Mode, seconds: float
    ) -> None:
        self._backend, self._adapter = backend, backend.adapter
        self.routes, self.subject, self.mode, self._seconds = routes, subject, mode, seconds
        packages = (self._adapter.package, *self._adapter.libraries)
        self.foreign = {"numpy", *(package.__name__ for package in packages)}
        for name in (each.partition(".")[0] for each in self._adapter.settings.imports):
            self.foreign |= {name, f"{name}.py"}
        # The backend's tensors answer these by themselves, so that no watcher sees them.
        kinds = type(self._adapter.upload(torch.zeros(1))).__mro__
        self.own_methods = {
            name for kind in kinds[: kinds.index(torch.Tensor)] for name in vars(kind)
        }
        # The custom autograd Functions that its gradients pass through.
        self.functions: list[Any] = []
        self._first_state: dict[str, torch.Tensor] = {}

    def on_cpu(
        self,
        variant: RunVariant,
        runs: int,
        cues: Cues | None = None,
        followed: Values | None = None,
        noise: int = 0,
    ) -> Observed:
        """`noise` other than 0 rounds otherwise, and draws otherwise where there is no cue."""
        self._backend.notify(Phase(patience=self._seconds))
        is_first = variant == RunVariant() and not noise
        taps = Taps(None if is_first else variant.layers, variant.calls, followed)
        watcher = Watcher(variant.steering, cues, taps, self.foreign, self.mode.differentiates)
        observed = Observed(
            watcher.log, watcher.cues, layer_sizes=taps.sizes, layer_dtypes=taps.dtypes
        )
        differentiates = self.mode.differentiates and not self.subject.takes_own_gradients
        bind = by_backward if differentiates else by_call
        self.subject.attend(watcher, self.own_methods)
        with (
            self._fresh(variant, runs, taps, None) as (module, inputs),
            contextlib.ExitStack() as stack,
        ):
            before = _snapshot(module) if is_first else None
            # The fast path is for the CPU and CUDA alone, and gives other values at padding.
            stack.enter_context(
                mock.patch.object(torch.backends.mha, "_is_fastpath_enabled", False)
            )
            stack.enter_context(_watched(module, watcher))
            caller = bind(module, self._harness(observed.tracked, watcher, on_backend=False))
            torch.default_generator.manual_seed(noise)
            with Rounding(noise) if noise else contextlib.nullcontext():
                self._call(caller, module, inputs, watcher, observed)
            if before is not None:
                observed.changed = _changed(before, module)
        return observed

    def on_backend(self, route: Route, variant: RunVariant, runs: int, lead: Observed) -> Observed:
        """Raises Unavailable if the route cannot be given the program."""
        self._backend.notify(Phase(route.name, patience=self._seconds))
        adapter, routes = self._adapter, self.routes
        is_plain = variant == RunVariant() and route is routes.eager and self.subject.is_live
        usual = lead.log.sites if is_plain else None
        device = Device(adapter, routes.upload, self._heart(route), usual)
        taps = Taps(variant.layers, variant.calls, None)
        arguments = (variant.steering, lead.cues, taps, self.foreign, self.mode.differentiates)
        watcher = BackendWatcher(device, *arguments)
        observed = Observed(watcher.log)
        self.subject.attend(watcher, self.own_methods)
        with (
            self._fresh(variant, runs, taps, route) as (module, inputs),
            contextlib.ExitStack() as stack,
        ):
            converted = None
            if route.convert:
                try:
                    converted = route.convert(module, inputs[0])
                except Exception as error:
                    raise Unavailable(
                        f"PyTorch could not prepare it: {one_line(error, 160)}"
                    ) from None
            device.beat("")
            with _catching(observed):
                moved = inputs if route.convert else list(map(self._moved, inputs))
                if not route.convert:
                    stack.enter_context(route.within())
                    stack.enter_context(adapter.running())
                    routes.move(module)
                if variant.repair:
                    self.subject.repair(module, variant.repair)
                if route.watching == "calls" and variant.is_watched:
                    stack.enter_context(_watched(module, watcher))
                harness = self._harness(lead.tracked, watcher, on_backend=True)
                caller = route.bind(converted or module, harness)
                if route.watching == "graph":
                    caller = _bracketed(caller, watcher)
            if not observed.error:
                self._call(caller, module, moved, watcher, observed)
        # A compiled call can leave the backend's random key unusable.
        adapter.seed(0)
        return observed

    def refuse_if_route_is_broken(self, route: Route, error: BaseException) -> None:
        """An error that a module which does nothing meets too says nothing about the model."""
        module, given = torch.nn.Identity(), torch.ones(())
        harness = Harness(lambda result: result, lambda _, inputs: {"x": inputs[0][0]})
        control = Observed(Log())
        with _catching(control):
            inputs: Inputs = ((given,), {})
            if route.convert:
                route.bind(route.convert(module, inputs), harness)(inputs)
            else:
                inputs = self._moved(inputs)
                with self._adapter.running():
                    route.bind(module, harness)(inputs)
        self._adapter.seed(0)
        if type(control.error) is type(error) and str(control.error) == str(error):
            raise BrokenRoute(
                f"opcov cannot run even an empty module through {route.name} "
                f"on this version of the backend: {one_line(error, 200)}"
            )

    @contextlib.contextmanager
    def _fresh(
        self, variant: RunVariant, runs: int, taps: Taps, route: Route | None
    ) -> Iterator[tuple[torch.nn.Module, list[Inputs]]]:
        with self.subject.fresh(runs, taps, route) as (module, inputs):
            if self.mode.differentiates:
                module.train()
            for layer in module.modules() if variant.steering.draws else ():
                # A checkpoint runs its layers again where no watcher sees them.
                if isinstance(layer, torch.nn.modules.dropout._DropoutNd):
                    layer.p = 0.0
            seed_everything(0)
            if variant.nudged:
                inputs = [_nudged(module, inputs[0])]
            self._adapter.seed(0)
            yield module, inputs

    def _call(
        self,
        caller: Caller,
        module: torch.nn.Module,
        inputs: list[Inputs],
        watcher: Watcher,
        observed: Observed,
    ) -> None:
        """Only the program and the backend run where errors are caught. Any other is opcov's."""
        for run, given in enumerate(inputs):
            watcher.taps.run = run
            with _catching(observed):
                result, found = caller(given)
            if observed.error:
                return
            wanted: dict[Key, Any] = {**watcher.taps.taken()}
            for name, value in self.subject.outputs(result):
                wanted[name if isinstance(name, Key) else Key("output", name, run=run)] = value
            if not run:
                observed.marks = watcher.taps.layer_keys()
                observed.uncarried = self.routes.uncarried((given, result))
                weights = dict(module.named_parameters(remove_duplicate=False))
                for name, gradient in found.items():
                    if gradient is None and name in weights:
                        gradient = torch.zeros(weights[name].shape, dtype=weights[name].dtype)
                    wanted |= {} if gradient is None else {Key("gradient", name): gradient}
            observed.values |= self._fetch(wanted, observed)
            if observed.error:
                return
        # A converted program's state shows only in what its next call gives.
        if not self.mode.exports:
            observed.values |= self._fetch_state(module, observed)

    def _fetch_state(self, module: torch.nn.Module, observed: Observed) -> Values:
        """Most weights end every run alike, and all runs then share one copy of them."""
        state = state_of(module)
        names = {id(tensor): name for name, tensor in state.items()}
        # What was stored while the module was traced has no value afterwards, and counts as absent.
        readable = (name for name in names.values() if not self.routes.is_traced(state[name]))
        found = self._fetch({name: state[name] for name in readable}, observed)
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            for name, tensor in found.items():
                first = self._first_state.setdefault(name, tensor)
                found[name] = first if are_identical(first, tensor) else tensor
        firsts = ((name, names[id(tensor)]) for name, tensor in state.items())
        return {Key("state", name): found[first] for name, first in firsts if first in found}

    def _moved(self, inputs: Inputs) -> Inputs:
        packed = (x for x in (*inputs[0], *inputs[1].values()) if isinstance(x, PackedSequence))
        on_host = {id(each.batch_sizes) for each in packed}
        tensors = (tensor for tensor in reachable_tensors(inputs) if id(tensor) not in on_host)

        def upload(tensor: torch.Tensor) -> torch.Tensor:
            moved = self._adapter.upload(tensor.detach())
            return moved.requires_grad_() if tensor.requires_grad else moved

        return with_tensors(inputs, [(t, upload(t)) for t in tensors])

    def _fetch(self, values: Mapping[K, Any], observed: Observed) -> dict[K, torch.Tensor]:
        """A lazy backend compiles and runs here."""
        tensors = {key: v for key, v in values.items() if isinstance(v, torch.Tensor)}
        owned = [key for key, tensor in tensors.items() if self._adapter.owns(tensor)]
        copies: dict[K, torch.Tensor] = {}
        with _catching(observed):
            downloads = self._adapter.download([tensors[key] for key in owned]) if owned else []
            copies = dict(zip(owned, downloads, strict=True))
        if observed.error:
            return {}
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            return {
                key: densified(copies[key] if key in copies else as_tensor(value).clone())
                for key, value in values.items()
            }

    def _harness(self, tracked: set[str], watcher: Watcher, on_backend: bool) -> Harness:
        """On the CPU, its loss also notes which outputs have a gradient."""

        def loss(result: Any) -> torch.Tensor:
            outputs = dict(self.subject.outputs(result))
            if not on_backend:
                tracked.update(n for n, t in outputs.items() if getattr(t, "requires_grad", False))
                self.functions = list(_custom_functions(outputs[name] for name in tracked))
            if not tracked:
                raise Unavailable(NO_GRADIENT)
            terms = []
            for position, name in enumerate(sorted(tracked & outputs.keys())):
                output = outputs[name].abs() if outputs[name].is_complex() else outputs[name]
                like = torch.empty(output.shape, dtype=output.dtype, device="cpu")
                weights = gradients.cotangent(position, like)
                is_moved = on_backend and self._adapter.owns(output)
                terms.append(
                    (output * (self.routes.upload(weights) if is_moved else weights)).sum()
                )
            return functools.reduce(torch.add, terms)

        return Harness(loss, self.subject.variables, watcher.taps.tensors, watcher, watcher.wanted)

    def _heart(self, route: Route) -> Callable[[str], None]:
        """Signs of life, which cease when the time for the whole run is up."""
        end, last = time.monotonic() + self._seconds, -math.inf
        # Compiling a whole program may take far longer than any one call.
        is_whole = self._adapter.is_lazy or self.mode.compiles or route.convert is not None

        def beat(site: str) -> None:
            nonlocal last
            if last + _BEAT_SECONDS < (now := time.monotonic()) < end:
                last = now
                # Large activations leave holes that the next ones do not fit.
                trim_heap()
                self._backend.notify(Phase(route.name, site, self._seconds if is_whole else None))

        return beat


@contextlib.contextmanager
def _catching(observed: Observed) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        observed.error = error


@contextlib.contextmanager
def _watched(module: torch.nn.Module, watcher: Watcher) -> Iterator[None]:
    """From inside `forward`, since a route may put modes of its own around the call."""
    inner, is_own, is_inside = module.forward, "forward" in vars(module), False

    @functools.wraps(inner)
    def forward(*args: Any, **kwargs: Any) -> Any:
        nonlocal is_inside
        if is_inside:
            return inner(*args, **kwargs)
        watcher.begin()
        is_inside = True
        try:
            with watcher:
                result = inner(*args, **kwargs)
        finally:
            is_inside = False
        watcher.end()
        return result

    module.forward = forward
    try:
        yield
    finally:
        # Or the module would refer to itself, and its weights would outlive the run.
        vars(module).pop("forward", None)
        if is_own:
            module.forward = inner


def _bracketed(caller: Caller, watcher: Watcher) -> Caller:
    def call(inputs: Inputs) -> Any:
        watcher.begin()
        found = caller(inputs)
        watcher.end()
        # It saw only the calls that it asked for.
        watcher.log.finished = False
        return found

    return call


def _nudged(module: torch.nn.Module, inputs: Inputs) -> Inputs:
    def moved(tensor: torch.Tensor) -> torch.Tensor:
        size = float(tensor.abs().nan_to_num(0, 0, 0).mean()) or 1
        return tensor + _NUDGE * size * torch.rand_like(tensor)

    def floats(tensors: Iterable[torch.Tensor]) -> Iterator[torch.Tensor]:
        return (t for t in tensors if t.is_floating_point() and t.element_size() > 1 and t.numel())

    for weight in floats(module.parameters()):
        weight.data = moved(weight.data)
    given = floats(reachable_tensors(inputs))
    pairs = [(t, moved(t.detach()).requires_grad_(t.requires_grad)) for t in given]
    return with_tensors(inputs, pairs)


def _snapshot(module: torch.nn.Module) -> dict[str, torch.Tensor | int]:
    """Of the weights, which are large and seldom change, only how often each was written."""
    state = state_of(module).items()
    return {n: t._version if isinstance(t, torch.nn.Parameter) else t.clone() for n, t in state}


def _changed(before: Mapping[str, torch.Tensor | int], module: torch.nn.Module) -> set[str]:
    def is_same(old: torch.Tensor | int | None, new: torch.Tensor) -> bool:
        if isinstance(old, torch.Tensor):
            return are_identical(densified(old), densified(new))
        return old is not None and old == new._version

    return {name for name, new in state_of(module).items() if not is_same(before.get(name), new)}


def _custom_functions(outputs: Iterable[torch.Tensor]) -> Iterator[Any]:
    seen, pending = set(), [output.grad_fn for output in outputs]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += (following for following, _ in node.next_functions)
            function = getattr(node, "_forward_cls", None)
            if function and not function.__module__.startswith("torch."):
                yield function
