"""Padding, where a negative width cuts the tensor."""

from collections.abc import Sequence

import jax
import torch
from jax import numpy as jnp
from torchax.ops.jaten import op


@op(torch.ops.aten.pad)
def _aten_pad(
  self: jax.Array,
  pad: Sequence[int],
  mode: str = "constant",
  value: float | None = None,
) -> jax.Array:
  given = list(zip(pad[::2], pad[1::2], strict=True))
  widths = [(0, 0)] * (self.ndim - len(given)) + given[::-1]
  if mode == "constant":
    filling = jnp.array(value or 0, self.dtype)
    return jax.lax.pad(self, filling, [(low, high, 0) for low, high in widths])
  modes = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}
  return jnp.pad(self, widths, modes[mode])
