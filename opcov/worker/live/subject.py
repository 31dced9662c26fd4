"""Fresh copies of the model under test, built in the backend's interpreter."""

import contextlib
import copy
import pkgutil
import shlex
import sys
from collections.abc import Iterator
from dataclasses import replace

import torch

from opcov.backends.routes import Inputs
from opcov.calls.nesting import reachable_tensors
from opcov.errors import OpcovError
from opcov.records.modes import Mode
from opcov.records.wholes import Blueprint
from opcov.tracers.loading.loaders import Model, cast, fresh_inputs, seed_everything
from opcov.tracers.recording.sites import explained

# Packages whose name on PyPI is not the one that is imported.
_DISTRIBUTIONS = {
    "PIL": "pillow",
    "cv2": "opencv-python",
    "sklearn": "scikit-learn",
    "yaml": "pyyaml",
}


class Unavailable(Exception):
    """There can be no live run here, through no fault of the backend."""


class BrokenRoute(Unavailable):
    """opcov or the backend is at fault, and the model may or may not be."""


class Subject:
    def __init__(self, blueprint: Blueprint, mode: Mode) -> None:
        self._blueprint, self._mode = blueprint, mode
        self._pristine = self._build()
        self._spare: Model | None = None
        self._is_copied = not blueprint.is_users_code
        if not self._is_copied:
            self._spare = self._build()
            # A `build` that hands out one object again and again cannot give a fresh one.
            shared = set(map(id, _tensors(self._spare))) & set(
                map(id, self._pristine.module.parameters())
            )
            self._is_copied = bool(shared) or self._spare.module is self._pristine.module

    @property
    def module(self) -> torch.nn.Module:
        """To look at, never to run."""
        return self._pristine.module

    def fresh(self) -> tuple[torch.nn.Module, Inputs]:
        model = self._copy()
        inputs = (model.args, model.kwargs)
        dtype = self._blueprint.job.scope.dtype
        cast(model.module, dtype)
        return model.module, fresh_inputs(inputs, dtype)

    def _copy(self) -> Model:
        if self._is_copied:
            with contextlib.suppress(Exception):
                return replace(self._pristine, module=copy.deepcopy(self._pristine.module))
        model, self._spare = self._spare or self._build(), None
        # Its values may come from a source that no seed reaches.
        with torch.no_grad():
            for new, first in zip(_tensors(model), _tensors(self._pristine), strict=False):
                with contextlib.suppress(RuntimeError, ValueError):
                    if new.shape == first.shape and not torch.equal(new, first):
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
        return model

    def unavailable(self, error: BaseException, what: str) -> Unavailable:
        cause = error if isinstance(error, ImportError) else error.__context__
        if not (isinstance(cause, ModuleNotFoundError) and cause.name):
            return Unavailable(f"it {what} in the backend's interpreter: {explained(error)}")
        name = cause.name.partition(".")[0]
        versions = dict(self._blueprint.versions)
        wanted = f"{name}=={versions[name]}" if name in versions else _DISTRIBUTIONS.get(name, name)
        command = shlex.join(["uv", "pip", "install", "--python", sys.executable, wanted])
        return Unavailable(f"the backend's interpreter lacks {name}; add it with `{command}`")


def _tensors(model: Model) -> Iterator[torch.Tensor]:
    return reachable_tensors((model.module, model.args, model.kwargs))
