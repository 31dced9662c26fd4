"""Max pooling of images and volumes."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import torch
from jax import numpy as jnp
from torchax.ops.jaten import op

from opcov.backends.torchax_lowerings.dtypes import _at_least_float32


def _max_of_windows(x: jax.Array, windows: Sequence[Any]) -> Any:
  """The maxima and their flat indices.

  Each of the last axes has an array in `windows`, of shape (..., outputs, window size).
  """
  rank = len(windows)
  flat = 0
  for axis, (window, size) in enumerate(zip(windows, x.shape[-rank:], strict=True)):
    others = [each - 2 * rank for each in range(2 * rank) if each % rank != axis]
    flat = flat * size + jnp.expand_dims(window, others)
  batch, sizes = x.shape[:-rank], jnp.shape(flat)[-2 * rank :]
  outputs, width = sizes[:rank], math.prod(sizes[rank:])
  flat = jnp.broadcast_to(flat, batch + sizes).reshape(*batch, math.prod(sizes))
  rows = x.reshape(*batch, math.prod(x.shape[-rank:]))
  values = jnp.take_along_axis(rows, flat, -1).reshape(*batch, *outputs, width)
  best = jnp.argmax(values, -1, keepdims=True)
  found = (values, flat.reshape(values.shape).astype(int))
  return tuple(jnp.take_along_axis(each, best, -1)[..., 0] for each in found)


@op(torch.ops.aten.adaptive_max_pool2d.default)
@op(torch.ops.aten.adaptive_max_pool3d.default)
def _aten_adaptive_max_pool(self: jax.Array, output_size: Sequence[int]) -> Any:
  windows = []
  for size, count in zip(self.shape[-len(output_size) :], output_size, strict=True):
    steps = np.arange(count)[:, None]
    starts, ends = steps * size // count, -(-(steps + 1) * size // count)
    # A shorter window repeats its last element.
    offsets = np.arange(np.max(ends - starts, initial=1))
    windows.append(np.minimum(starts + offsets, ends - 1))
  return _max_of_windows(self, windows)


@op(torch.ops.aten.fractional_max_pool2d.default)
@op(torch.ops.aten.fractional_max_pool3d.default)
def _aten_fractional_max_pool(
  self: jax.Array,
  kernel_size: Sequence[int],
  output_size: Sequence[int],
  random_samples: jax.Array,
) -> Any:
  if self.dtype.itemsize < 4:
    raise NotImplementedError("half floats cannot place fractional windows")
  rank, windows = len(kernel_size), []
  samples = jax.lax.stop_gradient(random_samples).reshape(*self.shape[:-rank], rank)
  # In two dimensions, the sample for the width comes first.
  order = {2: (1, 0), 3: (0, 1, 2)}[rank]
  for axis, (kernel, count) in enumerate(zip(kernel_size, output_size, strict=True)):
    last, sample = self.shape[axis - rank] - kernel, samples[..., order[axis], None]
    stride = last / max(count - 1, 1)
    starts = jnp.trunc((np.arange(count) + sample) * stride) - jnp.trunc(
      sample * stride
    )
    starts = starts.astype(int).at[..., -1].set(last)
    windows.append(starts[..., None] + np.arange(kernel))
  return _max_of_windows(self, windows)


@op(torch.ops.aten.max_pool2d_with_indices_backward)
def max_pool2d_with_indices_backward_custom(
  grad_output: jax.Array,
  self: jax.Array,
  kernel_size: Sequence[int],
  stride: Sequence[int],
  padding: Sequence[int],
  dilation: Sequence[int],
  ceil_mode: bool,
  indices: jax.Array,
) -> jax.Array:
  planes, area = math.prod(self.shape[:-2]), math.prod(self.shape[-2:])
  offsets = area * jnp.arange(planes).reshape(*self.shape[:-2], 1, 1)
  gradient = _at_least_float32(grad_output)
  total = jnp.zeros(self.size, gradient.dtype).at[indices + offsets].add(gradient)
  return total.reshape(self.shape).astype(self.dtype)
