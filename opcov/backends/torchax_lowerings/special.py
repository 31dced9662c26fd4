"""Functions of `torch.special`, other than its polynomials."""

import functools
import math
from typing import Any

import jax
import numpy as np
import torch
from jax import numpy as jnp
from torchax.ops.jaten import op

from opcov.backends.torchax_lowerings.dtypes import _as_inexact, _at_least_float32


def _polygamma_values(n: int, x: jax.Array) -> jax.Array:
  """XLA's series holds only for positive numbers, so the others are reflected."""
  if n == 0:
    return jnp.where(x == 0, jnp.copysign(jnp.inf, -x), jax.lax.digamma(x))
  fraction = x - jnp.round(x)
  is_reflected = (x < 0) & (jnp.abs(fraction) > 0)
  direct = jax.lax.polygamma(x.dtype.type(n), jnp.where(is_reflected, 1 - x, x))
  # Each derivative of the cotangent is a polynomial in the cotangent.
  powers = np.array([1.0, 0.0])
  for _ in range(n):
    powers = np.polymul(np.polyder(powers), [-math.pi, 0, -math.pi])
  cotangent = 1 / jnp.tan(math.pi * fraction)
  poles = math.pi * jnp.polyval(powers.astype(x.dtype), cotangent)
  return jnp.where(is_reflected, (-1) ** n * direct - poles, direct)


@op(torch.ops.aten.polygamma)
def _aten_polygamma(n: int, self: jax.Array) -> jax.Array:
  def derivative(tangent: jax.Array, _: jax.Array, x: jax.Array) -> jax.Array:
    return tangent * _aten_polygamma(n + 1, x)

  values = jax.custom_jvp(functools.partial(_polygamma_values, n))
  values.defjvps(derivative)
  self = _as_inexact(self)
  return values(_at_least_float32(self)).astype(self.dtype)


@op(torch.ops.aten.digamma)
def _aten_digamma(self: jax.Array) -> jax.Array:
  return _aten_polygamma(0, self)


@op(torch.ops.aten.special_log_ndtr.default)
def _aten_special_log_ndtr(self: jax.Array) -> jax.Array:
  """Each tail gets only its own inputs, so that the other's gradient is no NaN."""
  x = _as_inexact(self)
  is_upper = x > -1
  upper = jnp.log1p(-jax.lax.erfc(jnp.where(is_upper, x, 0) * math.sqrt(0.5)) / 2)
  lower = jax.scipy.special.log_ndtr(jnp.where(is_upper, -1, x), series_order=5)
  return jnp.where(is_upper, upper, lower)


@op(torch.ops.aten.special_spherical_bessel_j0.default)
def _aten_special_spherical_bessel_j0(x: jax.Array) -> jax.Array:
  x = jax.lax.stop_gradient(_as_inexact(x))
  return jnp.where(jnp.abs(x) < 1e-10, 1, jnp.where(jnp.isinf(x), 0, jnp.sin(x) / x))


def _scaled_bessel_k(order: int, x: jax.Array, near_zero: jax.Array) -> jax.Array:
  """The integral of exp(x - x cosh t) cosh(order t) over t > 0.

  It falls so fast that the trapezoid rule is exact to rounding. The sum ends where the
  exponent reaches -44.
  """
  points = 128
  step = 2 * jnp.arcsinh(math.sqrt(22) / jnp.sqrt(x)) / points

  def add(number: jax.Array, total: jax.Array) -> jax.Array:
    # From the far end, so that the small terms are not lost.
    t = step * (points - number)
    exponent = -2 * (jnp.sqrt(x) * jnp.sinh(t / 2)) ** 2
    return total + jnp.exp(exponent) * jnp.cosh(order * t)

  integral = step * (jax.lax.fori_loop(0, points, add, jnp.zeros_like(x)) + 0.5)
  integral = jnp.where(x == jnp.inf, 0, integral)
  return jnp.where((x >= 0) & (x < 1e-16), near_zero, integral)


@op(torch.ops.aten.special_scaled_modified_bessel_k0.default)
def _aten_special_scaled_modified_bessel_k0(x: jax.Array) -> Any:
  x = jax.lax.stop_gradient(_as_inexact(x))
  return _scaled_bessel_k(0, x, math.log(2) - np.euler_gamma - jnp.log(x))


@op(torch.ops.aten.special_scaled_modified_bessel_k1.default)
def _aten_special_scaled_modified_bessel_k1(x: jax.Array) -> Any:
  x = jax.lax.stop_gradient(_as_inexact(x))
  return _scaled_bessel_k(1, x, 1 / jnp.abs(x))
