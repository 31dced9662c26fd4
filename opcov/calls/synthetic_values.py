"""Made-up values that can take the place of a user's tensor in a file that others will read.

A stand-in is drawn from a rough description of the tensor, and from nothing else: its range to
three bits, how many distinct values it has, how often special ones such as 0 and NaN occur in its
rows, and whether it is sorted, symmetric or triangular. Those decide which faults a call meets.
"""

import math
from collections.abc import Callable, Mapping

import numpy as np
import numpy.typing as npt
import torch

from opcov.calls import input_values

Array = npt.NDArray[np.float64]
# Values that say nothing about the user, each with what the stand-in has in its place.
Landmarks = Mapping[float, float]
_BITS = 3
# -100 is the label that PyTorch's losses ignore.
_ALWAYS_PUBLIC = (0.0, 1.0, -1.0, -100.0, math.inf, -math.inf)
_MASK_FROM = -1e9
_LARGEST_INTEGER = 2.0**63 - 1024


def rough(values: npt.ArrayLike) -> Array:
    """Rounded towards zero, to three significant bits."""
    mantissas, exponents = np.frexp(np.asarray(values, np.float64))
    return np.ldexp(np.trunc(mantissas * 2**_BITS), exponents - _BITS)


def rough_quantiles(quantiles: Array) -> Array:
    """A narrow range far from zero stays narrow, since that is what makes sums cancel."""
    nearest, farthest = sorted((quantiles[0], quantiles[-1]), key=abs)
    offset = nearest if abs(farthest - nearest) < abs(farthest) / 2 else 0
    return rough(offset) + rough(quantiles - offset)


def is_public(value: float) -> bool:
    return value in _ALWAYS_PUBLIC or math.isnan(value) or value <= _MASK_FROM


def stand_in(
    tensor: torch.Tensor, random: np.random.Generator, landmarks: Landmarks | None = None
) -> torch.Tensor:
    if tensor.numel() == 0:
        return tensor
    if tensor.is_complex():
        parts = [stand_in(part, random, landmarks) for part in (tensor.real, tensor.imag)]
        return torch.view_as_complex(torch.stack(parts, -1))
    values = np.atleast_1d(tensor.detach().double().numpy())
    if not tensor.is_floating_point():
        values = values.clip(-_LARGEST_INTEGER, _LARGEST_INTEGER)
    made = _drawn(values, random, landmarks or {}, tensor.is_floating_point())
    if values.shape[-1] > 1:
        if (values[..., 1:] >= values[..., :-1]).all():
            made = np.sort(made)
        elif (values[..., 1:] <= values[..., :-1]).all():
            made = -np.sort(-made)
    return torch.from_numpy(made.copy()).to(tensor.dtype).view(tensor.shape)


def _drawn(
    values: Array, random: np.random.Generator, landmarks: Landmarks, is_float: bool
) -> Array:
    is_kept = np.isin(values, [*_ALWAYS_PUBLIC, *landmarks]) | np.isnan(values)
    is_kept |= is_float & (values <= _MASK_FROM)
    kept = values.copy()
    for old, new in landmarks.items():
        kept[values == old] = new
    ordinary = values[~is_kept]
    pool = _pool(ordinary, random, is_float) if ordinary.size else ordinary
    # Indices that do not repeat along an axis, as those of a scatter, must not begin to.
    for axis in () if is_float or not ordinary.size else reversed(range(values.ndim)):
        length, choices = values.shape[axis], np.union1d(pool, kept[is_kept])
        if 1 < length <= len(choices) and np.diff(np.sort(values, axis), axis=axis).all():
            lanes = np.moveaxis(values, axis, -1).shape
            picks = [random.choice(choices, length, False) for _ in range(values.size // length)]
            return np.moveaxis(np.reshape(picks, lanes), -1, axis)
    # Sorting forgets where each special value stood. How many each row has is all that is left.
    rows = np.sort(np.where(is_kept, kept, 0.5).reshape(-1, values.shape[-1]))
    rows = random.permuted(random.permutation(rows[np.lexsort(rows.T)]), axis=1)
    free = rows == 0.5
    extra = random.choice(pool, max(free.sum() - pool.size, 0)) if pool.size else pool
    if pool.size:
        rows[free] = random.permutation(np.concatenate((pool, extra)))
    return rows.reshape(values.shape)


def _pool(values: Array, random: np.random.Generator, is_float: bool) -> Array:
    """As many distinct values as these have, of their signs and no larger."""
    count, low, high = np.unique(values).size, values.min(), values.max()
    if is_float and (values != values.round()).any():
        levels = input_values.LEVELS if values.size > input_values.SMALL else (0, 1)
        quantiles = rough_quantiles(np.quantile(values, levels))
        return np.interp([*(1, 0)[:count], *random.random(max(count - 2, 0))], levels, quantiles)
    if high < 0:
        return -_pool(-values, random, is_float)
    top, bottom = int(rough(high)), int(rough(low))
    if low > 0 and top - bottom < 2 * count:
        bottom = min(2, bottom)
    top = max(top, bottom + count - 1)
    others = random.choice(min(max(top - bottom, 1), 1 << 62), count - 1, False)
    return np.array([top, *(bottom + int(each) for each in others)], np.float64)


def lengths_stand_in(lengths: torch.Tensor) -> torch.Tensor:
    """Lengths with the same total and the same longest, both of which the shapes give away."""
    longest, count = lengths.max().reshape(1), lengths.numel() - 1
    rest = (lengths.sum() - longest + torch.arange(count).flip(0)) // max(count, 1)
    return torch.cat((longest, rest)).to(lengths.dtype).view(lengths.shape)


def boxes_stand_in(boxes: torch.Tensor, random: np.random.Generator) -> torch.Tensor:
    """Rows that end in the corners of a box, after an optional index of their image."""
    corners = stand_in(boxes[..., -4:], random).unflatten(-1, (2, 2)).sort(-2).values.flatten(-2)
    return torch.cat((stand_in(boxes[..., :-4], random), corners), -1)


def matrix_stand_in(matrices: torch.Tensor, random: np.random.Generator) -> torch.Tensor:
    """Of the same form, rank and rough condition, so that a factorisation fares alike."""
    wide = matrices.to(torch.complex128 if matrices.is_complex() else torch.float64)
    step = torch.finfo(matrices.dtype).eps

    def spectrum(values: torch.Tensor) -> torch.Tensor:
        # As `matrix_rank` counts them.
        is_zero = values.abs() <= step * max(wide.shape[-2:]) * values.abs().amax(-1, keepdim=True)
        return stand_in(values.masked_fill(is_zero, 0), random).unsqueeze(-2)

    def basis(length: int) -> torch.Tensor:
        shape = (*wide.shape[:-2], length, min(wide.shape[-2:]), 1 + wide.is_complex())
        drawn = torch.from_numpy(random.normal(size=shape))
        return torch.linalg.qr(torch.view_as_complex(drawn) if shape[-1] > 1 else drawn[..., 0]).Q

    triangles: tuple[Callable[..., torch.Tensor], ...] = (torch.tril, torch.triu)
    rows, columns = wide.shape[-2:]
    if triangle := next((cut for cut in triangles if torch.equal(cut(wide), wide)), None):
        made = triangle(stand_in(wide, random))
        made.diagonal(0, -2, -1).copy_(stand_in(wide.diagonal(0, -2, -1), random))
    elif rows == columns and torch.allclose(wide, wide.mH, 0, 8 * step * float(wide.abs().max())):
        vectors = basis(rows)
        made = (vectors * spectrum(torch.linalg.eigvalsh(wide))) @ vectors.mH
        made = (made + made.mH) / 2
    else:
        made = (basis(rows) * spectrum(torch.linalg.svdvals(wide))) @ basis(columns).mH
    return made.to(matrices.dtype)
