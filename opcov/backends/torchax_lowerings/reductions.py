"""Sums, counts, searches and distances."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import torch
from jax import numpy as jnp
from torchax.ops import jaten, mappings
from torchax.ops.jaten import op
from torchax.ops.jtorch import register_function


@op(torch.ops.aten._is_all_true)
def _aten_is_all_true(self: jax.Array) -> jax.Array:
  return jnp.all(self)


@op(torch.ops.aten._is_any_true)
def _aten_is_any_true(self: jax.Array) -> jax.Array:
  return jnp.any(self)


@op(torch.ops.aten.__and__)
def _aten_and(self: jax.Array, other: jax.typing.ArrayLike) -> jax.Array:
  return jnp.bitwise_and(self, other)


@op(torch.ops.aten.sum)
def _aten_sum(
  self: jax.Array,
  dim: Sequence[int] | int | None = None,
  keepdim: bool = False,
  dtype: torch.dtype | None = None,
) -> jax.Array:
  own = self.dtype if jnp.issubdtype(self.dtype, jnp.inexact) else int
  self = self.astype(mappings.t2j_dtype(dtype) or own)
  # No dims mean all of them, and a scalar takes dim 0.
  axes = dim if self.ndim and dim not in ([], ()) else None
  return jnp.sum(self, axes, keepdims=keepdim).astype(self.dtype)


@op(torch.ops.aten.bincount)
def _aten_bincount(
  self: jax.Array, weights: jax.Array | None = None, minlength: int = 0
) -> jax.Array:
  if weights is None or not self.size:
    return jnp.bincount(self.astype(int), minlength=minlength)
  # Any weights but float32 are added up as doubles.
  dtype = jnp.float32 if weights.dtype == jnp.float32 else float
  return jnp.bincount(self.astype(int), weights.astype(dtype), minlength)


@op(torch.ops.aten.searchsorted.Tensor, torch.ops.aten.searchsorted.Scalar)
def _aten_searchsorted(
  sorted_sequence: jax.Array,
  self: jax.typing.ArrayLike,
  *,
  out_int32: bool = False,
  right: bool = False,
  side: str | None = None,
  sorter: jax.Array | None = None,
) -> jax.Array:
  """A binary search in each row. NaN comes after every number."""
  if sorter is not None:
    sorted_sequence = jnp.take_along_axis(sorted_sequence, sorter, -1)
  *batch, length = sorted_sequence.shape
  count = math.prod(batch)
  # The spare column is for a search that has reached the end.
  rows = jnp.pad(sorted_sequence.reshape(count, length), [(0, 0), (0, 1)])
  values = jnp.reshape(self, (count, jnp.size(self) // max(count, 1)))
  is_before = jnp.less if right or side == "right" else jnp.less_equal

  def halve(_: jax.Array, bounds: Any) -> Any:
    low, high = bounds
    middle = (low + high) // 2
    goes_left = is_before(values, jnp.take_along_axis(rows, middle, 1)) | (low == high)
    return jnp.where(goes_left, low, middle + 1), jnp.where(goes_left, middle, high)

  start = jnp.zeros(values.shape, jnp.int32 if out_int32 else int)
  found, _ = jax.lax.fori_loop(0, length.bit_length(), halve, (start, start + length))
  return found.reshape(jnp.shape(self))


def _p_distance(first: jax.Array, second: jax.Array, p: float) -> jax.Array:
  """Over the last axis. Its gradient is zero where a difference is, and never NaN."""
  differences = first - second
  is_zero = differences == 0
  sizes = jnp.abs(jnp.where(is_zero, 1, differences))
  if p == 0:
    return jnp.sign(jnp.where(is_zero, 0, sizes)).sum(-1)
  if p == math.inf:
    return jnp.where(is_zero, 0, sizes).max(-1, initial=0)
  total = jnp.where(is_zero, 0, sizes**p).sum(-1)
  return jnp.where(total == 0, 0, jnp.where(total == 0, 1, total) ** (1 / p))


@op(torch.ops.aten._pdist_forward)
def _aten__pdist_forward(self: jax.Array, p: float = 2) -> jax.Array:
  first, second = np.triu_indices(len(self), 1)
  return _p_distance(self[first], self[second], p)


@register_function(torch.cdist)
def _cdist(
  x1: jax.Array,
  x2: jax.Array,
  p: float = 2.0,
  compute_mode: str = "use_mm_for_euclid_dist_if_necessary",
) -> jax.Array:
  if p == 2:
    return jaten._aten_cdist(x1, x2, p, compute_mode)
  # Compiled, it need not hold the differences of all pairs at once.
  distance = jax.jit(_p_distance, static_argnums=2)
  return distance(x1[..., :, None, :], x2[..., None, :, :], p)
