"""Attention, and the products of a mixture of experts."""

import math
from typing import Any

import jax
import torch
from jax import numpy as jnp
from torchax.ops import mappings
from torchax.ops.jaten import op
from torchax.ops.jtorch import register_function

from opcov.backends.torchax_lowerings.dtypes import _at_least_float32


@op(torch.ops.aten._safe_softmax.default)
def _aten_safe_softmax(
  self: jax.Array, dim: int, dtype: torch.dtype | None = None
) -> jax.Array:
  """A row that is all minus infinity gives zeros, and so does its gradient."""
  self = self.astype(mappings.t2j_dtype(dtype) or self.dtype)
  scores = jnp.atleast_1d(_at_least_float32(self))
  hidden = jnp.all(scores == -jnp.inf, dim, keepdims=True)
  weights = jnp.where(hidden, 0, jax.nn.softmax(jnp.where(hidden, 0, scores), dim))
  return weights.reshape(self.shape).astype(self.dtype)


@register_function(torch.nn.functional.scaled_dot_product_attention, needs_env=True)
@register_function(torch.ops.aten.scaled_dot_product_attention, needs_env=True)
def scaled_dot_product_attention(
  query: jax.Array,
  key: jax.Array,
  value: jax.Array,
  attn_mask: jax.Array | None = None,
  dropout_p: float = 0.0,
  is_causal: bool = False,
  scale: float | None = None,
  enable_gqa: bool = False,
  env: Any = None,
) -> jax.Array:
  dtype = mappings.t2j_dtype(env.param.autocast_dtype) or query.dtype
  query, key, value = (x.astype(dtype) for x in (query, key, value))
  if enable_gqa:
    key, value = (x.repeat(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
  if scale is None:
    scale = 1 / math.sqrt(query.shape[-1])
  wide = jnp.promote_types(dtype, jnp.float32)
  scores = jnp.matmul(query, key.mT, preferred_element_type=wide) * scale
  if is_causal:
    scores += jnp.where(
      jnp.tri(query.shape[-2], key.shape[-2], dtype=bool), 0, -jnp.inf
    )
  if attn_mask is not None:
    if attn_mask.dtype == bool:
      attn_mask = jnp.where(attn_mask, 0, -jnp.inf)
    scores += attn_mask.astype(wide)
  # A query that may attend to nothing, as left padding does, gets zeros and not NaN.
  hidden = jnp.all(scores == -jnp.inf, -1, keepdims=True)
  # By dispatch, since users register a composite for softmax to find it in StableHLO.
  given = env.j2t_iso(jnp.where(hidden, 0, scores)), -1, False
  weights = env.dispatch(torch.ops.aten._softmax.default, (), given, {}).jax()
  weights = jnp.where(hidden, 0, weights)
  if dropout_p > 0:
    draws = jax.random.uniform(env.get_and_rotate_prng_key(), weights.shape)
    weights *= (draws >= dropout_p) / max(1 - dropout_p, 1e-30)
  return jnp.matmul(weights, value.astype(wide)).astype(dtype)


@op(torch.ops.aten._grouped_mm)
def _aten_grouped_mm(
  self: jax.Array,
  mat2: jax.Array,
  offs: jax.Array | None = None,
  bias: jax.Array | None = None,
  out_dtype: torch.dtype | None = None,
) -> jax.Array:
  """Rows up to `offs[g]` are multiplied by `mat2[g]`.

  Each group is padded to whole tiles, which at most doubles the work. Off the TPU,
  `ragged_dot` multiplies every row by every matrix, and so also spreads any NaN.
  """
  if (self.ndim, mat2.ndim) != (2, 3) or offs is None or bias is not None:
    raise NotImplementedError("_grouped_mm can only group rows, and takes no bias")
  (rows, depth), (groups, _, width) = self.shape, mat2.shape
  height = max(-(-rows // max(groups, 1)), 1)
  count = min(rows, rows // height + groups)
  # Where each group starts, before and after padding. Rows past the last form one more.
  starts = jnp.pad(offs, (1, 0))
  first_tiles = jnp.pad(jnp.cumsum(-(-jnp.diff(starts) // height)), (1, 0))
  group = (jnp.arange(rows)[:, None] >= offs).sum(1)
  places = first_tiles[group] * height + jnp.arange(rows) - starts[group]
  places = jnp.where(group < groups, places, count * height)
  tiles = (
    jnp.zeros((count * height, depth), self.dtype).at[places].set(self, mode="drop")
  )
  owners = (jnp.arange(count)[:, None] >= first_tiles[1:-1]).sum(1)
  wide = jnp.promote_types(self.dtype, jnp.float32)
  products = jnp.matmul(
    tiles.reshape(count, height, depth), mat2[owners], preferred_element_type=wide
  )
  products = (
    products.reshape(count * height, width).at[places].get(mode="fill", fill_value=0)
  )
  return products.astype(mappings.t2j_dtype(out_dtype) or self.dtype)


@register_function(torch.nn.functional.linear)
def functional_linear(
  input: jax.Array, weight: jax.Array, bias: jax.Array | None = None
) -> jax.Array:
  product = jnp.inner(input, weight)
  return product if bias is None else product + bias
