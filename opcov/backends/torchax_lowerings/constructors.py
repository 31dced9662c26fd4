"""Tensors from Python and NumPy data."""

from typing import Any

import jax
import torch
from jax import numpy as jnp
from torchax.ops import mappings, op_base
from torchax.ops.jtorch import register_function


@register_function(torch.tensor)
@op_base.convert_dtype(use_default_dtype=False)
def _tensor(data: Any, *, dtype: Any = None, **kwargs: Any) -> jax.Array:
  """Without a dtype, every element has a say in it: `[1, 2.5]` is of floats."""
  default = mappings.t2j_dtype(torch.get_default_dtype())
  of_python = {bool: bool, int: int, float: default, complex: jnp.complex64}
  kinds = {
    of_python.get(type(leaf)) or jnp.asarray(leaf).dtype
    for leaf in jax.tree_util.tree_leaves(data)
  }
  return jnp.array(data, dtype or jnp.result_type(*kinds or [default]))


@register_function(torch.Tensor.new_tensor, is_jax_function=False, needs_env=True)
def _new_tensor(self: Any, data: Any, *, env: Any, **options: Any) -> Any:
  """PyTorch's own asks C++ for the device, and is told that it is `meta`."""
  given = {name: value for name, value in options.items() if value is not None}
  like_self = {"dtype": self.dtype, "device": self.device}
  return env.dispatch(torch.tensor, (), (data,), like_self | given)
