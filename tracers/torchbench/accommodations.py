"""What lets any model load offline on a CPU. Each one that takes effect leaves a note."""

import contextlib
import functools
import importlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from opcov.calls.arguments import BACKEND
from opcov.tracers.recording import large_models
from opcov.tracers.torchbench.configs import CONFIGS


class _NoWeights(dict[str, Any]):
    """What a download or an empty checkpoint gives. Loading it changes nothing."""

    def __missing__(self, key: str) -> "_NoWeights":
        return self


class Accommodations:
    """The patches last as long as the process, which traces this one model."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.notes: dict[str, None] = {}
        self.approximate = False
        self.on_cuda = False
        self._files = large_models.RandomFiles(str(root.parent))
        # Models only test that it is there.
        os.environ.setdefault("HUGGING_FACE_HUB_TOKEN", "")
        self._skip_downloads()
        self.wrap("transformers", "PretrainedConfig.get_config_dict", self._config)
        self.wrap("torch.utils.data", "DataLoader.__init__", _load_in_process)

    def note(self, text: str) -> None:
        self.notes[text] = None

    def wrap(self, module: str, name: str, wrapper: Callable[..., Any]) -> None:
        """Put `wrapper(original, ...)` in place of a function, if its library is installed."""
        *path, attribute = name.split(".")
        with contextlib.suppress(ImportError, AttributeError):
            owner = functools.reduce(getattr, path, importlib.import_module(module))
            original = getattr(owner, attribute)
            setattr(owner, attribute, lambda *args, **kwargs: wrapper(original, *args, **kwargs))

    def no_weights(self, *args: Any, **kwargs: Any) -> _NoWeights:
        self.note("random weights in place of downloaded ones")
        return _NoWeights()

    def _skip_downloads(self) -> None:
        def load_state(original: Any, module: Any, state: Any, *args: Any, **kwargs: Any) -> Any:
            if isinstance(state, _NoWeights):
                return torch.nn.modules.module._IncompatibleKeys([], [])
            return original(module, state, *args, **kwargs)

        def load(original: Any, file: Any, *args: Any, **kwargs: Any) -> Any:
            name = file if isinstance(file, str | Path) else getattr(file, "name", "")
            if os.path.isfile(name) and not os.path.getsize(name):
                return self.no_weights()
            return original(file, *args, **kwargs)

        self.wrap("torch.nn", "Module.load_state_dict", load_state)
        self.wrap("torch", "load", load)
        self.wrap("torch.hub", "load_state_dict_from_url", self.no_weights)
        self.wrap("torch.utils.model_zoo", "load_url", self.no_weights)
        self.wrap("torchvision.models._api", "load_state_dict_from_url", self.no_weights)
        self.wrap("timm.models._builder", "load_pretrained", self.no_weights)

    def _config(self, original: Any, name: str, **kwargs: Any) -> Any:
        try:
            return original(name, **kwargs)
        except OSError:
            if name not in CONFIGS:
                raise
        self.guessed(f"the config of {name} was not in the Hugging Face cache")
        return dict(CONFIGS[name]), {}

    def guessed(self, why: str) -> None:
        self.approximate = True
        self.note(f"approximate config: {why}")

    def redirect_cuda(self) -> None:
        self.on_cuda = True
        self.note("CUDA redirected to the CPU")
        answers = {"is_available": True, "is_bf16_supported": True, "device_count": 1}
        constants = {"current_device": 0, "get_device_name": "CPU", "is_initialized": False}
        idle = ("synchronize", "empty_cache", "set_device", "manual_seed", "manual_seed_all")
        for name, value in (answers | constants | dict.fromkeys(idle)).items():
            self.wrap("torch.cuda", name, functools.partial(_answer, value))
        self.wrap("torch", "Tensor.cuda", lambda _, tensor, *args, **kwargs: tensor.to(BACKEND))

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        with OnCpu(), large_models.Unfilled(self._map):
            yield
        if self.on_cuda:
            # torch itself asks this too, while it exports.
            mock.patch("torch.cuda.is_available", lambda: False).start()

    def _map(self, like: torch.Tensor, spread: float) -> torch.Tensor:
        self.note("large weights are mapped from shared random values, not initialised")
        return self._files.tensor(like.shape, like.dtype, spread)

    def fill(self, module: torch.nn.Module) -> None:
        large_models.fill(module, self._map)


def _answer(value: Any, *args: Any, **kwargs: Any) -> Any:
    return value


def _load_in_process(original: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
    original(loader, *args, **kwargs)
    loader.num_workers, loader.pin_memory = 0, False


class OnCpu(TorchFunctionMode):
    """Makes `cuda` mean the device that stands for the backend."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def redirected(value: Any) -> Any:
            is_cuda = isinstance(value, str | torch.device) and str(value).startswith("cuda")
            return BACKEND if is_cuda else value

        return func(*map(redirected, args), **tree_map(redirected, kwargs or {}))
