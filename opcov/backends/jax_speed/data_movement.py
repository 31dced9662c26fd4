"""The primitives that only copy or choose elements, in NumPy."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from jax.lax import GatherScatterMode
from jax.numpy import finfo

from opcov.backends.jax_speed.graph import NeedsCompiling, Value

Array = np.ndarray
Shape = tuple[int, ...]


def spread(array: Array, axes: Sequence[int], shape: Sequence[int]) -> Array:
    """A view of this shape, in which the array's own axes lie at `axes`."""
    aligned = [1] * len(shape)
    for axis, length in zip(axes, array.shape, strict=True):
        aligned[axis] = length
    return np.broadcast_to(array.transpose(np.argsort(axes)).reshape(aligned), shape)


def _reshape(value: Value, array: Array) -> Array:
    order = value.params.get("dimensions") if value.name == "reshape" else None
    return (array if order is None else array.transpose(order)).reshape(value.aval.shape)


def _slice(value: Value, array: Array) -> Array:
    starts, ends = value.params["start_indices"], value.params["limit_indices"]
    return array[tuple(map(slice, starts, ends, value.params["strides"] or [1] * array.ndim))]


def _window(array: Array, starts: Sequence[Array], lengths: Sequence[int]) -> tuple[slice, ...]:
    """XLA moves a window that would reach outside its array."""
    axes = zip(starts, lengths, array.shape, strict=True)
    firsts = (min(max(int(start), 0), whole - length) for start, length, whole in axes)
    return tuple(slice(first, first + n) for first, n in zip(firsts, lengths, strict=True))


def _dynamic_slice(value: Value, array: Array, *starts: Array) -> Array:
    return array[_window(array, starts, value.aval.shape)]


def _dynamic_update_slice(_: Value, array: Array, update: Array, *starts: Array) -> Array:
    updated = array.copy()
    updated[_window(array, starts, update.shape)] = update
    return updated


def _pad(value: Value, array: Array, fill: Array) -> Array:
    """Padding may be negative, and may lie between the elements too."""
    padded, sources, targets = np.full(value.aval.shape, fill, array.dtype), [], []
    axes = zip(value.params["padding_config"], array.shape, padded.shape, strict=True)
    for (before, _, between), length, padded_length in axes:
        step = between + 1
        first = max(-(before // step), 0)
        end = max(min(length, -((before - padded_length) // step)), first)
        sources.append(slice(first, end))
        targets.append(slice(before + first * step, before + end * step, step))
    padded[tuple(targets)] = array[tuple(sources)]
    return padded


def _split(value: Value, array: Array) -> Array:
    bounds = np.cumsum(value.params["sizes"][:-1], dtype=int)
    return np.split(array, bounds, value.params["axis"])[value.position]


def _iota(value: Value) -> Array:
    axis, shape = value.params["dimension"], value.aval.shape
    return spread(np.arange(shape[axis]).astype(value.aval.dtype), [axis], shape)


def _places(
    whole: Shape,
    indices: Array,
    rank: int,
    lengths: Sequence[int],
    numbers: Sequence[tuple[int, ...]],
) -> tuple[tuple[Array, ...], Array]:
    """Where each element of a gather or a scatter lies in `whole`, and if its window fits there.

    The windows have these `lengths`, and make up an array of this `rank`.
    """
    window_axes, collapsed, indexed, batched, batched_in_indices = numbers
    batch_axes = [axis for axis in range(rank) if axis not in window_axes]

    def along(axes: Sequence[int], items: Array) -> Array:
        return np.expand_dims(items, [axis for axis in range(rank) if axis not in axes])

    places, fits = [along((), np.array(0))] * len(whole), along((), np.array(True))
    for at, axis in enumerate(indexed):
        asked = along(batch_axes, indices[..., at].astype(np.int64))
        places[axis] = asked.clip(0, whole[axis] - lengths[axis])
        fits = fits & (places[axis] == asked)
    for axis, of_indices in zip(batched, batched_in_indices, strict=True):
        places[axis] = along([batch_axes[of_indices]], np.arange(whole[axis]))
    kept = (axis for axis in range(len(whole)) if axis not in (*collapsed, *batched))
    for axis, in_window in zip(kept, window_axes, strict=True):
        places[axis] = places[axis] + along([in_window], np.arange(lengths[axis]))
    return tuple(places), fits


def _gather(value: Value, array: Array, indices: Array) -> Array:
    lengths, numbers = value.params["slice_sizes"], value.params["dimension_numbers"]
    places, fits = _places(array.shape, indices, value.aval.ndim, lengths, numbers)
    found = np.broadcast_to(array[places], value.aval.shape)
    if value.params["mode"] != GatherScatterMode.FILL_OR_DROP:
        return found
    return np.where(fits, found, np.asarray(value.params["fill_value"]).astype(array.dtype))


def _scatter(value: Value, array: Array, indices: Array, updates: Array) -> Array:
    """What becomes of a repeated index, or of one out of bounds, is XLA's choice."""
    numbers = value.params["dimension_numbers"]
    dropped = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    window = (updates.shape[axis] for axis in numbers.update_window_dims)
    lengths = [1 if axis in dropped else next(window) for axis in range(array.ndim)]
    places, fits = _places(array.shape, indices, updates.ndim, lengths, numbers)
    places = tuple(np.broadcast_to(each, updates.shape) for each in places)
    updated, is_written = array.copy(), np.zeros(array.shape, bool)
    updated[places], is_written[places] = updates, True
    if not fits.all() or is_written.sum() != updates.size:
        raise NeedsCompiling
    return updated


def _choose(choose: np.ufunc, value: Value, array: Array) -> Array:
    """Which of two zeros is the larger, and what NaN and subnormals give, is XLA's choice."""
    chosen = np.asarray(choose.reduce(array, tuple(value.params["axes"])))
    if value.is_float and not (abs(chosen) >= finfo(array.dtype).tiny).all():
        raise NeedsCompiling
    return chosen


_MOVES: dict[str, Callable[..., Array]] = {
    **dict.fromkeys(("reshape", "squeeze", "copy", "stop_gradient"), _reshape),
    "broadcast_in_dim": lambda v, x: spread(x, v.params["broadcast_dimensions"], v.aval.shape),
    "transpose": lambda v, x: x.transpose(v.params["permutation"]),
    "rev": lambda v, x: np.flip(x, v.params["dimensions"]),
    "tile": lambda v, x: np.tile(x, v.params["reps"]),
    "concatenate": lambda v, *xs: np.concatenate(xs, v.params["dimension"]),
    "stack": lambda v, *xs: np.stack(xs, v.params["axis"]),
    "unstack": lambda v, x: x.take(v.position, v.params["axis"]),
    "slice": _slice,
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
    "pad": _pad,
    "split": _split,
    "iota": _iota,
    "gather": _gather,
    "scatter": _scatter,
    "reduce_max": partial(_choose, np.maximum),
    "reduce_min": partial(_choose, np.minimum),
    "reduce_and": partial(_choose, np.bitwise_and),
    "reduce_or": partial(_choose, np.bitwise_or),
}


def move_for(value: Value) -> Callable[..., Array] | None:
    """None where XLA does more than that, as when it rounds a count or narrows an index."""
    if value.name == "iota" and not (value.aval.dtype.itemsize >= 4 and value.aval.size <= 1 << 24):
        return None
    if value.name in ("gather", "scatter"):
        array, indices, *_ = value.operands
        if indices.aval.dtype != np.int32 or not array.aval.shape:
            return None
    if value.name.startswith("reduce_") and value.aval.dtype.kind == "c":
        return None
    return _MOVES.get(value.name)
