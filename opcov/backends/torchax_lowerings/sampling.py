"""Random draws."""

from collections.abc import Sequence
from typing import Any

import jax
import torch
from jax import numpy as jnp
from torchax.ops import mappings
from torchax.ops.jaten import op

from opcov.backends.torchax_lowerings.dtypes import _at_least_float32


def _draws_like(x: jax.Array, distribution: Any, generator: Any, env: Any) -> jax.Array:
  dtype = jnp.promote_types(x.dtype, jnp.float32)
  return distribution(env.get_and_rotate_prng_key(generator), x.shape, dtype)


@op(torch.ops.aten.cauchy_, is_jax_function=False, is_view_op=True, needs_env=True)
def _aten_cauchy_(
  self: Any, median: float = 0, sigma: float = 1, *, generator: Any = None, env: Any
) -> Any:
  median, sigma = env.t2j_iso((median, sigma))
  draws = _draws_like(self.jax(), jax.random.cauchy, generator, env)
  return self.copy_(env.j2t_iso((median + sigma * draws).astype(self.jax().dtype)))


@op(torch.ops.aten.exponential_, is_jax_function=False, is_view_op=True, needs_env=True)
def _aten_exponential_(
  self: Any, lambd: float = 1, *, generator: Any = None, env: Any
) -> Any:
  draws = _draws_like(self.jax(), jax.random.exponential, generator, env)
  return self.copy_(env.j2t_iso((draws / env.t2j_iso(lambd)).astype(self.jax().dtype)))


@op(torch.ops.aten.normal_, is_jax_function=False, is_view_op=True, needs_env=True)
def _aten_normal_(
  self: Any, mean: float = 0, std: float = 1, *, generator: Any = None, env: Any
) -> Any:
  mean, std = env.t2j_iso((mean, std))
  draws = _draws_like(self.jax(), jax.random.normal, generator, env)
  return self.copy_(env.j2t_iso((mean + std * draws).astype(self.jax().dtype)))


@op(torch.ops.aten.normal, needs_env=True)
def _aten_normal(
  mean: jax.typing.ArrayLike,
  std: jax.typing.ArrayLike = 1.0,
  size: Sequence[int] = (),
  *,
  generator: Any = None,
  dtype: torch.dtype | None = None,
  env: Any,
  **placement: Any,
) -> jax.Array:
  arrays = [each for each in (mean, std) if isinstance(each, jax.Array)]
  dtypes = (mappings.t2j_dtype(dtype), *(each.dtype for each in arrays))
  default = mappings.t2j_dtype(torch.get_default_dtype())
  own = next((each for each in dtypes if each is not None), default)
  shape = jnp.broadcast_shapes(tuple(size), *(each.shape for each in arrays))
  draws = _draws_like(jnp.zeros(shape, own), jax.random.normal, generator, env)
  # In PyTorch no gradient flows through a draw.
  return jax.lax.stop_gradient((mean + std * draws).astype(own))


@op(torch.ops.aten.multinomial, needs_env=True)
def _aten_multinomial(
  self: jax.Array,
  num_samples: int,
  replacement: bool = False,
  *,
  generator: Any = None,
  env: Any,
) -> jax.Array:
  """Each row has a key of its own, so that rows with equal odds draw differently."""

  def draw(key: jax.Array, odds: jax.Array) -> jax.Array:
    return jax.random.choice(key, len(odds), (num_samples,), replacement, odds)

  rows = jnp.atleast_2d(_at_least_float32(self))
  keys = jax.random.split(env.get_and_rotate_prng_key(generator), len(rows))
  drawn = jax.vmap(draw)(keys, rows)
  return drawn.reshape(*self.shape[:-1], num_samples).astype(int)


@op(
  torch.ops.aten.rrelu_with_noise.default,
  is_jax_function=False,
  is_view_op=True,
  needs_env=True,
)
def _aten_rrelu_with_noise(
  self: Any,
  noise: Any,
  lower: float = 1 / 8,
  upper: float = 1 / 3,
  training: bool = False,
  generator: Any = None,
  env: Any = None,
) -> Any:
  x = self.jax()
  slopes = (lower + upper) / 2
  if training:
    slopes = lower + (upper - lower) * _draws_like(
      x, jax.random.uniform, generator, env
    )
    noise.copy_(env.j2t_iso(jnp.where(x <= 0, slopes, 1).astype(x.dtype)))
  return env.j2t_iso(jnp.where(x > 0, x, _at_least_float32(x) * slopes).astype(x.dtype))
