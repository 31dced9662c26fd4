"""Prints the bits of some small JAX programs' results, and how many programs XLA compiled."""

import json
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from opcov.backends.jax_speed import compile_overhead

SPECIAL = [np.nan, np.inf, -np.inf, -0.0, 0.0, 1e-40, -1e-39, 3e38, 1e-6]
PROGRAMS = {
    "a scalar": lambda x: x * 0.1,
    "a broadcast": lambda x: x - x[0],
    "dividing by a scalar": lambda x: x / 0.3,
    "dividing by a broadcast": lambda x: x / x[:, :1],
    "a fused multiply and add": jax.jit(lambda x: x * x + x * 3),
    "fused across a transpose": jax.jit(lambda x: (x * x).T + x.T),
    "an approximation": jax.nn.silu,
    "saturating": lambda x: x.astype("int32"),
    "a mask": jnp.tril,
    "cutting and spacing": lambda x: lax.pad(x, x[1, 1], [(-1, 2, 1), (3, -4, 2)]),
    "a window that is moved": lambda x: lax.dynamic_update_slice(x, x[:2, :5], (9, 3)),
    "an index out of bounds": lambda x: jnp.take(x, jnp.array([[1, -1], [40, 3]]), 0),
    "along an axis": lambda x: jnp.take_along_axis(x, jnp.array([[2], [0], [1], [1], [4]]), 1),
    "setting rows": lambda x: x.at[jnp.array([3, 0]), 1:].set(x[:2, 1:]),
    "setting a row twice": lambda x: x.at[jnp.array([3, 3])].set(x[:2]),
    "the largest": lambda x: x.max(0),
    "the largest number": lambda x: jnp.where(x > 1, x, 1).max(1),
    "a convolution": lambda x: lax.conv(x[None, :, 1:], x[None, :, -3:], (2,), "SAME"),
}


def described(array):
    values = np.asarray(array)
    numbers = np.where(values != values, np.full_like(values, 7), values)
    return [str(array.aval), array.weak_type, array.committed, numbers.tobytes().hex()]


def main(dtype, *lengths):
    compile_overhead.share_programs()
    compiled, found, counts = [], {}, []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: compiled.append(event.endswith("/backend_compile_duration"))
    )
    for length in map(int, lengths):
        generator, before = np.random.default_rng(length), sum(compiled)
        values = generator.normal(0, 3, (5, length))
        values.flat[generator.permutation(values.size)[: len(SPECIAL)]] = SPECIAL
        x = jax.device_put(values.astype(jnp.dtype(dtype)))
        found |= {f"{name} at {length}": described(each(x)) for name, each in PROGRAMS.items()}
        counts.append(sum(compiled) - before)
    print(json.dumps([found, counts]))


main(*sys.argv[1:])
