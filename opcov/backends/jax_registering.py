"""Putting lowerings into a running torchax in place of its own. This goes into workaround.py."""

import functools
from collections.abc import Callable
from typing import Any

import torchax
from torchax.ops import ops_registry
from torchax.tensor import Tensor as Tensor
from torchax.view import View as View


def _register(table: dict[Any, Any], *keys: Any, **flags: bool) -> Callable[[Any], Any]:
    usual = dict.fromkeys(("is_user_defined", "needs_env", "is_view_op"), False)

    def add(function: Any) -> Any:
        for key in keys:
            entry = ops_registry.Operator(
                key, function, **usual | {"is_jax_function": True} | flags
            )
            # The exporter reads the registry, and eager calls the environment's copy of it.
            torchax.default_env()._ops[key] = table[key] = entry
        return function

    return add


def method_of(*classes: type) -> Callable[[Any], Any]:
    def attach(function: Any) -> Any:
        for each in classes:
            setattr(each, function.__name__, function)
        return function

    return attach


# Making the environment imports torchax's own lowerings, which must come first.
torchax.default_env()
op = functools.partial(_register, ops_registry.all_aten_ops)
register_function = functools.partial(_register, ops_registry.all_torch_functions)
