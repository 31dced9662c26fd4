"""Running JAX's small programs on a CPU without compiling each for its shapes.

All arithmetic stays XLA's. A program that could round otherwise this way is compiled as ever.
"""

import contextlib
import functools
import importlib
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from opcov.backends.jax_speed import shared_programs
from opcov.backends.jax_speed.data_movement import Array, move_for
from opcov.backends.jax_speed.graph import NeedsCompiling, Value, results_of

# A call costs as much as handling this many elements, and compiling as much as this many.
_CALL_COST, _COMPILE_COST = 1 << 16, 1 << 23


class _Plan:
    """The steps that give a program's results."""

    def __init__(self, closed: Any) -> None:
        self._results = results_of(closed)
        self._steps: dict[Value, tuple[Callable[..., Array], Sequence[Value]]] = {}
        # The floats that XLA would compute or know, and all that is copied from them.
        self._computed: set[Value] = set()
        self._fused: set[Value] = set()
        for value in self._results:
            self._add(value)
        self._cost = _CALL_COST + sum(value.aval.size for value in self._steps)
        self._spent = 0

    def _add(self, value: Value) -> None:
        if value in self._steps or value.primitive is None:
            self._computed |= {value} if value.literal is not None and value.is_float else set()
            return
        step: Callable[..., Array]
        operands, move = value.operands, move_for(value)
        if value.name in shared_programs.ELEMENTWISE:
            step = fused = shared_programs.Elementwise(value)
            operands, floats = fused.operands, {each for each in fused.covered if each.is_float}
            # XLA would keep a float that two results need, and not fuse it into each.
            if floats & self._fused:
                raise NeedsCompiling
            self._fused |= floats
        elif value.name == "conv_general_dilated":
            step = functools.partial(shared_programs.convolve, value)
        elif move:
            step = functools.partial(move, value)
        else:
            raise NeedsCompiling
        for operand in operands:
            self._add(operand)
        is_fed = not self._computed.isdisjoint(operands)
        # It would fuse across a copy too, and so round less often.
        if is_fed and not move:
            raise NeedsCompiling
        self._computed |= {value} if is_fed or (value.is_float and not move) else set()
        self._steps[value] = (step, operands)

    def take_turn(self) -> bool:
        """Not once the calls have cost as much as compiling it would have."""
        self._spent += self._cost
        return self._spent <= _COMPILE_COST

    def run(self, arguments: Sequence[Any]) -> list[Array]:
        arrays: dict[Value, Array] = {}

        def read(value: Value) -> Array:
            if value.primitive is not None:
                return arrays[value]
            given = arguments[value.position] if value.literal is None else value.literal
            return np.asarray(given).astype(value.aval.dtype, copy=False)

        with np.errstate(all="ignore"):
            for value, (step, operands) in self._steps.items():
                arrays[value] = np.asarray(step(*map(read, operands)))
            # JAX may adopt the memory that it is given, and later write to it.
            return [np.array(read(value), order="C") for value in self._results]


def install() -> None:
    """In place of the private function that JAX calls for a program that it has not compiled."""
    pjit: Any = importlib.import_module("jax._src.pjit")
    pxla: Any = importlib.import_module("jax._src.interpreters.pxla")
    compile_and_run, (device,) = pjit._pjit_call_impl_python, jax.devices()
    sharding = jax.sharding.SingleDeviceSharding(device)
    plans = weakref.WeakKeyDictionary[Any, _Plan | None]()

    def call(*arguments: Any, jaxpr: Any, **params: Any) -> Any:
        if jaxpr not in plans:
            plans[jaxpr] = None if params["name"] == shared_programs.NAME else _plan_for(jaxpr)
        plan, arrays = plans[jaxpr], [each for each in arguments if isinstance(each, jax.Array)]
        is_here = (array.sharding == sharding for array in arrays)
        if plan and _is_plain(params) and all(is_here) and plan.take_turn():
            is_committed = any(array.committed for array in arrays)
            with contextlib.suppress(NeedsCompiling):
                results = [
                    pxla.batched_device_put(aval, sharding, [result], [device], is_committed)
                    for aval, result in zip(jaxpr.out_avals, plan.run(arguments), strict=True)
                ]
                # With no executable to remember, JAX comes here again.
                return results, None, None, []
        return compile_and_run(*arguments, jaxpr=jaxpr, **params)

    pjit._pjit_call_impl_python = functools.wraps(compile_and_run)(call)


def _plan_for(closed: Any) -> _Plan | None:
    try:
        return _Plan(closed)
    except NeedsCompiling:
        return None


def _is_plain(params: dict[str, Any]) -> bool:
    """Whether nothing was asked of the call but its results."""
    shardings = (*params["in_shardings"], *params["out_shardings"])
    asked = (
        *(isinstance(each, jax.sharding.Sharding) for each in shardings),
        *(*params["in_layouts"], *params["out_layouts"], *params["donated_invars"]),
        params["compiler_options_kvs"],
        not params["ctx_mesh"].empty,
        *(jax.config.jax_debug_nans, jax.config.jax_debug_infs),
    )
    return not any(asked)
