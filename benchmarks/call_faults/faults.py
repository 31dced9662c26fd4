"""Ways to break a torchax lowering, and ways to rewrite one that leave it right."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

Function = Callable[..., Any]


@dataclass(frozen=True)
class Change:
    kind: str
    name: str
    # Makes the changed lowering from the original.
    apply: Callable[[Function], Function]


def faults_for(function: Function) -> Iterator[Change]:
    """Every fault that applies to a lowering. None is picked or dropped by hand."""
    if type(function).__name__ == "InplaceOp" or getattr(function, "__name__", "") == "_aten_copy":
        yield Change("lost in-place write", "lost write", _lose_write)
        return
    for kind, damage in _DAMAGE.items():
        yield Change(kind, kind, _damaging(damage))
    for name, parameter in inspect.signature(function).parameters.items():
        if name in ("eps", "epsilon"):
            yield Change("wrong epsilon", "eps x 10", _altering(name, lambda eps: eps * 10))
            yield Change("wrong epsilon", "eps / 10", _altering(name, lambda eps: eps / 10))
            yield Change("wrong epsilon", "eps = 1e-5", _altering(name, lambda _: 1e-5))
        elif parameter.default is not parameter.empty and name != "env":
            default = parameter.default
            ignore = _altering(name, lambda _, default=default: default)  # type: ignore[misc]
            yield Change("ignored argument", f"ignore {name}", ignore)


def _scale(values: np.ndarray) -> np.ndarray:
    return values * values.dtype.type(1.001) if values.dtype.kind == "f" else values


def _border(values: np.ndarray) -> np.ndarray:
    if values.ndim and values.shape[-1] > 1:
        values[..., -1] = values[..., -2]
    return values


def _swap(values: np.ndarray) -> np.ndarray:
    return values.swapaxes(-1, -2).reshape(values.shape) if values.ndim > 1 else values


def _retype(values: np.ndarray) -> np.ndarray:
    return values.astype(np.float16 if values.dtype.kind == "f" else np.float32)


def _through_half(values: np.ndarray) -> np.ndarray:
    return values.astype(np.float16).astype(values.dtype) if values.dtype.kind == "f" else values


_DAMAGE = {
    "0.1% scale error": _scale,
    "wrong border": _border,
    "swapped axes": _swap,
    "wrong dtype": _retype,
    "float16 inside": _through_half,
}


def _damaging(damage: Callable[[np.ndarray], np.ndarray]) -> Callable[[Function], Function]:
    def damaged(value: Any) -> Any:
        if isinstance(value, tuple | list) and value:
            return type(value)([damaged(value[0]), *value[1:]])
        if isinstance(value, jax.Array):
            return jnp.asarray(damage(np.array(value)))
        if isinstance(value, torch.Tensor) and hasattr(value, "jax"):
            return value._env.j2t_iso(damaged(value.jax()))  # type: ignore[attr-defined]
        return value

    return lambda function: lambda *args, **kwargs: damaged(function(*args, **kwargs))


def _altering(name: str, alter: Function) -> Callable[[Function], Function]:
    def apply(function: Function) -> Function:
        def altered(*args: Any, **kwargs: Any) -> Any:
            bound = inspect.signature(function).bind(*args, **kwargs)
            bound.apply_defaults()
            bound.arguments[name] = alter(bound.arguments[name])
            return function(*bound.args, **bound.kwargs)

        return altered

    return apply


def _lose_write(function: Function) -> Function:
    """The right values are returned, but the receiver keeps its old ones."""
    return lambda receiver, *args, **kwargs: function(
        receiver._env.j2t_iso(receiver.jax()), *args, **kwargs
    )


def _linear_in_halves(x: Any, weight: Any, bias: Any = None) -> Any:
    half = x.shape[-1] // 2
    total = x[..., half:] @ weight[:, half:].T + (0 if bias is None else bias)
    return total + x[..., :half] @ weight[:, :half].T


def _softmax_by_logsumexp(x: Any, dim: int, *_: Any, **__: Any) -> Any:
    shifted = x - x.max(dim, keepdims=True)
    return jnp.exp(shifted - jax.nn.logsumexp(shifted, dim, keepdims=True))


def _gelu_by_erfc(x: Any, *, approximate: str = "none") -> Any:
    if approximate == "tanh":
        return x * jax.nn.sigmoid(1.5957691216057308 * (x + 0.044715 * x**3))
    return x * jax.scipy.special.erfc(-x / 2**0.5) / 2


def _next_float(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind != "f":
        return values
    return np.where(np.isfinite(values) & (values != 0), np.nextafter(values, np.inf), values)


def _replacing(function: Function) -> Callable[[Function], Function]:
    return lambda _: function


# Right lowerings with other rounding errors, by the op that they replace.
REWRITES = {
    "aten.linear": _replacing(_linear_in_halves),
    "aten._softmax": _replacing(_softmax_by_logsumexp),
    "aten.gelu": _replacing(_gelu_by_erfc),
    "aten.sigmoid": _replacing(lambda x: (1 + jnp.tanh(x / 2)) / 2),
    "aten.silu": _replacing(lambda x: x / (1 + jnp.exp(-x))),
    "aten.rsqrt": _replacing(lambda x: 1 / jnp.sqrt(x)),
    "aten.exp": _replacing(lambda x: jnp.exp(x / 2) ** 2),
    **dict.fromkeys(
        ("aten.convolution", "aten.native_layer_norm", "aten.bmm", "aten.mean", "aten.tanh"),
        _damaging(_next_float),
    ),
}
