"""Arithmetic in programs that XLA compiles once, or more cheaply, with NumPy arranging the data."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from opcov.backends.jax_speed.data_movement import Array, spread
from opcov.backends.jax_speed.graph import NeedsCompiling, Value

_ELEMENTWISE = """
abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil clamp
complex conj convert_element_type cos cosh digamma div eq erf erf_inv erfc exp exp2 expm1 floor ge
gt imag integer_pow is_finite le lgamma log log1p logistic lt max min mul ne neg nextafter not or
pow real rem round rsqrt select_n shift_left shift_right_arithmetic shift_right_logical sign sin
sinh sqrt square sub tan tanh xor
"""
ELEMENTWISE = frozenset(_ELEMENTWISE.split())
# The length of the arrays that a shared elementwise program takes.
CHUNK = 1 << 13
# What the programs here are called, by which a caller knows to leave them alone.
NAME = "opcov_shared"
# These give a float that they were given, in the same or another dtype.
_EXACT = ("select_n", "convert_element_type")
Axes = tuple[int, ...]


class _Instruction(NamedTuple):
    """With no primitive, it is a literal's dtype and bytes, or else the next argument."""

    primitive: Any = None
    params: tuple[tuple[str, Any], ...] = ()
    operands: tuple[int, ...] = ()
    literal: tuple[np.dtype, bytes] | None = None


class Elementwise:
    """The elementwise work that leads to one value, which XLA would fuse, as one flat program."""

    def __init__(self, result: Value) -> None:
        self._shape = result.aval.shape
        self.operands: list[Value] = []
        # The values that it computes.
        self.covered: list[Value] = []
        # For each operand, where its axes lie in the result.
        self._axes: list[Axes] = []
        self._instructions: list[_Instruction] = []
        self._numbers: dict[tuple[Value, Axes], int] = {}
        self._add(result, tuple(range(len(self._shape))))
        self._program = _flat_program(tuple(self._instructions))
        # XLA divides by a broadcast through its reciprocal, and regroups products around one.
        rounding = [v.name for v in self.covered if v.is_float and v.name not in _EXACT]
        is_plain = all(
            not each.primitive and each.aval.shape in ((), self._shape) for each in self.operands
        )
        if not is_plain and self._divides_by_a_broadcast(result):
            self._program = _times_the_reciprocal
        elif not is_plain and (len(rounding) > 1 or "div" in rounding):
            raise NeedsCompiling

    def _divides_by_a_broadcast(self, result: Value) -> bool:
        """And does nothing else, to two arguments in float32."""
        is_alone = self.covered == [result] and len(self.operands) == 2
        if not (is_alone and result.name == "div" and result.aval.dtype == np.float32):
            return False
        dividend, divisor = self.operands
        is_smaller = divisor.aval.size < dividend.aval.size == result.aval.size
        return is_smaller and not (dividend.primitive or divisor.primitive)

    def _add(self, value: Value, axes: Axes) -> int:
        if value.name == "broadcast_in_dim":
            own = tuple(axes[axis] for axis in value.params["broadcast_dimensions"])
            return self._add(value.operands[0], own)
        if (value, axes) not in self._numbers:
            instruction = _Instruction()
            if value.literal is not None:
                instruction = _Instruction(literal=(value.literal.dtype, value.literal.tobytes()))
            elif value.name in ELEMENTWISE:
                operands = (self._add(v, axes if v.aval.shape else ()) for v in value.operands)
                params = {k: None if k == "sharding" else v for k, v in value.params.items()}
                instruction = _Instruction(value.primitive, tuple(params.items()), tuple(operands))
                self.covered.append(value)
            else:
                self.operands.append(value)
                self._axes.append(axes)
            self._numbers[value, axes] = len(self._instructions)
            self._instructions.append(instruction)
        return self._numbers[value, axes]

    def __call__(self, *operands: Array) -> Array:
        size, pairs = int(np.prod(self._shape)), zip(operands, self._axes, strict=True)
        flat = [spread(x, axes, self._shape).reshape(-1) if x.ndim else x for x, axes in pairs]
        if size == 1 or not any(x.ndim for x in flat):
            result = self._program(*(x.reshape(()) for x in flat))
            return np.broadcast_to(np.asarray(result), self._shape)
        parts = [self._program(*(_chunk(x, at) for x in flat)) for at in range(0, size, CHUNK)]
        return np.concatenate(list(map(np.asarray, parts)))[:size].reshape(self._shape)


def _chunk(array: Array, start: int) -> Array:
    part = array[start : start + CHUNK] if array.ndim else array
    if not array.ndim or len(part) == CHUNK:
        return part
    return np.concatenate([part, np.ones(CHUNK - len(part), part.dtype)])


@functools.lru_cache(2000)
def _flat_program(instructions: tuple[_Instruction, ...]) -> Callable[..., Any]:
    def program(*arguments: Any) -> Any:
        given, values = iter(arguments), list[Any]()
        for primitive, params, numbers, literal in instructions:
            if primitive is None:
                values.append(np.frombuffer(literal[1], literal[0])[0] if literal else next(given))
                continue
            operands = [values[number] for number in numbers]
            if any(map(np.ndim, operands)):
                operands = [x if np.ndim(x) else jax.lax.broadcast(x, (CHUNK,)) for x in operands]
            values.append(primitive.bind(*operands, **dict(params)))
        return values[-1]

    return _jit(program)


def convolve(value: Value, inputs: Array, kernel: Array) -> Array:
    """XLA's kernel has the channels last. Compiling the transposes to that is most of the cost."""
    (batch, channels, *space), (made, taken, *window), result = value.params["dimension_numbers"]
    rank = inputs.ndim
    channels_last = (0, rank - 1, *range(1, rank - 1))
    numbers = (channels_last, (rank - 1, rank - 2, *range(rank - 2)), channels_last)
    params = {**value.params, "dimension_numbers": jax.lax.ConvDimensionNumbers(*numbers)}
    found = _primitive_program(value.primitive, tuple(params.items()))(
        inputs.transpose(batch, *space, channels), kernel.transpose(*window, taken, made)
    )
    return np.moveaxis(np.asarray(found), channels_last, result)


@functools.lru_cache(2000)
def _primitive_program(primitive: Any, params: Sequence[tuple[str, Any]]) -> Callable[..., Any]:
    return _jit(lambda *operands: primitive.bind(*operands, **dict(params)))


def _jit(function: Callable[..., Any]) -> Callable[..., Any]:
    function.__name__ = NAME
    return jax.jit(function)


@_jit
def _times_the_reciprocal(dividend: Any, divisor: Any) -> Any:
    return dividend * (1 / divisor)
