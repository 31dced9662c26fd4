"""Thinning out calls that differ only in their lengths, as each step of a generation loop does."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from opcov.records.cases import Case

# Kernels, strides and dims are no larger than this, and tell calls apart.
_SMALL = 7


@dataclass(frozen=True)
class Family:
    """A call's place in its family."""

    key: Hashable
    size: int
    lengths: list[int]


def family_of(case: Case, label: Hashable) -> Family:
    """Only cases that come with equal labels can be of one family."""
    lengths: list[int] = []
    size = sum(math.prod(spec.shape) for spec in case.tensors)
    return Family((_outline(case, lengths), label), size, lengths)


def representatives(calls: Sequence[Family], limit: int) -> dict[int, int]:
    """For the position of each call to leave out, that of the nearest one which is kept."""
    families: dict[Hashable, list[tuple[int, list[int], int]]] = defaultdict(list)
    for position, call in enumerate(calls):
        families[call.key].append((call.size, call.lengths, position))
    found = {}
    for members in (sorted(family) for family in families.values() if len(family) > limit):
        kept = _spread([lengths for _, lengths, _ in members], limit)
        for rank, (_, _, position) in enumerate(members):
            if rank not in kept:
                found[position] = members[min(kept, key=lambda other: abs(other - rank))][2]
    return found


def _spread(members: list[list[int]], limit: int) -> list[int]:
    """Both ends, the extremes of each length, an odd length, then the middles of the gaps."""
    ranks = range(len(members))
    wanted = [0, ranks[-1]]
    for column in zip(*members, strict=True):
        wanted += [min(ranks, key=column.__getitem__), max(ranks, key=column.__getitem__)]
    wanted += [rank for rank in ranks if any(length % 2 for length in members[rank])][:1]
    kept = sorted(list(dict.fromkeys(wanted))[:limit])
    while len(kept) < limit:
        widest = max(range(1, len(kept)), key=lambda at: kept[at] - kept[at - 1])
        kept.insert(widest, (kept[widest - 1] + kept[widest]) // 2)
    return kept


def _outline(case: Case, lengths: list[int]) -> str:
    """The case without its values and lengths. The lengths are appended to the list."""

    def masked(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [masked(item) for item in value]
        if isinstance(value, dict):
            return {tag: v if tag == "tensor" else masked(v) for tag, v in value.items()}
        if type(value) is int and abs(value) > _SMALL:
            lengths.append(value)
            return "+" if value > 0 else "-"
        return value

    calls = [
        (c.op, masked([c.args, c.kwargs]), c.outputs, c.named, c.grad, c.autocast, c.wrt)
        for c in (*case.views, case.call, *case.later_views)
    ]
    tensors = [(masked(t.shape), t.dtype, t.strides is None, t.host) for t in case.tensors]
    return repr((calls, tensors, masked(case.call.vmap), case.reader, case.unchecked))
