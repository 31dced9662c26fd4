"""Linear algebra that reads only one triangle of its input, or uses reflections."""

from typing import Any

import jax
import torch
from jax import numpy as jnp
from torchax.ops.jaten import op
from torchax.ops.jtorch import register_function


def _with_gradient_of(values: jax.Array, source: jax.Array) -> jax.Array:
  """PyTorch reads one triangle of a matrix, and differentiates as if it read both."""
  zeros = jnp.where(jnp.isfinite(source), source - jax.lax.stop_gradient(source), 0)
  return jax.lax.stop_gradient(values) + zeros


def _lower_factor(factor: jax.Array, upper: bool) -> jax.Array:
  factor = factor.mT.conj() if upper else factor
  return _with_gradient_of(jnp.tril(factor), factor)


@op(torch.ops.aten.cholesky_inverse)
def _aten_cholesky_inverse(self: jax.Array, upper: bool = False) -> jax.Array:
  inverse = jnp.linalg.inv(_lower_factor(self, upper))
  return inverse.mT.conj() @ inverse


@op(torch.ops.aten.cholesky_solve)
def _aten_cholesky_solve(
  self: jax.Array, input2: jax.Array, upper: bool = False
) -> jax.Array:
  factor = _lower_factor(input2, upper)
  return jnp.linalg.solve(factor.mT.conj(), jnp.linalg.solve(factor, self))


@op(torch.ops.aten._linalg_eigh)
def _aten_linalg_eigh(A: jax.Array, UPLO: str = "L", compute_v: bool = True) -> Any:
  below = jnp.tril(A.mT.conj() if UPLO.upper() == "U" else A, -1)
  diagonal = jnp.where(jnp.eye(A.shape[-1], dtype=bool), A.real, 0)
  hermitian = below + diagonal + below.mT.conj()
  values, vectors = jnp.linalg.eigh(_with_gradient_of(hermitian, A))
  return values, vectors if compute_v else jnp.zeros(0, A.dtype)


@register_function(torch.linalg.det)
def linalg_det(A: jax.Array) -> jax.Array:
  if not A.size:
    return jnp.prod(A, (-2, -1))
  return jnp.linalg.det(A)


@op(torch.ops.aten.ormqr.default)
def _aten_ormqr(
  self: jax.Array,
  input2: jax.Array,
  input3: jax.Array,
  left: bool = True,
  transpose: bool = False,
) -> jax.Array:
  size, count = self.shape[-2], input2.shape[-1]
  padding = [(0, 0)] * (self.ndim - 1) + [(0, size - count)]
  q = jax.lax.linalg.householder_product(jnp.pad(self[..., :count], padding), input2)
  q = q.mT.conj() if transpose else q
  return q @ input3 if left else input3 @ q
