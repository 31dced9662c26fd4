"""Reading and writing by index, with PyTorch's rules where they are not NumPy's."""

from typing import Any

import jax
import numpy as np
import torch
import torch.utils._pytree as pytree
from jax import numpy as jnp
from torchax.ops.jaten import op
from torchax.ops.jtorch import register_function
from torchax.tensor import OperatorNotFound, Tensor
from torchax.view import NarrowInfo, View

from opcov.backends.jax_registering import method_of


def _index_array(tensor: Any) -> Any:
  """A tensor on the CPU stays a constant, so that it can be a mask under `jax.jit`."""
  array = tensor.jax() if hasattr(tensor, "jax") else tensor.numpy()
  # PyTorch takes bytes as a mask too.
  return array.astype(bool) if array.dtype.itemsize == 1 else array


def _index_part(part: Any) -> Any:
  if isinstance(part, slice):
    bounds = [part.start, part.stop, part.step]
    return slice(*pytree.tree_map_only(torch.Tensor, int, bounds))
  part = pytree.tree_map_only(torch.Tensor, _index_array, part)
  if isinstance(part, (list, tuple, range)):
    # NumPy would make floats of an empty list.
    return np.asarray(part or np.zeros(0, int))
  return part


def _index_parts(index: Any) -> tuple[Any, ...]:
  """PyTorch reads a short list as a tuple, unless it holds only numbers."""
  is_short = isinstance(index, list) and len(index) < 32
  is_tuple = is_short and not all(map(np.isscalar, index))
  parts = index if is_tuple or isinstance(index, tuple) else [index]
  return tuple(map(_index_part, parts))


def _is_integer_index(part: Any) -> bool:
  is_number = np.isscalar(part) or getattr(part, "ndim", None) == 0
  return is_number and jnp.result_type(part) != jnp.bool_


def _is_mask_index(part: Any) -> bool:
  return isinstance(part, (jax.Array, np.ndarray)) and part.dtype == bool


def _integers_applied(tensor: Any, parts: tuple[Any, ...]) -> tuple[Any, Any]:
  """PyTorch applies integers first. NumPy would broadcast them with index arrays."""
  rest = tuple(part for part in parts if not _is_integer_index(part))
  if len(rest) == len(parts) or not any(getattr(p, "ndim", 0) for p in rest):
    return tensor, parts
  first: list[Any] = []
  for part in parts:
    if part is Ellipsis or _is_integer_index(part):
      first.append(part)
    elif not (part is None or isinstance(part, bool)):
      first += [slice(None)] * max(1, _is_mask_index(part) and part.ndim)
  return View(tensor, NarrowInfo(tuple(first)), tensor._env), rest


def _put_by_mask(array: jax.Array, mask: jax.Array, values: jax.Array) -> jax.Array:
  """`array[mask] = values`, with no shape that depends on the mask."""
  row = array.shape[mask.ndim :]
  if values.ndim > len(row):
    # The row of zeros is for a mask that selects nothing.
    rows = jnp.pad(values, [(1, 0)] + [(0, 0)] * len(row))
    values = rows[jnp.cumsum(mask).reshape(mask.shape)]
  return jnp.where(mask.reshape(mask.shape + (1,) * len(row)), values, array)


@register_function(torch.Tensor.__getitem__, is_jax_function=False, is_view_op=True)
def getitem(self: Any, index: Any) -> Any:
  parts = _index_parts(index)
  if not any(isinstance(part, (jax.Array, np.ndarray)) for part in parts):
    return View(self, NarrowInfo(parts), self._env)
  self, parts = _integers_applied(self, parts)
  return self._env.j2t_iso(self.jax()[parts])


@register_function(
  torch.Tensor.__setitem__, is_jax_function=False, is_view_op=True, needs_env=True
)
def setitem(self: Any, index: Any, value: Any, env: Any) -> None:
  if not hasattr(self, "jax"):
    raise OperatorNotFound("a tensor on the CPU is PyTorch's to write to")
  self, parts = _integers_applied(self, _index_parts(index))
  array = self.jax()
  values = jnp.asarray(env.t2j_iso(env.to_xla(env.v2t_iso(value)))).astype(array.dtype)
  # PyTorch drops the leading axes of size one.
  leading = int(np.cumprod(np.equal(values.shape, 1)).sum())
  values = values.reshape(values.shape[leading:])
  if len(parts) == 1 and _is_mask_index(parts[0]):
    array = _put_by_mask(array, parts[0], values)
  else:
    array = array.at[parts].set(values)
  if isinstance(self, View):
    self.update(array)
  else:
    self._elem = array


@method_of(Tensor, View)
def __setitem__(self: Any, index: Any, value: Any) -> None:
  self._env.dispatch(torch.Tensor.__setitem__, (), (self, index, value), {})


@method_of(View)
def tolist(self: Any) -> Any:
  return self.jax().tolist()


@op(torch.ops.aten.copy_, is_jax_function=False, is_view_op=True, needs_env=True)
def _aten_copy(self: Any, src: Any, non_blocking: bool = False, env: Any = None) -> Any:
  if not hasattr(self, "jax"):
    # The destination is on the CPU.
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
      return self.copy_(env.j2t_copy(src.jax()))
  target = self.jax()
  values = env.to_xla(env.v2t_iso(src)).jax().astype(target.dtype)
  # In-place ops such as `unsqueeze_` come here too, with values of a new shape.
  if values.ndim < target.ndim or values.size != target.size:
    values = jnp.broadcast_to(values, jnp.broadcast_shapes(values.shape, target.shape))
  if isinstance(self, View):
    self.update(values)
  else:
    self._elem = values
  return self


@register_function(torch.take_along_dim)
@register_function(torch.Tensor.take_along_dim)
def take_along_dim(
  input: jax.Array, indices: jax.Array, dim: int | None = None
) -> jax.Array:
  """PyTorch's own refuses the 32-bit indices that JAX narrows 64-bit ones to."""
  if dim is None:
    return input.ravel()[indices.ravel()]
  return jnp.take_along_axis(input, indices, dim)


@op(torch.ops.aten.nonzero)
def _aten_nonzero(self: jax.Array) -> jax.Array:
  return jnp.argwhere(self)


@op(torch.ops.aten.index_reduce.default)
def _aten_index_reduce(
  self: jax.Array,
  dim: int,
  index: jax.Array,
  source: jax.Array,
  reduce: str,
  *,
  include_self: bool = True,
) -> jax.Array:
  if self.dtype == bool:
    raise NotImplementedError("index_reduce does not take booleans")
  rows, source = (jnp.moveaxis(jnp.atleast_1d(x), dim, 0) for x in (self, source))
  index = index.ravel()
  counts = jnp.zeros(len(rows), int).at[index].add(1)
  counts = counts.reshape(-1, *[1] * (rows.ndim - 1))
  is_kept = include_self | (counts == 0)
  if reduce == "mean":
    is_inexact = jnp.issubdtype(rows.dtype, jnp.inexact)
    wide = jnp.promote_types(rows.dtype, jnp.float32) if is_inexact else rows.dtype
    total = jnp.where(is_kept, rows, 0).astype(wide).at[index].add(source.astype(wide))
    divide = jnp.divide if is_inexact else jnp.floor_divide
    rows = divide(total, (counts + is_kept).astype(wide))
  elif reduce == "prod":
    rows = jnp.where(is_kept, rows, 1).at[index].multiply(source)
  else:
    segments = {"amax": jax.ops.segment_max, "amin": jax.ops.segment_min}[reduce]
    # What is not kept goes to a segment past the end, which is dropped.
    own = jnp.where(is_kept.ravel(), jnp.arange(len(rows)), len(rows))
    values, places = jnp.concatenate([rows, source]), jnp.concatenate([own, index])
    rows = segments(values, places, len(rows))
  return jnp.moveaxis(rows, 0, dim).reshape(self.shape).astype(self.dtype)


@op(torch.ops.aten.repeat_interleave.Tensor)
def _aten_repeat_interleave(
  repeats: jax.Array, *, output_size: int | None = None
) -> jax.Array:
  positions = jnp.arange(len(repeats), dtype=repeats.dtype)
  return jnp.repeat(positions, repeats, total_repeat_length=output_size)
