"""PyTorch's rules for the dtype in which an op computes."""

import jax
import torch
from jax import numpy as jnp
from torchax.ops import mappings


def _as_inexact(x: jax.typing.ArrayLike) -> jax.Array:
  """Integers and booleans become the default float, as they do for `torch.sin`."""
  x = jnp.asarray(x)
  if jnp.issubdtype(x.dtype, jnp.inexact):
    return x
  return x.astype(mappings.t2j_dtype(torch.get_default_dtype()))


def _at_least_float32(x: jax.Array) -> jax.Array:
  return x.astype(jnp.promote_types(x.dtype, jnp.float32))
