"""The orthogonal polynomials of `torch.special`. PyTorch gives them no gradients."""

from typing import Any

import jax
import torch
from jax import numpy as jnp
from torchax.ops.jaten import op

from opcov.backends.torchax_lowerings.dtypes import _as_inexact


def _point_and_degree(x: jax.typing.ArrayLike, n: jax.typing.ArrayLike) -> Any:
  """The degree is cut to a 64-bit integer. One that does not fit becomes negative."""
  x, n = map(_as_inexact, (x, n))
  x, n = (each.astype(jnp.result_type(x, n)) for each in jnp.broadcast_arrays(x, n))
  return jax.lax.stop_gradient((x, jnp.where(n < 2.0**63, jnp.trunc(n), -1)))


def _by_recurrence(first: jax.Array, following: Any, n: jax.Array) -> jax.Array:
  """`following(k, p, q)` is the polynomial of degree k + 1, from the two before it."""

  def is_unfinished(state: Any) -> jax.Array:
    k, _, value = state
    return jnp.any((k < n) & ~jnp.isnan(value))

  def advance(state: Any) -> Any:
    k, before, value = state
    after = following(k.astype(value.dtype), before, value)
    return k + 1, value, jnp.where(k < n, after, value)

  start = jnp.int32(1), jnp.ones_like(first), first
  _, _, value = jax.lax.while_loop(is_unfinished, advance, start)
  return jnp.where(n > 0, value, n == 0)


def _chebyshev(kind: str, x: jax.Array, n: jax.Array) -> jax.Array:
  """Of high degree within [-1, 1], it is a ratio of sines, and needs no loop."""
  angle, sign = jnp.arccos(x), 1 - 2 * (n % 2)
  first, at_one, at_minus_one, between = {
    "t": (x, 1, 1, jnp.cos(n * angle)),
    "u": (2 * x, n + 1, n + 1, jnp.sin((n + 1) * angle) / jnp.sin(angle)),
    "v": (2 * x - 1, 1, 2 * n + 1, jnp.cos((n + 0.5) * angle) / jnp.cos(angle / 2)),
    "w": (2 * x + 1, 2 * n + 1, 1, jnp.sin((n + 0.5) * angle) / jnp.sin(angle / 2)),
  }[kind]
  closed = jnp.where(x == 1, at_one, jnp.where(x == -1, sign * at_minus_one, between))
  is_closed = (n > 8) & (jnp.abs(x) <= 1)
  steps = jnp.where(is_closed, 0, n)
  looped = _by_recurrence(first, lambda _, p, q: 2 * x * q - p, steps)
  return jnp.where(is_closed, closed, looped)


@op(torch.ops.aten.special_chebyshev_polynomial_v)
def _aten_special_chebyshev_polynomial_v(x: Any, n: Any) -> jax.Array:
  x, n = _point_and_degree(x, n)
  return _chebyshev("v", x, n)


@op(torch.ops.aten.special_chebyshev_polynomial_w)
def _aten_special_chebyshev_polynomial_w(x: Any, n: Any) -> jax.Array:
  x, n = _point_and_degree(x, n)
  return _chebyshev("w", x, n)


@op(torch.ops.aten.special_shifted_chebyshev_polynomial_t)
def _aten_special_shifted_chebyshev_polynomial_t(x: Any, n: Any) -> jax.Array:
  x, n = _point_and_degree(x, n)
  return _chebyshev("t", 2 * x - 1, n)


@op(torch.ops.aten.special_shifted_chebyshev_polynomial_u)
def _aten_special_shifted_chebyshev_polynomial_u(x: Any, n: Any) -> jax.Array:
  x, n = _point_and_degree(x, n)
  return _chebyshev("u", 2 * x - 1, n)


@op(torch.ops.aten.special_shifted_chebyshev_polynomial_v)
def _aten_special_shifted_chebyshev_polynomial_v(x: Any, n: Any) -> jax.Array:
  x, n = _point_and_degree(x, n)
  return _chebyshev("v", 2 * x - 1, n)


@op(torch.ops.aten.special_shifted_chebyshev_polynomial_w)
def _aten_special_shifted_chebyshev_polynomial_w(x: Any, n: Any) -> jax.Array:
  x, n = _point_and_degree(x, n)
  return _chebyshev("w", 2 * x - 1, n)


@op(torch.ops.aten.special_legendre_polynomial_p)
def _aten_special_legendre_polynomial_p(x: Any, n: Any) -> jax.Array:
  def following(k: jax.Array, before: jax.Array, value: jax.Array) -> jax.Array:
    return ((2 * k + 1) * x * value - k * before) / (k + 1)

  x, n = _point_and_degree(x, n)
  is_end = (jnp.abs(x) == 1) & (n > 0)
  looped = _by_recurrence(x, following, jnp.where(is_end, 0, n))
  return jnp.where(is_end, jnp.where(n % 2 == 0, 1, x), looped)
