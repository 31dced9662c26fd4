"""Noticing that a script hands tensors to a method of a module, such as `generate`.

The module and those tensors must be on the backend before the method runs, since it makes its own
tensors on their device.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from opcov.calls.arguments import tensors_in

# Given the bound method and its arguments, it makes the call.
Entry = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]
# That of the script which is running, if any.
entries: list[Entry] = []


def method(function: Any) -> Any:
    """Rewritten code passes each attribute that it calls through this."""
    if not (entries and inspect.ismethod(function)):
        return function
    name = getattr(function, "__name__", "")
    is_inherited = hasattr(torch.nn.Module, name) and name != "forward"
    if is_inherited or not isinstance(function.__self__, torch.nn.Module):
        return function

    @functools.wraps(function)
    def entered(*args: Any, **kwargs: Any) -> Any:
        if tensors_in((args, kwargs)):
            return entries[0](function, args, kwargs)
        return function(*args, **kwargs)

    return entered


def is_in_a_library(function: Any) -> bool:
    """Its user cannot move the tensors that such a method makes."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    return code is not None and "-packages/" in code.co_filename
