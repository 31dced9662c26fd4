"""Telling jaxprs apart, and measuring them by counts that the machine's load leaves alone."""

import hashlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from opcov.records.gate import Program

# Parameters that say where an operation came from, and not what it does.
_INCIDENTAL = ("name", "debug_info")
# A trip to the host costs as much as this many operations.
_CALLBACK_STEPS = 1000


def program_of(closed: Any, form: object) -> Program:
    """`form` is what the call returned beside its arrays."""
    parts = [repr(form).encode(), *_parts(closed)]
    is_opaque = any(part.endswith(b"_callback") for part in parts)
    digest = "" if is_opaque else hashlib.sha256(b"\0".join(parts)).hexdigest()[:24]
    results = tuple((tuple(each.shape), str(each.dtype)) for each in closed.out_avals)
    return Program(digest, *_measure(closed.jaxpr), results)


def _parts(value: Any) -> Iterator[bytes]:
    if hasattr(value, "consts"):
        yield from map(_bytes, value.consts)
        value = value.jaxpr
    if isinstance(value, tuple | list):
        yield from (part for item in value for part in (*_parts(item), b","))
    elif hasattr(value, "eqns"):
        yield from _equations(value)
    elif not callable(value):
        # A rule for derivatives is left out. It shows in the program of the gradient.
        yield _bytes(value) if isinstance(value, np.ndarray) else repr(value).encode()


def _equations(jaxpr: Any) -> Iterator[bytes]:
    numbers: dict[int, int] = {}

    def name(variable: Any) -> bytes:
        kind = repr(variable.aval).encode()
        if hasattr(variable, "val"):
            return kind + _bytes(variable.val)
        return b"%s %d" % (kind, numbers.setdefault(id(variable), len(numbers)))

    yield from map(name, (*jaxpr.constvars, *jaxpr.invars))
    for equation in jaxpr.eqns:
        yield equation.primitive.name.encode()
        yield from map(name, (*equation.invars, *equation.outvars))
        for key in sorted(equation.params.keys() - _INCIDENTAL):
            yield from (key.encode(), *_parts(equation.params[key]))
    yield from map(name, jaxpr.outvars)


def _bytes(value: Any) -> bytes:
    try:
        return np.asarray(value).tobytes()
    except TypeError:
        return repr(value).encode()


def _measure(jaxpr: Any) -> tuple[int, int, int]:
    size = steps = work = 0
    for equation in jaxpr.eqns:
        given = (each for p in equation.params.values() for each in _items(p))
        inner = [_measure(j) for p in given if hasattr(j := getattr(p, "jaxpr", p), "eqns")]
        name = equation.primitive.name
        shapes = [getattr(v.aval, "shape", ()) for v in (*equation.invars, *equation.outvars)]
        # How often a `while` goes round is not written down. Most walk along an axis.
        longest = max((n for shape in shapes for n in shape), default=1)
        trips = {"scan": equation.params.get("length", 1), "while": longest}.get(name, 1)
        size += sum(each[0] for each in inner) or 1
        steps += trips * sum(each[1] for each in inner) or 1
        steps += _CALLBACK_STEPS * name.endswith("_callback")
        work += max(trips * sum(each[2] for each in inner), _work(equation, shapes))
    return size, steps, work


def _items(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def _work(equation: Any, shapes: list[tuple[int, ...]]) -> int:
    name, parameters = equation.primitive.name, equation.params
    largest = max(map(math.prod, shapes), default=0)
    if name == "dot_general":
        (contracted, _), _ = parameters["dimension_numbers"]
        return math.prod(shapes[-1]) * math.prod(shapes[0][axis] for axis in contracted)
    if name == "conv_general_dilated":
        features = shapes[1][parameters["dimension_numbers"].rhs_spec[0]]
        return math.prod(shapes[-1]) * math.prod(shapes[1]) // max(features, 1)
    if name.startswith("reduce_window"):
        return math.prod(shapes[-1]) * math.prod(parameters["window_dimensions"])
    if name == "sort":
        return 4 * largest * shapes[0][parameters["dimension"]].bit_length()
    if name in ("slice", "dynamic_slice", "gather"):
        return math.prod(shapes[-1])
    return largest
