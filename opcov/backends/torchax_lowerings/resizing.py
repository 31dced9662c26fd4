"""Resizing images with antialiasing, as PIL does."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import torch
from jax import numpy as jnp
from torchax.ops.jaten import op

from opcov.backends.torchax_lowerings.dtypes import _at_least_float32


def _filtered_rows(
  x: jax.Array, count: int, step: float, radius: int, weight_at: Any
) -> jax.Array:
  """Resize the last axis. When that shrinks it, the filter widens to match."""
  size, stretch = x.shape[-1], max(step, 1)
  centers = step * (np.arange(count)[:, None] + 0.5)
  first = np.maximum(centers - radius * stretch + 0.5, 0).astype(int)
  end = np.minimum(centers + radius * stretch + 0.5, size).astype(int)
  taps = first + np.arange(np.max(end - first))
  weights = weight_at(np.abs(taps + 0.5 - centers) / stretch) * (taps < end)
  totals = weights.sum(1, keepdims=True)
  weights /= np.where(totals == 0, 1, totals)
  near = jnp.where(taps < end, x[..., np.minimum(taps, size - 1)], 0)
  return (near * weights.astype(x.dtype)).sum(-1)


def _antialiased(
  image: jax.Array,
  output_size: Sequence[int],
  align_corners: bool,
  scales: Sequence[float | None],
  radius: int,
  weight_at: Any,
) -> jax.Array:
  if not jnp.issubdtype(image.dtype, jnp.floating):
    raise NotImplementedError("antialiasing takes only floats")
  x = _at_least_float32(image)
  for count, scale in zip(output_size[::-1], scales[::-1], strict=True):
    size = x.shape[-1]
    step = 1 / scale if scale and scale > 0 else size / count
    if align_corners:
      step = (size - 1) / max(count - 1, 1) * (count > 1)
    if size != count:
      x = _filtered_rows(x, count, step, radius, weight_at)
    x = x.mT
  return x.astype(image.dtype)


@op(torch.ops.aten._upsample_bilinear2d_aa.default)
def _aten_upsample_bilinear2d_antialiased(
  self: jax.Array,
  output_size: Sequence[int],
  align_corners: bool,
  scales_h: float | None = None,
  scales_w: float | None = None,
) -> jax.Array:
  def triangle(d: Any) -> Any:
    return np.maximum(1 - d, 0)

  scales = scales_h, scales_w
  return _antialiased(self, output_size, align_corners, scales, 1, triangle)


@op(torch.ops.aten._upsample_bicubic2d_aa.default)
def _aten_upsample_bicubic2d_antialiased(
  self: jax.Array,
  output_size: Sequence[int],
  align_corners: bool,
  scales_h: float | None = None,
  scales_w: float | None = None,
) -> jax.Array:
  def catmull_rom(d: Any) -> Any:
    inner, outer = 1 + d * d * (1.5 * d - 2.5), -0.5 * (d - 1) * (d - 2) ** 2
    return np.select([d < 1, d < 2], [inner, outer])

  scales = scales_h, scales_w
  return _antialiased(self, output_size, align_corners, scales, 2, catmull_rom)
