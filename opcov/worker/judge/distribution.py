"""Judging a random op by many draws from the backend and from the CPU.

Each draw is reduced to a few bounded statistics of where its elements rank among a separate pool
of CPU draws. Draws are independent of each other even where their elements are not, so a t-test
on those statistics holds for dropout, permutations and per-element parameters alike.
"""

from collections.abc import Callable

import torch

from opcov.worker.judge import rules
from opcov.worker.judge.reference import Reference, Values
from opcov.worker.judge.tolerance import as_real, rounding_step
from opcov.worker.trial import is_inexact

_VALUES_WANTED = 20_000
_DRAWS = (32, 600)
# Enough to show a seed that a converter has built into its program.
_FIRST = 8
_WINDOW = 4096
_RANKS = (0.02, 0.1, 0.3, 0.5, 0.7, 0.9, 0.98)
# With at least 32 draws, a right op exceeds this about once in a million statistics.
_STANDARD_ERRORS = 6
_NEGLIGIBLE = 0.002
# Values this close count as one. Dropout inside attention draws from a few rounded outcomes.
_STEP, _LONG_STEP = 1e-6, 1e-4


def distribution_problem(
    reference: Reference, draw: Callable[[int], Values], is_slow: bool = False
) -> str | None:
    """How the backend's draws differ from the CPU's, if they do. A slow one makes the fewest."""
    size = max((value.numel() for value in reference.expected.values()), default=0)
    if size == 0:
        return None
    count = min(max(_VALUES_WANTED // size, _DRAWS[0]), _DRAWS[not is_slow])
    first, own = _collect(draw, range(_FIRST)), _collect(reference.draw, range(_FIRST))
    for name in (name for name in first if first[name].numel()):
        if [len(each[name].unique(dim=0)) for each in (first, own)] == [1, _FIRST]:
            return f"{name}: {_FIRST} draws are all the same, and on the CPU they all differ"
    rest = _collect(draw, range(_FIRST, count))
    observed = {name: torch.cat((first[name], rest[name])) for name in first}
    pool = _collect(reference.draw, range(count, 2 * count))
    control = _collect(reference.draw, range(2 * count, 3 * count))
    names = {dispatch.family for dispatch in reference.dispatches}
    is_long = names & rules.SUMS or any("attention" in name for name in names)
    least = _LONG_STEP if is_long or reference.trial.call.vjp else _STEP
    for name, wanted in reference.expected.items():
        if wanted.numel() == 0:
            continue
        if control[name].isfinite().all() and not observed[name].isfinite().all():
            return f"{name}: the draws hold NaN or infinity"
        step = max(rounding_step(wanted.dtype), least) if is_inexact(wanted) else 0
        theirs, ours = (_statistics(s[name], pool[name], step) for s in (observed, control))
        for what, values in ours.items():
            gap = abs(float(theirs[what].mean() - values.mean()))
            noise = float(((theirs[what].var() + values.var()) / count).sqrt())
            if gap > _STANDARD_ERRORS * noise + _NEGLIGIBLE:
                return (
                    f"{name}: over {count} draws, {what} is {float(theirs[what].mean()):.3f} "
                    f"against {float(values.mean()):.3f} on the CPU"
                )
    return None


def _collect(draw: Callable[[int], Values], seeds: range) -> Values:
    draws = [
        {name: _window(as_real(value)) for name, value in draw(seed).items()} for seed in seeds
    ]
    return {name: torch.stack([values[name] for values in draws]) for name in draws[0]}


def _window(values: torch.Tensor) -> torch.Tensor:
    """A corner of the tensor that keeps every axis."""
    while values.numel() > _WINDOW:
        axis = max(range(values.dim()), key=values.size)
        values = values.narrow(axis, 0, (values.shape[axis] + 1) // 2)
    return torch.atleast_1d(values).clone()


def _statistics(draws: torch.Tensor, pool: torch.Tensor, step: float) -> Values:
    """One number a draw for each statistic."""
    ordered = pool.nan_to_num().flatten(1).T.sort().values.contiguous()
    columns = draws.nan_to_num().flatten(1).T.contiguous()
    rounding = 8 * step * (columns.abs() + ordered.abs().median())
    if step >= _LONG_STEP:
        rounding += 8 * _STEP * ordered.abs().max()
    below = torch.searchsorted(ordered, columns - rounding)
    up_to = torch.searchsorted(ordered, columns + rounding, right=True)
    ranks = ((below + up_to) / (2 * len(pool))).T.reshape(draws.shape)
    centred = ranks - 0.5

    found = {f"the share under the CPU's {rank:.0%} quantile": ranks < rank for rank in _RANKS}
    found["the mean rank"] = ranks
    found["the spread of ranks"] = 12 * centred * centred
    found["the share of values that the CPU also draws"] = (up_to > below).T
    found["the correlation with the previous draw"] = 12 * centred * centred.roll(1, 0)
    for axis in range(1, draws.dim()):
        if draws.shape[axis] > 1:
            found[f"the correlation along axis {axis - 1}"] = 12 * centred * centred.roll(1, axis)
    if step == 0 and draws.shape[-1] > 1:
        found["the share of repeats in a row"] = draws.sort().values.diff() == 0
    return {what: values.double().reshape(len(draws), -1).mean(1) for what, values in found.items()}
