"""`loss.backward()` on torchax, with JAX's gradient of each call. This goes into workaround.py."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

# These read or set what autograd knows, and must meet it as it is.
_BOOKKEEPING = (
    *("__get__", "__set__", "backward", "grad", "detach", "detach_", "requires_grad_"),
    *("register_hook", "retain_grad", "register_post_accumulate_grad_hook", "size"),
)


class _Pullback(torch.autograd.Function):
    """Gives results that have been computed already their place in autograd's graph."""

    @staticmethod
    def forward(context: Any, pull: Any, made: Any, written: Any, *tracked: Any) -> Any:
        context.pull = pull
        context.set_materialize_grads(False)
        context.mark_dirty(*written)
        return (*written, *made)

    @staticmethod
    def backward(context: Any, *cotangents: Any) -> Any:
        return None, None, None, *context.pull(cotangents)


def enable_backward(torchax: Any) -> None:
    """torchax answers many functions before autograd sees them, and lacks many backward ops."""
    env, tensor_class, view_class = torchax.default_env(), torchax.tensor.Tensor, torchax.view.View

    def base_of(value: Any) -> Any:
        return base_of(value.parent) if isinstance(value, view_class) else value

    def rebuilt(value: Any, bases: dict[int, Any]) -> Any:
        if isinstance(value, view_class):
            return view_class(rebuilt(value.parent, bases), value.view_info, env)
        return bases.get(id(value), value)

    def is_float(value: Any) -> bool:
        return isinstance(value, tensor_class) and (
            value.dtype.is_floating_point or value.dtype.is_complex
        )

    def differentiably(call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        leaves, layout = tree_flatten((args, kwargs))
        bases = {id(base): base for base in map(base_of, leaves) if isinstance(base, tensor_class)}
        tracked = [base for base in bases.values() if base.requires_grad]
        if not tracked:
            return call(*args, **kwargs)
        before, state = {key: base._elem for key, base in bases.items()}, env.param
        settings = {"prng": state.prng, "autocast_dtype": state.autocast_dtype}
        with torch.no_grad():
            results, result_layout = tree_flatten(returned := call(*args, **kwargs))
        changed = (b for key, b in bases.items() if b._elem is not before[key] and is_float(b))
        # A weight is written to only through `.data`, which autograd does not follow.
        written = [base for base in changed if not (base.is_leaf and base.requires_grad)]
        places = [at for at, each in enumerate(results) if is_float(each) and id(each) not in bases]
        if not (written or places):
            return returned
        inputs = list({id(base): base for base in (*written, *tracked)}.values())
        written_keys, tracked_keys = list(map(id, written)), list(map(id, inputs))
        template = [_Base(id(x)) if id(x) in bases else x for x in leaves]

        def again(*arrays: Any) -> list[Any]:
            values = before | dict(zip(tracked_keys, arrays, strict=True))
            fresh = {key: tensor_class(array, env) for key, array in values.items()}
            given = [fresh[x] if isinstance(x, _Base) else rebuilt(x, fresh) for x in template]
            args, kwargs = tree_unflatten(given, layout)
            with env.override_property(**settings), torch.no_grad():
                made = tree_leaves(call(*args, **kwargs))
            return [
                each.jax()
                for each in (*(fresh[k] for k in written_keys), *(made[p] for p in places))
            ]

        def pull(cotangents: Any) -> list[Any]:
            outputs, pullback = jax.vjp(again, *map(before.get, tracked_keys))
            # JAX's gradients by complex numbers are the conjugates of PyTorch's.
            seeds = [
                jax.numpy.zeros_like(output) if seed is None else seed.jax().conj()
                for output, seed in zip(outputs, cotangents, strict=True)
            ]
            return [tensor_class(gradient.conj(), env) for gradient in pullback(seeds)]

        made = [tensor_class(results[at].jax(), env) for at in places]
        linked = _Pullback.apply(pull, made, written, *inputs)[len(written) :]
        for at, tensor in zip(places, linked, strict=True):
            results[at] = tensor
        return tree_unflatten(results, result_layout)

    mode_class = type(env._function_mode)
    answer = mode_class.__torch_function__

    def torch_function(mode: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            with env._dispatch_mode:
                return answer(mode, func, types, args, kwargs)

        if not torch.is_grad_enabled() or getattr(func, "__name__", "") in _BOOKKEEPING:
            return answer(mode, func, types, args, kwargs)
        return differentiably(call, args, kwargs or {})

    def followed(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if torch.is_grad_enabled():
                return differentiably(method, args, kwargs)
            return method(*args, **kwargs)

        return wrapper

    mode_class.__torch_function__ = torch_function
    for kind in (tensor_class, view_class):
        for name in {"__setitem__", "flatten"} & vars(kind).keys():
            setattr(kind, name, followed(vars(kind)[name]))
    # Its own changes the tensor in place.
    tensor_class.type_as = lambda tensor, other: tensor.to(other.dtype)


class _Base(int):
    """Stands for a tensor among a call's arguments, which its own node must not keep alive."""
