"""Serving a script's requests for CUDA on the CPU."""

import contextlib
import functools
import pkgutil
import re
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader

from opcov.calls.arguments import BACKEND

PINNING = "pinning"
_IDLE = "synchronize empty_cache set_device reset_peak_memory_stats"
_COUNTS = "current_device memory_allocated max_memory_allocated memory_reserved max_memory_reserved"
# Checkpoints save and restore the state of the device's generator, from which nothing draws.
_SEEDING = "set_rng_state set_rng_state_all random.set_rng_state random.set_rng_state_all"
_STATE = torch.zeros(16, dtype=torch.uint8)
_ANSWERS: dict[str, Any] = {
    **dict.fromkeys((f"torch.cuda.{name}" for name in _IDLE.split()), None),
    **dict.fromkeys((f"torch.cuda.{name}" for name in _COUNTS.split()), 0),
    **dict.fromkeys((f"torch.cuda.{name}" for name in _SEEDING.split()), None),
    **dict.fromkeys(("torch.cuda.get_rng_state", "torch.cuda.random.get_rng_state"), _STATE),
    "torch.cuda.get_rng_state_all": [_STATE],
    "torch.cuda.random.get_rng_state_all": [_STATE],
    "torch.cuda.is_available": True,
    "torch.cuda.is_bf16_supported": True,
    "torch.cuda.device_count": 1,
    "torch.cuda.get_device_name": "CPU",
    "torch.cuda.get_device_capability": (8, 0),
    "torch.cuda.stream": contextlib.nullcontext(),
    "torch.cuda.device": contextlib.nullcontext(),
    "torch.accelerator.is_available": True,
    "torch.accelerator.device_count": 1,
    "torch.accelerator.current_accelerator": torch.device("cuda"),
    "torch.accelerator.synchronize": None,
    "torch.accelerator.empty_cache": None,
    "torch.set_default_device": None,
}


@contextlib.contextmanager
def serving_cuda(on_use: Callable[[str], None] = lambda name: None) -> Iterator[None]:
    """Enter this inside the recorder, which then sees CUDA as the backend."""
    with contextlib.ExitStack() as stack:

        def patch(name: str, make: Callable[[Any], Any]) -> None:
            with contextlib.suppress(AttributeError):
                stack.enter_context(mock.patch(name, make(pkgutil.resolve_name(name))))

        for name, answer in _ANSWERS.items():
            patch(name, functools.partial(_answering, answer, functools.partial(on_use, name)))
        patch("torch.cuda.Event", lambda _: _Event)
        patch("torch.Generator", lambda _: _Generator)
        patch("torch.autocast.__init__", _autocast_on_the_cpu)
        patch(
            "torch.amp.GradScaler.__init__",
            lambda own: lambda self, *_, **__: own(self, enabled=False),
        )
        patch(
            "torch.load", lambda own: lambda f, _=None, **kw: own(f, **kw | {"map_location": "cpu"})
        )
        patch("torch.distributed.init_process_group", _on_gloo)
        patch(
            "torch.nn.parallel.DistributedDataParallel.__init__",
            lambda own: (
                lambda self, module, device_ids=None, output_device=None, *args, **kw: own(
                    self, module, None, None, *args, **kw
                )
            ),
        )
        # No loader can pin memory.
        never = property(lambda _: False, lambda _, value: on_use(PINNING) if value else None)
        stack.enter_context(mock.patch.object(DataLoader, "pin_memory", never, create=True))
        stack.enter_context(_Redirect())
        yield


def _answering(answer: Any, on_use: Callable[[], None], original: Any) -> Any:
    def function(*args: Any, **kwargs: Any) -> Any:
        # torch itself must not try to use what is not there.
        is_torch = sys._getframe(1).f_globals.get("__name__", "").partition(".")[0] == "torch"
        if is_torch:
            return original(*args, **kwargs)
        on_use()
        return answer

    return function


def _autocast_on_the_cpu(original: Any) -> Any:
    def initialise(
        self: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        # opcov itself turns on the autocast of a real device.
        is_own = sys._getframe(1).f_globals.get("__name__", "").startswith("opcov.")
        if not is_own and (device_type == "cuda" or torch.is_autocast_enabled("cpu")):
            dtype = dtype or (torch.float16 if device_type == "cuda" else None)
            device_type = "cpu"
        original(self, device_type, dtype, *args, **kwargs)

    return initialise


def _on_gloo(original: Any) -> Any:
    def initialise(backend: Any = None, *args: Any, device_id: Any = None, **kwargs: Any) -> None:
        original("gloo", *args, **kwargs)

    return initialise


class _AnyGenerator(type):
    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, torch._C.Generator)


class _Generator(metaclass=_AnyGenerator):
    def __new__(cls, device: Any = None) -> Any:
        return torch._C.Generator()


class _Event:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.record()

    def record(self, *_: Any) -> None:
        self._time = time.monotonic()

    def synchronize(self) -> None:
        pass

    def elapsed_time(self, end: "_Event") -> float:
        return 1000 * (end._time - self._time)


class _Redirect(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.pin_memory:
            return args[0]
        if func is torch.Tensor.cuda:
            return args[0].to(BACKEND)
        if func is torch.device:
            return func(*args, **(kwargs or {}))
        if func in (torch.Tensor.to, torch._C._nn._parse_to):
            args = [BACKEND if type(each) is int else each for each in args]
        keywords = {name: _redirected(value) for name, value in (kwargs or {}).items()}
        if type(keywords.get("device")) is int:
            keywords["device"] = BACKEND
        keywords.pop("pin_memory", None)
        return func(*map(_redirected, args), **keywords)


def _redirected(value: Any) -> Any:
    is_cuda = isinstance(value, str | torch.device) and re.fullmatch(r"cuda(:\d+)?", str(value))
    return BACKEND if is_cuda else value
