"""A call with long axes, high ranks and long lists, as real models have and samples lack."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from opcov.calls import python_source
from opcov.calls.arguments import tensors_in
from opcov.calls.execute import invoke
from opcov.records.cases import Call
from opcov.records.op_groups import LINEAR_ALGEBRA
from opcov.worker.fatal_inputs import is_fatal
from opcov.worker.trial import Trial
from opcov.worker.vary import trial_edits

Axes = list[tuple[int, int]]
Named = Iterator[tuple[str, Trial]]
# The length at which a program's growth is measured, and the axes that are tried.
MEASURED, _AXES = 256, 4
# Of axes that have one length, so many are tried alone.
_TIED = 4
# Beyond the largest vocabularies, long contexts, usual ones and short ones.
_LENGTHS = (2**18 + 3, 2**15 + 3, 2**12 + 3, 2**10 + 3)
# The most elements in a call's inputs or outputs, and on the way between them: as a rule, and to
# get beyond a number that the code names.
_USUAL, _UTMOST = (5 << 18, 17 << 20), (17 << 20, 70 << 20)
_SMALL = (1 << 17, 1 << 22)
_RANKS, _HIGHEST_RANK = (5, 6, 8), 16
_LISTS, _LONGEST_LIST = (9, 70), 1100


def lengths(trial: Trial) -> Named:
    """For each of some axes, the call with it long, and four times as long."""
    groups, is_found = list(trial_edits.axis_groups(trial))[:_AXES], False
    for axes in groups:
        for length in (MEASURED, MEASURED // 4):
            short, long = (resized(trial, axes, n, _SMALL) for n in (length // 4, length))
            if short and long and not _comes_to_overflow(trial, long):
                yield _size_in(axes, length // 4), short
                yield _size_in(axes, length), long
                is_found = True
                break
    # One axis may have to be the product of others.
    for pair in () if is_found else itertools.combinations(groups, 2):
        factor = MEASURED // 4 // max(_length(trial, pair[0]), 1)
        short, long = (
            _scaled(trial, pair, n) if factor > 1 else None for n in (factor, 4 * factor)
        )
        if short and long:
            yield from ((_size_in(pair[0], _length(each, pair[0])), each) for each in (short, long))
            return


def _scaled(trial: Trial, groups: Sequence[Axes], factor: int) -> Trial | None:
    wanted = {pair: factor * _length(trial, axes) for axes in groups for pair in axes}
    if not _has_room(trial, wanted, _SMALL):
        return None
    longer = trial
    for axes in groups:
        longer = trial_edits.resized(longer, axes, wanted[axes[0]])
    longer = _without_repeats(trial, longer)
    return longer if _is_valid(longer, _SMALL) else None


def _has_room(trial: Trial, wanted: Mapping[tuple[int, int], int], most: tuple[int, int]) -> bool:
    """Whether its tensors would be small enough to make with these lengths of some axes."""
    return all(
        math.prod(wanted.get((slot, at), n) for at, n in enumerate(tensor.shape)) <= most[0]
        for slot, tensor in trial.tensors.items()
    )


def sizes(trial: Trial, numbers: Sequence[float], longest: int) -> Named:
    """Its longest axis at a real model's size, and to either side of the numbers."""
    axes = next(trial_edits.axis_groups(trial))
    for length in (n for n in _LENGTHS if n <= longest):
        if found := _alone(trial, axes, length, _USUAL):
            yield _size_in(axes, length), found
            break
    tied = sum(slot == axes[0][0] for slot, _ in axes)
    others = max(trial.tensors[axes[0][0]].numel() // _length(trial, axes) ** tied, 1)
    for number in (n for n in _whole(numbers) if n > MEASURED):
        # The number may be a length, or else a count of elements.
        for length in (number, number + 1):
            if found := _alone(trial, axes, length, _UTMOST):
                yield _size_in(axes, length), found
        length = int((number / others) ** (1 / tied)) + 1
        if not found and (found := resized(trial, axes, length, _UTMOST)):
            yield _size_in(axes, length), found


def near(trial: Trial, numbers: Sequence[float]) -> Named:
    """Short axes, ranks and lists to either side of the numbers."""
    whole, groups = _whole(numbers), list(trial_edits.axis_groups(trial))
    for number in whole:
        for axes in groups[: 2 * _AXES] if number <= MEASURED else ():
            for length in (number, number + 1, 2 * number):
                if found := resized(trial, axes, length, _SMALL):
                    yield _size_in(axes, length), found
        everything = [pair for pair in trial_edits.axes_of(trial) if _length(trial, [pair]) > 1]
        if len(groups) > 1 and (found := resized(trial, everything, number + 1, _USUAL)):
            yield f"sizes of {number + 1}", found
    both = [each for number in whole for each in (number, number + 1)]
    yield from _ranks(trial, (n for n in both if n <= _HIGHEST_RANK))
    yield from _lists(trial, (n for n in both if n <= _LONGEST_LIST))


def ranks_and_lists(trial: Trial) -> Named:
    yield from _ranks(trial, _RANKS)
    yield from _lists(trial, _LISTS)


def multiples(trial: Trial) -> Named:
    """One axis twice as long as those of other tensors that it matches, as with grouped heads."""
    for axes in trial_edits.axis_groups(trial):
        for pair in axes[:_TIED] if len({slot for slot, _ in axes}) > 1 else ():
            length = 2 * _length(trial, axes)
            if length > 2 and (found := resized(trial, [pair], length)):
                yield _size_in([pair], length), found


def long_enough(trial: Trial, original: Trial) -> Trial:
    """A large count or index needs an axis to match."""
    largest = max(map(abs, _integers(trial.call) - _integers(original.call)), default=0)
    if not largest or _is_valid(trial, _UTMOST):
        return trial
    for axes in list(trial_edits.axis_groups(trial))[:_AXES]:
        if _length(trial, axes) <= largest and (found := resized(trial, axes, largest + 2, _USUAL)):
            return found
    return trial


def resized(trial: Trial, axes: Axes, length: int, most: tuple[int, int] = _SMALL) -> Trial | None:
    """With its indices and its arguments to match, as far as PyTorch then takes it."""
    if not axes or not _has_room(trial, dict.fromkeys(axes, length), most):
        return None
    old = _length(trial, axes)
    plain = _without_repeats(trial, trial_edits.resized(trial, axes, length))
    matched = _with_integers(plain, lambda number: length if number == old else number)
    forms = [plain] if matched == plain.call else [plain, replace(plain, call=matched)]
    spread = [each for form in forms if (each := _with_spread_indices(form, old, length))]
    squares = [
        s for s, t in trial.tensors.items() if {(s, t.dim() - 2), (s, t.dim() - 1)} <= {*axes}
    ]
    is_matrix = squares and trial.call.op in LINEAR_ALGEBRA and length > old > 0
    blocks = [_block_diagonal(trial, plain, squares)] if is_matrix else []
    return next((form for form in (*blocks, *spread, *forms) if _is_valid(form, most)), None)


def _block_diagonal(trial: Trial, longer: Trial, squares: Sequence[int]) -> Trial:
    """Copies of a square matrix along the diagonal are as definite and invertible as it was."""
    old, new = (each.tensors[squares[0]].shape[-1] for each in (trial, longer))
    block, at = torch.arange(new) // old, torch.arange(new) % old
    # Each has a scale of its own, so that their eigenvalues differ.
    scales = (block == block[:, None]) * (1 + block / (block[-1] + 1))

    def spread(slot: int, tensor: torch.Tensor) -> torch.Tensor:
        small = trial.tensors[slot]
        if slot not in squares or small.shape[:-2] != tensor.shape[:-2]:
            return tensor
        return (small[..., at[:, None], at] * scales).to(tensor.dtype)

    return longer.with_floats(spread)


def can_run(trial: Trial, most: tuple[int, int] = _UTMOST) -> bool:
    """Whether the process would survive trying it. PyTorch may still refuse it."""
    return not is_fatal(lambda: _fits(trial, most) and trial.run()) and _fits(trial, most)


def _fits(trial: Trial, most: tuple[int, int]) -> bool:
    """Told from shapes alone, where PyTorch can. Only a large tensor or argument makes it fail."""
    given = max((tensor.numel() for tensor in trial.tensors.values()), default=0)
    if given > most[0]:
        return False
    if given <= MEASURED and max(map(abs, _integers(trial.call)), default=0) <= _HIGHEST_RANK:
        return True
    slots = {s: t if s in trial.host else t.to("meta") for s, t in trial.tensors.items()}
    try:
        with _Largest() as largest:
            outputs = tensors_in(invoke(trial.call, slots, {"backend": torch.device("meta")}))
    except Exception:
        # Not knowing the result's size, go by what a product of two arguments would come to.
        return max(map(abs, _integers(trial.call)), default=0) ** 2 <= most[1]
    return sum(map(torch.numel, outputs)) <= 2 * most[0] and largest.elements <= most[1]


class _Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.elements = max([self.elements, *map(torch.numel, tensors_in(result))])
        return result


def _is_valid(trial: Trial, most: tuple[int, int]) -> bool:
    try:
        if not can_run(trial, most):
            return False
        trial.run()
    except Exception:
        return False
    return True


def _alone(trial: Trial, axes: Axes, length: int, most: tuple[int, int]) -> Trial | None:
    """With the other axes as short as it takes to make room."""
    for short in (3, 2, 1):
        small = trial
        for group in trial_edits.axis_groups(trial):
            if set(group).isdisjoint(axes) and _length(small, group) > short:
                small = resized(small, group, short) or small
        if found := resized(small, axes, length, most):
            return None if _comes_to_overflow(trial, found) else found
    return None


def _comes_to_overflow(trial: Trial, longer: Trial) -> bool:
    """A long product may overflow, and where it does so is no part of an op's meaning."""

    def is_finite(each: Trial) -> bool:
        floats = (t for t in tensors_in(each.run()) if t.is_floating_point() and t.itemsize > 1)
        return all(tensor.to_dense().isfinite().all() for tensor in floats)

    return not is_finite(longer) and is_finite(trial)


def _ranks(trial: Trial, ranks: Iterable[int]) -> Named:
    """New axes go in front, of the tensors of the highest rank or else of the first or of all."""
    own = {slot: t.dim() for slot, t in trial.tensors.items() if slot not in trial.host}
    old = max(own.values(), default=0)
    choices = dict.fromkeys((tuple(s for s in own if own[s] == old), (*own,)[:1], (*own,)))
    for rank in dict.fromkeys(rank for rank in ranks if rank > old):
        count = rank - old
        new = [2 if at in (0, count - 1) else 1 for at in range(count)]
        calls = (
            _with_integers(trial, lambda number, by=count: number + by * (0 <= number < old)),
            trial.call,
            _with_lists(trial.call, lambda items, new=new: [*new, *items]),
            _with_lists(
                trial.call,
                lambda dims, by=count: [*range(by), *(d % max(old, 1) + by for d in dims)],
            ),
        )
        seen: list[Call] = []
        for call in (call for call in calls if call not in seen and len(seen) < 2):
            forms = (replace(_with_axes(trial, slots, new), call=call) for slots in choices)
            if found := next((form for form in forms if _is_valid(form, _SMALL)), None):
                seen.append(call)
                yield f"a rank of {rank}", found


def _with_axes(trial: Trial, slots: Sequence[int], new: list[int]) -> Trial:
    higher = {s: trial.tensors[s].expand(*new, *trial.tensors[s].shape).contiguous() for s in slots}
    return _without_repeats(trial, replace(trial, tensors={**trial.tensors, **higher}))


def _lists(trial: Trial, counts: Iterable[int]) -> Named:
    """More tensors in its list of them, or more pieces in its list of sizes."""
    given: list[tuple[int | str, Any]] = [*enumerate(trial.call.args), *trial.call.kwargs.items()]
    for count in dict.fromkeys(counts):
        for key, value in given:
            items = value.get("tuple") if isinstance(value, dict) else value
            if not (isinstance(items, list) and 0 < len(items) < count):
                continue
            if all(isinstance(item, dict) and "tensor" in item for item in items):
                old, first = [item["tensor"] for item in items], len(trial.tensors)
                slots = range(first, first + count - len(old))
                more = {slot: trial.tensors[old[slot % len(old)]].roll(slot) for slot in slots}
                longer = [*items, *({"tensor": slot} for slot in slots)]
                call = trial_edits.with_argument(trial.call, key, longer)
                yield (
                    f"{count} tensors",
                    replace(trial, call=call, tensors={**trial.tensors, **more}),
                )
            elif all(type(item) is int for item in items):
                pieces = [1 + at % 2 for at in range(count)]
                split = replace(trial, call=trial_edits.with_argument(trial.call, key, pieces))
                for axes in trial_edits.axis_groups(trial):
                    is_split = _length(trial, axes) == sum(items)
                    if is_split and (found := resized(split, axes, sum(pieces))):
                        yield f"{count} pieces", found
                        break


def _without_repeats(old: Trial, new: Trial) -> Trial:
    """Repeating values made ties, which have cases of their own."""
    generator = torch.Generator().manual_seed(0)

    def jittered(slot: int, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.numel() <= old.tensors[slot].numel():
            return tensor
        wide = tensor if tensor.itemsize > 2 else tensor.float()
        return (wide * (1 - torch.rand(tensor.shape, generator=generator) / 4)).to(tensor.dtype)

    return new.with_floats(jittered)


def _with_spread_indices(trial: Trial, old: int, new: int) -> Trial | None:
    """Indices into an axis reach as far into it once it is longer."""
    indices = {
        slot: (tensor + 1) * new // old - 1
        for slot, tensor in trial.tensors.items()
        if tensor.dtype == torch.int64 and tensor.numel() and len(trial.tensors) > 1
        if new > old and 0 <= tensor.min() <= tensor.max() < old
    }
    return replace(trial, tensors={**trial.tensors, **indices}) if indices else None


def _with_integers(trial: Trial, change: Callable[..., int]) -> Call:
    return _mapped(trial.call, lambda value: change(value) if type(value) is int else None)


def _with_lists(call: Call, change: Callable[..., list[int]]) -> Call:
    def of_integers(value: Any) -> list[int] | None:
        is_one = isinstance(value, list) and value and all(type(item) is int for item in value)
        return change(value) if is_one else None

    return _mapped(call, of_integers)


def _mapped(call: Call, change: Callable[[Any], Any]) -> Call:
    """With each plain argument, or part of one, for which `change` has something in its place."""

    def walk(value: Any) -> Any:
        if (new := change(value)) is not None:
            return new
        if isinstance(value, dict) and not {"tensor", "numpy", "slice"} & value.keys():
            return {tag: walk(content) for tag, content in value.items()}
        return list(map(walk, value)) if isinstance(value, list) else value

    kwargs = {name: walk(value) for name, value in call.kwargs.items()}
    return replace(call, args=list(map(walk, call.args)), kwargs=kwargs)


def _integers(call: Call) -> set[int]:
    found = set[int]()
    _mapped(call, lambda value: found.add(value) if type(value) is int else None)
    return found


def _whole(numbers: Sequence[float]) -> list[int]:
    return list(dict.fromkeys(abs(int(n)) for n in numbers if n == int(n) and 1 < abs(n) < 1 << 31))


def _length(trial: Trial, axes: Axes) -> int:
    return trial.tensors[axes[0][0]].shape[axes[0][1]]


def _size_in(axes: Axes, length: int) -> str:
    return f"a size of {length:,} in {python_source.variable(axes[0][0])}.shape[{axes[0][1]}]"
