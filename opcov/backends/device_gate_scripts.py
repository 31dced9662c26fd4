"""What users do with any backend that no single call or whole module shows.

Each function returns what the backend gives, on the CPU, and what it should give.
"""

import contextlib
import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from opcov.backends.base import Adapter

Pair = tuple[Any, Any]
Autocast = Callable[[torch.dtype], AbstractContextManager[Any]]


def _both(adapter: Adapter, function: Callable[[torch.Tensor, Autocast], Any]) -> Pair:
    """Its input is of small whole numbers, whose products a half float holds exactly."""
    x = torch.randint(-3, 4, (4, 4)).float()
    moved = adapter.upload(x)
    with torch.no_grad():
        with adapter.running():
            found = function(moved, adapter.autocasting)
        return adapter.to_host(found), function(x, lambda dtype: torch.autocast("cpu", dtype))


def autocast_of_products(adapter: Adapter) -> Pair:
    def function(x: torch.Tensor, autocast: Autocast) -> Any:
        with autocast(torch.bfloat16):
            return x @ x, torch.addmm(x, x, x), torch.bmm(x.view(1, 4, 4), x.view(1, 4, 4)), x + x

    return _both(adapter, function)


def autocast_of_large_products(adapter: Adapter) -> Pair:
    def function(x: torch.Tensor, autocast: Autocast) -> Any:
        with autocast(torch.bfloat16):
            return torch.mm(x.repeat(2**16 + 1, 1), x), x.repeat(2, 1, 2, 1, 2, 1, 1) @ x

    return _both(adapter, function)


def autocast_to_float16(adapter: Adapter) -> Pair:
    def function(x: torch.Tensor, autocast: Autocast) -> Any:
        with autocast(torch.float16):
            return torch.mm(x, x)

    return _both(adapter, function)


def autocast_of_integers(adapter: Adapter) -> Pair:
    def function(x: torch.Tensor, autocast: Autocast) -> Any:
        with autocast(torch.bfloat16):
            return torch.mm(x.int(), x.int())

    return _both(adapter, function)


def autocast_to_float32(adapter: Adapter) -> Pair:
    def function(x: torch.Tensor, autocast: Autocast) -> Any:
        half = x.abs().add(1.25).bfloat16()
        with autocast(torch.bfloat16):
            return torch.prod(half), torch.prod(half, 1)

    return _both(adapter, function)


def autocast_to_the_widest(adapter: Adapter) -> Pair:
    def function(x: torch.Tensor, autocast: Autocast) -> Any:
        with autocast(torch.bfloat16):
            return torch.cat([x.bfloat16(), x / 7]), torch.stack([x / 7, x.bfloat16()])

    return _both(adapter, function)


def leaving_autocast(adapter: Adapter) -> Pair:
    def function(x: torch.Tensor, autocast: Autocast) -> Any:
        with autocast(torch.bfloat16):
            with autocast(torch.float16):
                pass
            inside = torch.mm(x, x)
        with contextlib.suppress(KeyError), autocast(torch.bfloat16):
            raise KeyError
        return inside, torch.mm(x, x)

    return _both(adapter, function)


def moving_what_requires_grad(adapter: Adapter) -> Pair:
    with torch.enable_grad():
        moved = [adapter.upload(torch.ones(2)), torch.ones(2, requires_grad=True)]
        with adapter.running():
            moved[1] = moved[1].to(adapter.device.type)
    return [each.requires_grad for each in moved], [False, True]


def _made_on_the_cpu(factory: str, args: tuple[Any, ...], adapter: Adapter) -> Pair:
    """A model may ask for a CPU tensor while it runs on the backend."""
    with adapter.running():
        made = getattr(torch, factory)(*args, device="cpu")
    return [type(made) is torch.Tensor, made.device.type == "cpu"], [True, True]


_FACTORIES: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("empty", "zeros", "ones", "rand", "randn", "arange", "eye", "randperm"), (3,)),
    **dict.fromkeys(("linspace", "logspace"), (0, 1, 3)),
    **dict.fromkeys(("tensor", "as_tensor"), ([1.0, 2.0],)),
    "full": ((3,), 1.5),
    "randint": (5, (3,)),
    "empty_strided": ((3,), (1,)),
}
# Each has a verdict of its own, so that one which the base gets wrong hides no other.
SCRIPTS = {
    f"{factory}_on_the_cpu": functools.partial(_made_on_the_cpu, factory, args)
    for factory, args in _FACTORIES.items()
}


def seeding(adapter: Adapter) -> Pair:
    """A seed repeats its draws, and no two other draws are equal."""
    x, draws = adapter.upload(torch.zeros(64)), []
    for seed in (1, 1, 2):
        adapter.seed(seed)
        with adapter.running():
            draws += [torch.rand_like(x), torch.rand_like(x)]
    first, *others = adapter.download(draws)
    return [torch.equal(first, other) for other in others], [False, True, False, False, False]
