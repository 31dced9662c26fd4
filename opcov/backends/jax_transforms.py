"""`jax.jit` and `jax.vjp` around a function of torchax tensors, as its `interop` applies them.

Tensors that a model keeps on the CPU stay out of JAX's sight, as they do in a model.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

Owns = Callable[[torch.Tensor], bool]


def _is_owned(value: Any, owns: Owns) -> bool:
    return isinstance(value, torch.Tensor) and owns(value)


def _arrays(values: Sequence[Any], owns: Owns) -> dict[int, Any]:
    return {at: v.jax() for at, v in enumerate(values) if _is_owned(v, owns)}


def _merged(env: Any, values: Sequence[Any], arrays: dict[int, Any]) -> list[Any]:
    return [env.j2t_iso(arrays[at]) if at in arrays else v for at, v in enumerate(values)]


def jit(env: Any, owns: Owns, function: Callable[..., Any]) -> Callable[..., Any]:
    # What is not an array: the arguments of the latest call, and the result when it was traced.
    static: dict[str, Any] = {}
    takes_key = hasattr(env, "override_property")

    def traced(key: Any, arrays: dict[int, Any]) -> dict[int, Any]:
        with env, env.override_property(prng=key) if takes_key else contextlib.nullcontext():
            returned = function(*_merged(env, static["arguments"], arrays))
            static["result"], static["tree"] = tree_flatten(returned)
            return _arrays(static["result"], owns)

    compiled = jax.jit(traced)

    def run(*tensors: torch.Tensor) -> Any:
        static["arguments"] = tensors
        arrays = compiled(
            env.get_and_rotate_prng_key() if takes_key else None, _arrays(tensors, owns)
        )
        return tree_unflatten(_merged(env, static["result"], arrays), static["tree"])

    return run


def vjp(
    env: Any,
    owns: Owns,
    function: Callable[..., list[torch.Tensor]],
    tensors: Sequence[torch.Tensor],
    wrt: Sequence[int],
    cotangent: Callable[[int, Any], Any],
) -> list[torch.Tensor]:
    arrays = _arrays(tensors, owns)
    copies = [tensor if at in arrays else tensor.clone() for at, tensor in enumerate(tensors)]

    def traced(*primals: Any) -> dict[int, Any]:
        with env:
            outputs = function(*_merged(env, copies, arrays | dict(zip(wrt, primals, strict=True))))
            return _arrays(outputs, owns)

    outputs, pull_back = jax.vjp(traced, *(arrays[at] for at in wrt))
    # For complex numbers, JAX's cotangents and gradients are the conjugates of PyTorch's.
    seeds = {at: cotangent(at, output).conj() for at, output in outputs.items()}
    return [env.j2t_iso(gradient.conj()) for gradient in pull_back(seeds)]


def trace(
    env: Any,
    owns: Owns,
    function: Callable[..., Any],
    tensors: Sequence[torch.Tensor],
    wrt: Sequence[int],
) -> tuple[Any, object]:
    """The jaxpr of a function, with its gradients if any, and all else that it returns."""
    form: list[object] = []
    takes_key = hasattr(env, "override_property")

    def traced(key: Any, arrays: dict[int, Any]) -> Any:
        def forward(*primals: Any) -> dict[int, Any]:
            given = arrays | dict(zip(wrt, primals, strict=True))
            with env, env.override_property(prng=key) if takes_key else contextlib.nullcontext():
                arguments = _merged(env, tensors, given)
                values, tree = tree_flatten(function(*arguments))
                found = _arrays(values, owns)
            # Which results are views, or are one of the arguments, decides what a write reaches.
            places = {id(tensor): at for at, tensor in enumerate(arguments)}
            kinds = [(type(values[at]).__name__, places.get(id(values[at]))) for at in found]
            form.extend((str(tree), kinds, [v for at, v in enumerate(values) if at not in found]))
            return found

        if not wrt:
            return forward()
        outputs, pull_back = jax.vjp(forward, *(arrays[at] for at in wrt))
        return outputs, pull_back(outputs)

    return jax.make_jaxpr(traced)(env.prng_key if takes_key else None, _arrays(tensors, owns)), form
