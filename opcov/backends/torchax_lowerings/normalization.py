"""Batch norm that keeps its running statistics, and dropout's gradient."""

from typing import Any

import jax
import torch
from jax import numpy as jnp
from torchax.ops.jaten import op

from opcov.backends.torchax_lowerings.dtypes import _at_least_float32


@op(
  torch.ops.aten.native_batch_norm,
  torch.ops.aten._native_batch_norm_legit.default,
  is_jax_function=False,
  is_view_op=True,
  needs_env=True,
)
def _aten_native_batch_norm(
  input: Any,
  weight: Any,
  bias: Any,
  running_mean: Any,
  running_var: Any,
  training: bool,
  momentum: float,
  eps: float,
  env: Any = None,
) -> Any:
  """It takes tensors and not arrays, since training writes to two of them."""
  x = _at_least_float32(input.jax())
  axes, per_channel = (0, *range(2, x.ndim)), (-1, *[1] * (x.ndim - 2))
  if training:
    mean, var = x.mean(axes), x.var(axes)
    count = x.size // x.shape[1]
    unbiased = var * count / (count - 1)
    for running, new in ((running_mean, mean), (running_var, unbiased)):
      if running is not None:
        moved = (1 - momentum) * running.jax().astype(x.dtype) + momentum * new
        running.copy_(env.j2t_iso(jax.lax.stop_gradient(moved)))
  else:
    mean, var = (each.jax().astype(x.dtype) for each in (running_mean, running_var))
  invstd = jax.lax.rsqrt(var + eps)
  x = (x - mean.reshape(per_channel)) * invstd.reshape(per_channel)
  if weight is not None:
    x *= weight.jax().reshape(per_channel)
  if bias is not None:
    x += bias.jax().reshape(per_channel)
  # The saved statistics have the parameters' dtype, and are empty outside training.
  given = (weight, bias, running_mean, running_var, input)
  dtype = next(each for each in given if each is not None).jax().dtype
  saved = (each[: len(each) * training].astype(dtype) for each in (mean, invstd))
  return env.j2t_iso((x.astype(input.jax().dtype), *saved))


@op(torch.ops.aten.native_dropout_backward.default)
def _aten_native_dropout_backward(
  grad_output: jax.Array, mask: jax.Array, scale: float
) -> jax.Array:
  return jnp.multiply(grad_output, mask) * scale
