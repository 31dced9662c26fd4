"""A model that exists only in one process, and how it travels by value to another."""

import contextlib
import importlib.util
import os
import pickle
import sys
import types
from collections.abc import Iterator
from typing import IO, Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from opcov.errors import OpcovError, one_line
from opcov.tracers.loading.loaders import Model
from opcov.tracers.messages import Job

# What `opcov.check` was handed, in a forked copy of its process.
handed: list[Model] = []
_PICKLER = "cloudpickle"


@contextlib.contextmanager
def without_modes() -> Iterator[None]:
    """Plain PyTorch, even where a backend has been enabled for the whole process."""
    modes = [torch.overrides._pop_mode() for _ in range(torch._C._len_torch_function_stack())]
    try:
        with _disable_current_modes():
            yield
    finally:
        for mode in reversed(modes):
            torch.overrides._push_mode(mode)


def pack(model: Model, file: IO[bytes]) -> None:
    """Raises OpcovError for a model that holds what cannot be pickled, such as a lock."""
    try:
        pickler = importlib.import_module(_PICKLER)

        class Pickler(pickler.Pickler):  # type: ignore[name-defined,misc]
            def reducer_override(self, value: Any) -> Any:
                # Such a module refuses to give its state, as its class is made at run time.
                if isinstance(value, torch.nn.Module) and "parametrizations" in value._modules:
                    return _blank, (type(value),), vars(value)
                return super().reducer_override(value)

        kinds = (type(layer).__module__ for layer in model.module.modules())
        for name in filter(_is_unfindable, set(kinds)):
            pickler.register_pickle_by_value(sys.modules[name])
        folders = [os.path.abspath(entry) for entry in sys.path]
        own = [each for each in folders if not each.startswith((sys.prefix, sys.base_prefix))]
        own = [each for each in own if not each.endswith("-packages")]
        pickle.dump((sys.version_info[:2], own, pickler.__file__, torch.get_default_dtype()), file)
        with without_modes():
            library: Any = types.SimpleNamespace(__name__=_PICKLER, Pickler=Pickler)
            torch.save(model, file, library, pickle.HIGHEST_PROTOCOL)
    except Exception as error:
        raise OpcovError(f"the module cannot be pickled ({one_line(error, 120)})") from None


def load_handed(job: Job) -> Model:
    if handed:
        return handed[0]
    if not job.target.location:
        raise OpcovError(job.target.if_absent)
    with open(job.target.location, "rb") as file:
        version, folders, pickler, dtype = pickle.load(file)
        if version != sys.version_info[:2]:
            raise OpcovError(
                "the module's code is for another version of Python than the backend's"
            )
        sys.path += [folder for folder in folders if folder not in sys.path]
        if importlib.util.find_spec(_PICKLER) is None:
            # It is pure Python, so the other interpreter's copy serves.
            spec: Any = importlib.util.spec_from_file_location(_PICKLER, pickler)
            sys.modules[_PICKLER] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules[_PICKLER])
        torch.set_default_dtype(dtype)
        return torch.load(file, weights_only=False)


def _blank(kind: type) -> Any:
    return object.__new__(kind)


def _is_unfindable(name: str) -> bool:
    """Whether a module was loaded by its path, so that another process could not import it."""
    top = name.partition(".")[0]
    is_found = any(finder.find_spec(top, None) for finder in sys.meta_path)
    return name in sys.modules and top != "__main__" and not is_found
