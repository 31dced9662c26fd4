"""Catching aten calls made out of Python's sight: by TorchScript, an extension or a transform."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class HiddenCalls(TorchDispatchMode):
    """Hands each dispatch to `handle(op, args, kwargs)`, which makes the call."""

    # Such as flex_attention, which the recorder then reports as unchecked.
    supports_higher_order_operators = True

    def __init__(self, handle: Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]) -> None:
        super().__init__()
        self._handle = handle
        self._paused = False

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """For dispatches that belong to a call that is already being recorded."""
        before, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = before

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._paused:
            return func(*args, **(kwargs or {}))
        with self.paused(), torch._C.DisableTorchFunction():
            return self._handle(func, tuple(args), dict(kwargs or {}))
