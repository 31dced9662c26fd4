"""The ways between PyTorch and JAX that torchax and torch_xla2 offer beside their routes.

Each function returns what the backend gives, on the CPU, and what it should give.
"""

import copy
import importlib
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
import torch

from opcov.backends.base import Adapter

Pair = tuple[Any, Any]


def _part(adapter: Adapter, name: str) -> Any:
    return importlib.import_module(f"{adapter.package.__name__}.{name}")


def _from_jax(arrays: Any) -> Any:
    return jax.tree.map(lambda array: torch.from_numpy(np.array(array)), arrays)


class _Scaled(torch.nn.Module):
    shift: torch.Tensor

    def __init__(self) -> None:
        super().__init__()
        self.linear = torch.nn.Linear(4, 3)
        self.register_buffer("shift", torch.randn(3))

    def forward(self, x: torch.Tensor, scale: Any = 1.0) -> torch.Tensor:
        return self.linear(x) * scale + self.shift

    def other(self, x: torch.Tensor) -> torch.Tensor:
        return self.linear(x).tanh()


def _moved(adapter: Adapter, module: torch.nn.Module) -> Any:
    copied = copy.deepcopy(module)
    with adapter.running():
        return copied.to("jax")


def call_jax(adapter: Adapter) -> Pair:
    def function(a: Any, b: Any, *, dtype: Any, then: Any) -> Any:
        return then(a - 2 * b), a.astype(dtype)

    a, b = torch.randn(2, 4)
    given = adapter.upload(a), adapter.upload(b)
    with adapter.running():
        found = _part(adapter, "interop").call_jax(
            function, *given, dtype=torch.half, then=torch.sin
        )
    return adapter.to_host(found), ((a - 2 * b).sin(), a.half())


def call_torch(adapter: Adapter) -> Pair:
    a, b = torch.randn(2, 4)
    given = jax.numpy.asarray(a.numpy()), jax.numpy.asarray(b.numpy())
    found = _part(adapter, "interop").call_torch(torch.sub, *given, alpha=3)
    return _from_jax(found), a - 3 * b


def returning_slices(adapter: Adapter) -> Pair:
    def function(x: torch.Tensor) -> Any:
        y = x.sin()
        y[0] = x[2, 1]
        return y[1:], y[0, :1], y[1, 2]

    x = torch.randn(3, 4)
    moved = adapter.upload(x)
    with adapter.running():
        found = _part(adapter, "interop").jax_jit(function)(moved)
    return adapter.to_host(found), function(x)


def compiling_a_function(adapter: Adapter) -> Pair:
    def function(x: torch.Tensor, times: int) -> torch.Tensor:
        return x.repeat(times).sin()

    x = torch.randn(4)
    moved = adapter.upload(x)
    with adapter.running():
        static = _part(adapter, "interop").jax_jit(function, {"static_argnums": (1,)})
        found = static(moved, 2), static(moved, 3), adapter.package.compile(torch.cos)(moved)
    return adapter.to_host(found), (function(x, 2), function(x, 3), x.cos())


def compiling_methods(adapter: Adapter) -> Pair:
    module, x = _Scaled().requires_grad_(False), torch.randn(2, 4)
    moved, given = _moved(adapter, module), adapter.upload(x)
    options = adapter.package.CompileOptions(["forward", "other"], {"static_argnames": ("scale",)})
    with adapter.running():
        compiled = adapter.package.compile(moved, options)
        found = compiled(given, scale=3.0), compiled(given, scale=2.0), compiled.other(given)
    return adapter.to_host(found), (module(x, 3.0), module(x, 2.0), module.other(x))


def compiling_and_updating_weights(adapter: Adapter) -> Pair:
    module, x = _Scaled(), torch.randn(2, 4)
    moved, given = _moved(adapter, module), adapter.upload(x)
    with adapter.running(), torch.no_grad():
        compiled = _part(adapter, "interop").JittableModule(moved)
        first = compiled(given)
        compiled.params = {name: 2 * weight for name, weight in compiled.params.items()}
        compiled.buffers = {name: 2 * buffer for name, buffer in compiled.buffers.items()}
        found = first, compiled(given)
    return adapter.to_host(found), (module(x).detach(), 2 * module(x).detach())


def compiling_tied_weights(adapter: Adapter) -> Pair:
    """They are tied after the move, which would part them."""
    module, x = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)), torch.randn(2, 4)
    moved, given = _moved(adapter, module), adapter.upload(x)
    with adapter.running(), torch.no_grad():
        moved[1].weight = moved[0].weight
        found = _part(adapter, "interop").JittableModule(moved)(given)
    module[1].weight = module[0].weight
    return adapter.to_host(found), module(x).detach()


def extract_jax(adapter: Adapter) -> Pair:
    module, x = _Scaled(), torch.randn(2, 4)
    states, function = adapter.package.extract_jax(module)
    given, doubled = (jax.numpy.asarray(x.numpy()),), jax.tree.map(lambda a: 2 * a, states)
    found = function(states, given, {"scale": 3.0}), jax.jit(function)(doubled, given)
    return _from_jax(found), (module(x, 3.0).detach(), 2 * module(x).detach())


def exporting_a_write_to_a_buffer(adapter: Adapter) -> Pair:
    """The function gives the program's results, and nothing else."""

    class Counting(_Scaled):
        def forward(self, x: torch.Tensor, scale: Any = 1.0) -> torch.Tensor:
            self.shift.add_(1)
            return super().forward(x)

    module, x = Counting(), torch.randn(2, 4)
    program = torch.export.export(copy.deepcopy(module), (x,))
    weights, function = _part(adapter, "export").exported_program_to_jax(program)
    found = function(weights, [jax.numpy.asarray(x.numpy())])
    return _from_jax(list(found)), [module(x).detach()]


def exported_program_to_stablehlo(adapter: Adapter) -> Pair:
    module, x = _Scaled(), torch.randn(5, 4)
    program = torch.export.export(module, (x,), dynamic_shapes=({0: torch.export.Dim("n", max=9)},))
    weights, exported = _part(adapter, "export").exported_program_to_stablehlo(program)
    found = exported.call(weights, ([jax.numpy.asarray(x[:3].numpy())],))
    return _from_jax(found[0]), module(x[:3]).detach()


def _loss(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return (a.sin() * b * b).sum()


def j2t_autograd(adapter: Adapter) -> Pair:
    a, b = torch.randn(2, 4)
    given = [adapter.upload(each) for each in (a, b)]
    with adapter.running(), torch.enable_grad():
        function = _part(adapter, "interop").j2t_autograd(lambda a, b: a.sin() * b * b)
        result = function(*(each.requires_grad_() for each in given))
        result.backward(adapter.upload(torch.full([4], 3.0)))
    expected = torch.func.grad(_loss, (0, 1))(a, b)
    found = adapter.to_host([result, *(each.grad for each in given)])
    return found, [a.sin() * b * b, *(3 * each for each in expected)]


def gradient_checkpoint(adapter: Adapter) -> Pair:
    a, b = torch.randn(2, 4)
    interop, given = _part(adapter, "interop"), (adapter.upload(a), adapter.upload(b))
    with adapter.running():
        found = interop.jax_value_and_grad(interop.gradient_checkpoint(_loss), {"argnums": 1})(
            *given
        )
    return adapter.to_host(found), (_loss(a, b), torch.func.grad(_loss, 1)(a, b))


def drawing_when_compiled(adapter: Adapter) -> Pair:
    """Each call draws anew, and drawing goes on working afterwards."""
    x = adapter.upload(torch.zeros(64))
    with adapter.running():
        compiled = _part(adapter, "interop").jax_jit(torch.rand_like)
        draws = [compiled(x), compiled(x), torch.rand_like(x)]
    first, *others = adapter.download(draws)
    return [torch.equal(first, other) for other in others], [False, False]


def seeding_by_a_tensor(adapter: Adapter) -> Pair:
    x, draws = adapter.upload(torch.zeros(64)), []
    for seed in (5, torch.tensor(5), adapter.upload(torch.tensor(5))):
        with adapter.running():
            adapter.package.default_env().manual_seed(seed)
            draws.append(torch.rand_like(x))
    first, *others = adapter.download(draws)
    return others, [first, first]


def another_thread(adapter: Adapter) -> Pair:
    def work() -> torch.Tensor:
        with adapter.running():
            return moved.sin() + 0 * torch.rand_like(moved)

    x = torch.randn(4)
    moved = adapter.upload(x)
    with ThreadPoolExecutor(1) as thread:
        return adapter.to_host(thread.submit(work).result()), x.sin()
