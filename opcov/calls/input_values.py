"""Recipes for input values: exact where structure matters, a sketch and a seed elsewhere."""

import base64
import math
import zlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from opcov.calls.arguments import Unsupported, constant, short_name
from opcov.records.cases import TensorSpec

SMALL = 128
# Limits on compressed size, in bytes.
_MASK_LIMIT = 32 << 10
INDEX_LIMIT = 4 << 20
# Dense in the tails, so that one outlier does not stretch the whole distribution.
LEVELS = (0, 0.001, 0.01, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99, 0.999, 1)
_TABLE_STEPS = 1000
_SAMPLE = 4096
# What is made on the way to so many values stays in the processor's cache.
_CHUNK = 1 << 15


def layout_of(tensor: torch.Tensor, *, host: bool, requires_grad: bool) -> TensorSpec:
    """A spec without values."""
    permuted = is_dense(tensor) and not tensor.is_contiguous()
    strides = tuple(tensor.stride()) if permuted else None
    return TensorSpec(tuple(tensor.shape), short_name(tensor.dtype), strides, host, requires_grad)


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether the elements fill one block of memory, in any order."""
    if tensor.is_contiguous():
        return True
    order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    return tensor.permute(order).is_contiguous()


def with_values(
    spec: TensorSpec, tensor: torch.Tensor, exact_up_to: int = SMALL, index_limit: int = INDEX_LIMIT
) -> TensorSpec:
    """Add the recipe for `tensor`, keeping it exactly if it has at most so many elements."""
    tensor = tensor.detach().resolve_conj().resolve_neg()
    if tensor.numel() <= exact_up_to:
        return _exact(spec, tensor)
    flat = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).reshape(-1)
    picks = np.random.default_rng(0).integers(len(flat), size=_SAMPLE)
    sample = flat[torch.from_numpy(picks)].double()
    is_index = not flat.is_floating_point() and tensor.dtype not in (torch.uint8, torch.int8)
    if is_index or not flat.is_floating_point() or len(sample.nan_to_num().unique()) <= 16:
        exact = _exact(spec, tensor)
        if len(exact.data or "") <= (index_limit if is_index else _MASK_LIMIT):
            return exact
    return _sketch(spec, tensor, flat, sample)


def _exact(spec: TensorSpec, tensor: torch.Tensor) -> TensorSpec:
    # Masks repeat over batches and heads: keep one copy.
    for axis in range(tensor.dim()):
        if tensor.shape[axis] > 1 and tensor.numel() > SMALL:
            first = tensor.narrow(axis, 0, 1)
            if torch.equal(tensor, first.expand_as(tensor)):
                tensor = first
    return replace(spec, data=_pack(tensor), data_shape=tuple(tensor.shape))


def _sketch(
    spec: TensorSpec, tensor: torch.Tensor, flat: torch.Tensor, sample: torch.Tensor
) -> TensorSpec:
    flat = flat.float() if flat.element_size() == 1 else flat
    low, high = (float(end) for end in flat.aminmax())
    # Adding a mask to scores leaves values of this size, whose positions must survive.
    masked = min(1e9, torch.finfo(tensor.dtype).max / 2) if tensor.is_floating_point() else math.inf
    if not -masked < low <= high < math.inf:
        flat = flat.float() if flat.element_size() < 4 else flat
        special = ~flat.isfinite() | (flat <= -masked)
        if tensor.is_floating_point():
            overlay = _exact(spec, tensor.masked_fill(~special.view(tensor.shape), 0))
            if len(overlay.data or "") <= INDEX_LIMIT // 16:
                spec = overlay
            else:
                special = ~flat.isfinite()
        flat = flat[~special] if not special.all() else flat.new_zeros(1)
        low, high = (float(end) for end in flat.aminmax())
        sample = flat[:: max(1, len(flat) // _SAMPLE)].double()
    quantiles = sample.quantile(torch.tensor(LEVELS, dtype=torch.float64), interpolation="nearest")
    quantiles[0], quantiles[-1] = low, high
    sketch = _pack(quantiles.to(_sketch_dtype(tensor.dtype)))
    whole = bool((sample == sample.round()).all())
    return replace(spec, sketch=sketch, seed=zlib.crc32(sample.numpy().tobytes()), whole=whole)


def _sketch_dtype(dtype: torch.dtype) -> torch.dtype:
    wide = dtype in (torch.float64, torch.complex128, torch.int64, torch.int32)
    return torch.float64 if wide else torch.float32


def build(spec: TensorSpec) -> torch.Tensor:
    """The tensor that a spec describes. The same spec always gives the same values."""
    dtype = constant("dtype", spec.dtype)
    stored = None if spec.data is None else _unpack(spec.data, spec.data_shape, dtype)
    if spec.sketch is not None:
        values = _draw(spec, spec.sketch, dtype)
        if stored is not None:
            values = torch.where(stored != 0, stored, values)
    elif stored is not None:
        values = stored.expand(spec.shape).clone(memory_format=torch.contiguous_format)
    else:
        raise Unsupported("a tensor has no recipe for its values")
    if spec.strides is None:
        return values
    if not is_dense(torch.empty_strided(spec.shape, spec.strides, device="meta")):
        raise Unsupported("a tensor's strides do not fit its shape")
    return torch.empty_strided(spec.shape, spec.strides, dtype=dtype).copy_(values)


def cut(spec: TensorSpec, shape: tuple[int, ...]) -> TensorSpec:
    """The spec of a smaller tensor with the same layout and the same kind of values."""
    if spec.data is not None:
        stored = _unpack(spec.data, spec.data_shape, constant("dtype", spec.dtype))
        stored = stored[tuple(map(slice, shape))]
        spec = replace(spec, data=_pack(stored), data_shape=tuple(stored.shape))
    strides = spec.strides
    if strides is not None:
        order = sorted(range(len(shape)), key=strides.__getitem__, reverse=True)
        strides = torch.empty_permuted(shape, order, device="meta").stride()
    return replace(spec, shape=shape, strides=strides)


def with_changed_values(
    spec: TensorSpec,
    exact: Callable[[torch.Tensor], torch.Tensor],
    quantiles: Callable[[Any], Any],
) -> TensorSpec:
    """The spec with one function applied to its exact values, and one to its sketch."""
    dtype = constant("dtype", spec.dtype)
    if spec.data is not None:
        spec = replace(spec, data=_pack(exact(_unpack(spec.data, spec.data_shape, dtype))))
    if spec.sketch is not None:
        old = _unpack(spec.sketch, (len(LEVELS),), _sketch_dtype(dtype))
        new = torch.from_numpy(quantiles(old.double().numpy()))
        spec = replace(spec, sketch=_pack(new.to(old.dtype)))
    return spec


def _draw(spec: TensorSpec, sketch: str, dtype: torch.dtype) -> torch.Tensor:
    quantiles = _unpack(sketch, (len(LEVELS),), _sketch_dtype(dtype)).numpy()
    grid = np.arange(_TABLE_STEPS + 2) / _TABLE_STEPS
    table = np.interp(grid, LEVELS, quantiles).astype(quantiles.dtype)
    slopes = np.diff(table)
    # NumPy's stream, unlike torch's, is the same under every backend's torch version.
    generator = np.random.default_rng(spec.seed)
    drawn = np.empty(math.prod(spec.shape) * (2 if dtype.is_complex else 1), quantiles.dtype)
    for start in range(0, len(drawn), _CHUNK):
        part = drawn[start : start + _CHUNK]
        generator.random(dtype=part.dtype, out=part)
        part *= _TABLE_STEPS
        floor = np.floor(part)
        below = floor.astype(np.intp)
        part -= floor
        part *= slopes.take(below, mode="wrap")
        part += table.take(below, mode="wrap")
    drawn[generator.integers(len(drawn), size=2)] = quantiles[[0, -1]]
    values = torch.from_numpy(drawn).clamp_(float(quantiles[0]), float(quantiles[-1]))
    if spec.whole:
        values = values.round()
    if dtype.is_complex:
        values = torch.view_as_complex(values.view(-1, 2)).clone()
    return values.to(dtype).view(spec.shape)


def _pack(tensor: torch.Tensor) -> str:
    flat = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor).view(-1)
    raw = flat.view(torch.uint8).numpy().tobytes() if len(flat) else b""
    return base64.b64encode(zlib.compress(raw)).decode()


def _unpack(text: str, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    size = math.prod(shape) * dtype.itemsize
    raw = zlib.decompressobj().decompress(base64.b64decode(text), size + 1)
    if len(raw) != size:
        raise Unsupported("a tensor's stored values do not fit its shape")
    if size == 0:
        return torch.empty(shape, dtype=dtype)
    return torch.frombuffer(bytearray(raw), dtype=dtype).clone().view(shape)
