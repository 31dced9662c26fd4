"""What a model check runs, and the user's module as that: built in the backend's interpreter."""

import abc
import contextlib
import copy
import functools
import pkgutil
import shlex
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch

from opcov.backends.routes import Route
from opcov.calls.exporting import Inputs
from opcov.calls.nested_tensors import reachable_tensors
from opcov.errors import OpcovError
from opcov.records.modes import Mode
from opcov.records.whole_model_jobs import ModelSource
from opcov.tracers.loading.loaders import Model, cast, fresh_inputs, seed_everything
from opcov.tracers.recording.call_sites import explained
from opcov.worker.model.call_interception import Watcher
from opcov.worker.model.layer_errors import Taps
from opcov.worker.model.result_keys import are_identical, named_values
from opcov.worker.trial import is_inexact

Fresh = tuple[torch.nn.Module, list[Inputs]]
# A change to a module, made in place.
Edit = Callable[[torch.nn.Module], None]

# Packages whose name on PyPI is not the one that is imported.
_DISTRIBUTIONS = {
    "PIL": "pillow",
    "cv2": "opencv-python",
    "sklearn": "scikit-learn",
    "yaml": "pyyaml",
}


class Unavailable(Exception):
    """The subject cannot be run here, through no fault of the backend."""


class BrokenRoute(Unavailable):
    """opcov or the backend is at fault, and the model may or may not be."""


class Subject(abc.ABC):
    # Whether it is the real module, with the Python between its calls.
    is_live = False
    # How often it is to be called, at least.
    runs = 1
    # Whether it calls `backward()` itself, and so gives its gradients among its results.
    takes_own_gradients = False

    @abc.abstractmethod
    def fresh(self, runs: int, taps: Taps, route: Route | None) -> AbstractContextManager[Fresh]:
        """A module that is yet to be moved, and inputs for each run. The CPU has no route."""

    @abc.abstractmethod
    def outputs(self, result: Any) -> Iterator[tuple[Any, Any]]:
        """The tensors and numbers in what it returned, by name or by Key."""

    @abc.abstractmethod
    def variables(self, module: torch.nn.Module, inputs: Inputs) -> dict[str, torch.Tensor]:
        """What a training step differentiates by. Tied weights stand under each of their names."""

    def attend(self, watcher: Watcher, own_methods: Collection[str]) -> None:  # noqa: B027
        """It is told who watches the next run, and which methods no watcher sees."""

    def repair(self, module: torch.nn.Module, repair: Edit) -> None:
        """Once the module has been moved."""
        repair(module)

    def unavailable(self, error: BaseException, what: str) -> Unavailable:
        return Unavailable(f"it {what} in the backend's interpreter: {explained(error)}")


class Live(Subject):
    """The user's own code. The `edits` are made to its modules on both sides, before any move."""

    is_live = True

    def __init__(self, model_source: ModelSource, mode: Mode, edits: Sequence[Edit]) -> None:
        self._blueprint, self._mode, self._edits = model_source, mode, edits

    @property
    @abc.abstractmethod
    def module(self) -> torch.nn.Module:
        """To look at, never to run."""

    def unavailable(self, error: BaseException, what: str) -> Unavailable:
        cause = error if isinstance(error, ImportError) else error.__context__
        if not (isinstance(cause, ModuleNotFoundError) and cause.name):
            return super().unavailable(error, what)
        name = cause.name.partition(".")[0]
        versions = dict(self._blueprint.versions)
        wanted = f"{name}=={versions[name]}" if name in versions else _DISTRIBUTIONS.get(name, name)
        command = shlex.join(["uv", "pip", "install", "--python", sys.executable, wanted])
        return Unavailable(f"the backend's interpreter lacks {name}; add it with `{command}`")


class LiveModel(Live):
    def __init__(self, model_source: ModelSource, mode: Mode, edits: Sequence[Edit] = ()) -> None:
        super().__init__(model_source, mode, edits)
        self._pristine = self._build()
        self._spare: Model | None = None
        self._is_copied = not model_source.is_users_code
        if not self._is_copied:
            self._spare = self._build()
            # A `build` that hands out one object again and again cannot give a fresh one.
            shared = set(map(id, _tensors(self._spare))) & set(
                map(id, self._pristine.module.parameters())
            )
            self._is_copied = bool(shared) or self._spare.module is self._pristine.module

    @property
    def module(self) -> torch.nn.Module:
        return self._pristine.module

    @contextlib.contextmanager
    def fresh(self, runs: int, taps: Taps, route: Route | None) -> Iterator[Fresh]:
        model = self._copy()
        inputs = (model.args, model.kwargs)
        dtype = self._blueprint.job.scope.dtype
        cast(model.module, dtype)
        for edit in self._edits:
            edit(model.module)
        with contextlib.ExitStack() as hooks:
            for path, layer in model.module.named_modules():
                is_wanted = path and (taps.layers is None or path in taps.layers)
                if is_wanted and not isinstance(layer, torch.jit.ScriptModule):
                    hooks.enter_context(layer.register_forward_hook(_tapping(taps, path)))
            yield model.module, [fresh_inputs(inputs, dtype) for _ in range(runs)]

    def outputs(self, result: Any) -> Iterator[tuple[str, Any]]:
        return named_values(result, "output")

    def variables(self, module: torch.nn.Module, inputs: Inputs) -> dict[str, torch.Tensor]:
        named = module.named_parameters(remove_duplicate=False)
        weights: dict[str, torch.Tensor] = {n: p for n, p in named if n not in self._frozen}
        # With no weights to train, it hands gradients on to its inputs, as a loss does.
        given = (*named_values(inputs[0], "args"), *named_values(inputs[1], "kwargs"))
        return weights or {n: v for n, v in given if isinstance(v, torch.Tensor) and is_inexact(v)}

    @functools.cached_property
    def _frozen(self) -> set[str]:
        everything = self.module.named_parameters(remove_duplicate=False)
        return {name for name, parameter in everything if not parameter.requires_grad}

    def _copy(self) -> Model:
        if self._is_copied:
            # A module that cannot be copied, for whatever reason of its own, is built again.
            with contextlib.suppress(Exception):
                return replace(self._pristine, module=copy.deepcopy(self._pristine.module))
        model, self._spare = self._spare or self._build(), None
        # Its values may come from a source that no seed reaches.
        with torch.no_grad():
            for new, first in zip(_tensors(model), _tensors(self._pristine), strict=False):
                with contextlib.suppress(RuntimeError, ValueError):
                    if new.shape == first.shape and not are_identical(new, first):
                        new.data.copy_(first)
        return model

    def _build(self) -> Model:
        job = self._blueprint.job
        seed_everything(0)
        try:
            model: Model = pkgutil.resolve_name(job.loader)(job).in_mode(self._mode)
        except (Exception, SystemExit) as error:
            if isinstance(error, OpcovError) and not error.__cause__:
                raise Unavailable(str(error)) from None
            raise self.unavailable(error, "does not build") from None
        if model.program and not self._mode.exports:
            raise Unavailable("a .pt2 file holds only the exported graph")
        return replace(model, module=model.program.module()) if model.program else model


def _tapping(taps: Taps, path: str) -> Any:
    def hook(layer: torch.nn.Module, args: Any, output: Any) -> None:
        taps.take_layer(path, output)

    return hook


def _tensors(model: Model) -> Iterator[torch.Tensor]:
    return reachable_tensors((model.module, model.args, model.kwargs))
