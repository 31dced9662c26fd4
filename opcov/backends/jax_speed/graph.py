"""A small jaxpr as a graph of values, with its inner functions inlined."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp
import numpy as np

# The primitives that only call a jaxpr, and the parameter that holds it.
_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}
_MOST_EQUATIONS = 48
_INTEGERS = (f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
_DTYPES = {"bool", *_INTEGERS, "bfloat16", "float16", "float32", "float64", "complex64"}


class NeedsCompiling(Exception):
    """Only a program of its own is sure to give the same result."""


@dataclass(eq=False)
class Value:
    aval: Any
    # None for an argument or a literal.
    primitive: Any = None
    params: Mapping[str, Any] = field(default_factory=dict)
    operands: Sequence["Value"] = ()
    # Which result of its primitive it is, or which argument of the program.
    position: int = 0
    literal: np.ndarray | None = None

    def __post_init__(self) -> None:
        if str(getattr(self.aval, "dtype", None)) not in _DTYPES or not self.aval.size:
            raise NeedsCompiling

    @property
    def name(self) -> str:
        return self.primitive.name if self.primitive else ""

    @property
    def is_float(self) -> bool:
        return bool(jnp.issubdtype(self.aval.dtype, jnp.inexact))


def results_of(closed: Any) -> list[Value]:
    arguments = [Value(aval, position=at) for at, aval in enumerate(closed.in_avals)]
    return _inlined(closed, arguments)


def _inlined(closed: Any, arguments: Sequence[Value]) -> list[Value]:
    jaxpr = closed.jaxpr
    # XLA folds constants, and may round otherwise when it does.
    if closed.consts or jaxpr.effects or len(jaxpr.eqns) > _MOST_EQUATIONS:
        raise NeedsCompiling
    values = dict(zip(jaxpr.invars, arguments, strict=True))

    def read(atom: Any) -> Value:
        if not hasattr(atom, "val"):
            return values[atom]
        if atom.aval.shape:
            raise NeedsCompiling
        return Value(atom.aval, literal=np.asarray(atom.val).astype(atom.aval.dtype))

    for equation in jaxpr.eqns:
        primitive, params = equation.primitive, equation.params
        operands = list(map(read, equation.invars))
        if primitive.name in _CALLS:
            results = _inlined(params[_CALLS[primitive.name]], operands)
        else:
            outputs = enumerate(equation.outvars)
            results = [Value(out.aval, primitive, params, operands, at) for at, out in outputs]
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))
