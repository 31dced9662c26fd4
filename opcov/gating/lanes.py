"""Which cases to make next for one op. What the last ones showed decides that."""

import heapq
import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum

from opcov.gating.aims import Aim
from opcov.gating.bundled import Kind, size_of
from opcov.gating.duels import Duel
from opcov.gating.library import Library
from opcov.records.aiming import InventJob, SampleJob, ShrinkJob, Variety, VaryJob

_DTYPES = ("int64", "bfloat16", "bool")
# Samples and models' calls to an order, and samples of an entry that is about another op.
_SAMPLES, _CALLS, _FEW = 6, 24, 3
# How many cases of each sort are varied in each way. An order may take half.
_QUOTAS: dict[Variety, dict[str, int]] = {
    "values": {"float32": 6, "bfloat16": 2, "int64": 4, "bool": 2, "gradient": 2, "neighbour": 4},
    "arguments": {"float32": 4, "int64": 1},
    "gradient": {"float32": 12, "bfloat16": 1, "neighbour": 6},
    "partials": {"gradient": 4},
    "dtypes": {"float32": 2},
    "lengths": {"float32": 2, "bfloat16": 1, "int64": 1},
}
_WEIGHTS: dict[Variety, int] = {"values": 20, "arguments": 30, "dtypes": 6, "lengths": 8}


class Tier(IntEnum):
    """What is likeliest to show a fault comes first."""

    FIRST = 0
    VARIED = 1
    WIDER = 2
    REST = 3
    INDIRECT = 4


@dataclass(frozen=True)
class Order:
    job: SampleJob | InventJob | ShrinkJob | VaryJob
    tier: Tier
    # About what it costs, in cases.
    weight: int
    # The orders that are worth making only if this one's cases reach the op.
    then: tuple["Order", ...] = ()
    # The further cases like its own that the allowance has no room for.
    beyond: int = 0

    @property
    def variety(self) -> Variety | None:
        return self.job.variety if isinstance(self.job, VaryJob) else None


class Lane:
    def __init__(self, aim: Aim, library: Library, allowance: int) -> None:
        """It takes up to `allowance` of the models' calls, and as many cases of other ops."""
        self.aim, self._allowance, self._passed_over = aim, allowance, 0
        self.duels: list[Duel] = []
        # Set once it has shown a regression, after which its other cases could change no verdict.
        self.is_settled = False
        self._library = library
        self._queue: list[tuple[Tier, int, Order]] = []
        self._numbers = itertools.count()
        self._used = Counter[tuple[Variety, str]]()
        self._varied: set[object] = set()
        self._push(self._first_orders() if aim.keys else self._orders_for_everything())

    @property
    def tier(self) -> Tier | None:
        return self._queue[0][0] if self._queue else None

    @property
    def waiting(self) -> int:
        """About how many cases it has not come to."""
        orders = (each for *_, order in self._queue for each in (order, *order.then))
        return self._passed_over + sum(order.weight + order.beyond for order in orders)

    def pop(self) -> Order:
        return heapq.heappop(self._queue)[2]

    def learn(self, order: Order, duels: Sequence[Duel], is_cut: bool) -> None:
        self.duels += (duel for duel in duels if duel.reaches)
        if is_cut:
            self._push([order])
            return
        # Every call reaches shared code, so there only those that it alters are followed up.
        telling = [
            d for d in duels if d.reaches and (self.aim.keys or d.programs[0] != d.programs[1])
        ]
        usable = [d for d in telling if not d.fails and not d.case.hostile and not d.case.call.jit]
        usable = [d for d in usable if d.case.reader is None and not d.case.call.vmap]
        usable.sort(key=lambda duel: abs(size_of(duel.case) - 64))
        differing = [duel for duel in usable if not duel.is_same]
        if order.variety == "lengths":
            return
        self._vary("values", differing, Tier.VARIED)
        if order.variety in (None, "arguments", "dtypes"):
            self._vary("gradient", usable if order.variety is None else differing, Tier.VARIED)
        # A gradient that is wrong on both builds must not hide those by the other arguments.
        masked = [duel for duel in telling if duel.fails and len(duel.case.call.wrt) > 1]
        self._vary("partials", [duel for duel in masked if not duel.case.hostile], Tier.VARIED)
        if order.variety is None:
            # A call of the op itself has a schema, which names every argument.
            direct = sorted(usable, key=lambda duel: duel.case.call.op.startswith("torch."))
            self._vary("arguments", direct, Tier.WIDER)
            self._vary("dtypes", usable, Tier.WIDER)
            self._vary("lengths", usable, Tier.WIDER)
        if telling:
            self._push(order.then)
            self._passed_over += order.beyond

    def _vary(self, variety: Variety, duels: Sequence[Duel], tier: Tier) -> None:
        taken = Counter[str]()
        for duel in duels:
            case, sort = duel.case, _sort(duel)
            quota = _QUOTAS[variety].get(sort, int(variety == "values"))
            plain = [arg for arg in (*case.call.args, *case.call.kwargs.values()) if _is_plain(arg)]
            size = duel.programs[1] and duel.programs[1].size
            form = (variety, sort, repr(plain), size, *(len(t.shape) > 1 for t in case.tensors))
            if self._used[variety, sort] >= quota or 2 * taken[sort] >= quota:
                continue
            if form not in self._varied and (
                variety in ("values", "partials") or not case.call.wrt
            ):
                self._varied.add(form)
                self._used[variety, sort] += 1
                taken[sort] += 1
                self._push([Order(VaryJob(case, variety), tier, _WEIGHTS.get(variety, 3))])

    def _push(self, orders: Sequence[Order]) -> None:
        for order in orders:
            heapq.heappush(self._queue, (order.tier, next(self._numbers), order))

    def _first_orders(self) -> list[Order]:
        aim, library = self.aim, self._library
        own, others = library.entries_of(aim.stems)
        others += (n for n in library.entries_of(aim.callers)[0] if n not in (*own, *others))
        kinds = library.kinds_of(aim.stems)
        indirect = [kind for kind in library.kinds_of(aim.callers) if kind not in kinds]
        most = _level([library.counts[kind] for kind in kinds], self._allowance)
        room = self._allowance // _FEW // 2
        self._passed_over += _FEW * (len(indirect[room:]) + len(others[room:]))
        return [
            *(
                self._entry(name, Tier.WIDER if at > 2 else Tier.FIRST)
                for at, name in enumerate(own)
            ),
            Order(InventJob(aim.keys), Tier.FIRST, 4),
            *(
                self._calls(kind, Tier.WIDER if at else Tier.FIRST, most)
                for at, kind in enumerate(kinds)
            ),
            *(self._calls(kind, Tier.INDIRECT, _FEW) for kind in indirect[:room]),
            *(self._few(name, "float32", Tier.INDIRECT) for name in others[:room]),
        ]

    def _orders_for_everything(self) -> list[Order]:
        library = self._library
        kinds = sorted(library.counts, key=lambda kind: -library.counts[kind])
        calls = [self._calls(kind, Tier.FIRST, _CALLS, count=1) for kind in kinds]
        # Shuffled, or the time would run out halfway through the alphabet.
        names = sorted(library.entries, key=lambda name: name[::-1])
        samples = [
            replace(self._few(name, dtype, Tier.FIRST), then=(self._entry(name, Tier.VARIED),))
            for turn in range(len(_DTYPES) + 1)
            for at, name in enumerate(names)
            for dtype in [("float32", *_DTYPES)[(turn + at) % (len(_DTYPES) + 1)]]
        ]
        mixed = itertools.chain.from_iterable(itertools.zip_longest(calls, samples))
        return [order for order in mixed if order]

    def _entry(self, name: str, tier: Tier) -> Order:
        parts = -(-self._library.entries[name][0] // _SAMPLES) or 1

        def order(dtype: str, part: int, tier: Tier) -> Order:
            return Order(SampleJob(name, dtype, self.aim.keys, part, parts), tier, _SAMPLES)

        dtypes = [order(dtype, 0, max(tier, Tier.VARIED)) for dtype in _DTYPES]
        rest = [
            order(d, part, Tier.REST if part > 1 else max(tier, Tier.WIDER))
            for part in range(1, parts)
            for d in ("float32", *_DTYPES)
        ]
        return replace(order("float32", 0, tier), then=(*dtypes, *rest))

    def _few(self, name: str, dtype: str, tier: Tier) -> Order:
        parts = -(-self._library.entries[name][0] // _FEW) or 1
        return Order(SampleJob(name, dtype, self.aim.keys, 0, parts), tier, _FEW)

    def _calls(self, kind: Kind, tier: Tier, most: int, count: int = _FEW) -> Order:
        cases = self._library.cases(kind, max(most, count))
        chunks = (tuple(cases[at : at + _CALLS]) for at in range(count, len(cases), _CALLS))
        then = (Order(ShrinkJob(chunk), max(tier, Tier.REST), len(chunk)) for chunk in chunks)
        first, beyond = tuple(cases[:count]), self._library.counts[kind] - len(cases)
        return Order(ShrinkJob(first), tier, len(first), tuple(then), beyond)


def _level(counts: Sequence[int], total: int) -> int:
    """The most that each may have, for all to come to `total`."""
    for at, count in enumerate(sorted(counts)):
        if count > (share := total // (len(counts) - at)):
            return share
        total -= count
    return max(counts, default=0)


def _sort(duel: Duel) -> str:
    case = duel.case
    if case.call.wrt:
        return "gradient"
    dtype = case.tensors[0].dtype if case.tensors else "float32"
    return "neighbour" if case.probe and dtype == "float32" else dtype


def _is_plain(argument: object) -> bool:
    return not (isinstance(argument, dict) and "tensor" in argument)
