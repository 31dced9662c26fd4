"""Putting each lane's cases to both builds, within a time budget."""

import math
import sys
import time
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from opcov.gating.aims import Aim
from opcov.gating.builds import Build
from opcov.gating.bundled import size_of
from opcov.gating.diffs import Diff
from opcov.gating.duels import Duel, slowdown
from opcov.gating.lanes import Lane, Order, Tier
from opcov.gating.library import Library
from opcov.records.aiming import How, Line, Seen, ShrinkJob, VaryJob
from opcov.records.cases import Case
from opcov.records.stems import stem
from opcov.records.verdicts import FAILURES, NARROWING, Verdict

# Cases to a step. Fewer would leave workers idle, and more would be slow to stop.
_STEP, _FIRST = 48, 4
# Of each order's cases, so many run compiled, and so many run although their programs are equal.
_COMPILED, _ANYWAY = 1, 2
# A program of more operations than this is measured and not run.
_UNROLLED = 400
# How many calls of a random op are drawn from, and the size at which that is quickest.
_DRAWN, _DRAWN_SIZE = 8, 600
_LINE_SECONDS = 15
Placed = tuple[Lane, Order, list[Duel]]


class Contest:
    def __init__(
        self, plain: Build, base: Build, head: Build, library: Library, diff: Diff
    ) -> None:
        self.plain, self.base, self.head, self.library, self.diff = plain, base, head, library, diff
        self.lanes: list[Lane] = []
        self.executed: set[Line] = set()
        # By the id of a case: a slowdown's kind and evidence, and the wrong answers of new code.
        self.slow: dict[str, tuple[str, str]] = {}
        self.newly_wrong: set[str] = set()
        # Cases that failed once, and not in a fresh worker.
        self.flaky: list[Case] = []
        # Random calls whose distribution was not tested, and by op those whose was.
        self.undrawn = 0
        self._draws = Counter[str]()
        # The ops in which the base does not always break ties as PyTorch does.
        self._unbound: set[str] = set()
        self._turns: deque[Lane] = deque()
        self._watched = self._unexecuted()

    def enter(self, aims: Sequence[Aim], allowance: int) -> None:
        self.lanes = [Lane(aim, self.library, allowance) for aim in aims]
        self._turns.extend(lane for lane in self.lanes if lane.aim.keys)

    def run(self, deadline: float) -> None:
        """Go on until every lane is settled or empty, or until that time of day."""
        self.set_deadline(deadline)
        spoke = time.monotonic()
        while time.time() < deadline and (orders := self._next_orders()):
            self.step(orders)
            if time.monotonic() - spoke > _LINE_SECONDS:
                count, spoke = sum(len(lane.duels) for lane in self.lanes), time.monotonic()
                left = max(deadline - time.time(), 0)
                print(f"gate: {count:,} cases, at most {left:.0f} s more", file=sys.stderr)
        self.set_deadline(math.inf)

    def set_deadline(self, deadline: float) -> None:
        self.plain.deadline = self.base.deadline = self.head.deadline = deadline

    def is_suspect(self, duel: Duel) -> bool:
        return duel.is_worse or duel.case.id in self.slow or duel.case.id in self.newly_wrong

    def _next_orders(self) -> list[tuple[Lane, Order]]:
        """The lanes take turns, and the one for every op has half of each step."""
        orders, weight = [], 0
        for lane in (lane for lane in self.lanes if not lane.aim.keys):
            while self._is_open(lane) and weight < _STEP / (
                1 + any(map(self._is_open, self._turns))
            ):
                orders.append((lane, lane.pop()))
                weight += orders[-1][1].weight
        tiers = [lane.tier for lane in self._turns if self._is_open(lane) and lane.tier is not None]
        # What the first cases show decides on the others, so those wait.
        tier = Tier.FIRST if min(tiers, default=None) == Tier.FIRST else max(Tier)
        while weight < _STEP and (lane := self._next_lane(tier)):  # type: ignore[assignment]
            orders.append((lane, lane.pop()))
            weight += orders[-1][1].weight
        return orders

    def _next_lane(self, tier: Tier) -> Lane | None:
        for _ in range(len(self._turns)):
            self._turns.rotate(-1)
            if self._is_open(lane := self._turns[-1]) and (lane.tier or 0) <= tier:
                return lane
        return None

    def _is_open(self, lane: Lane) -> bool:
        """A settled lane goes on tracing while that may reach changed lines."""
        if lane.tier is None or not lane.is_settled:
            return lane.tier is not None
        missed = (first for first, _ in self.diff.unexecuted(self.executed))
        is_own = any((each.file, each.function) in lane.aim.functions for each in missed)
        return is_own and lane.tier <= Tier.WIDER

    def step(self, orders: Sequence[tuple[Lane, Order]], even_if_settled: bool = False) -> None:
        made = self.plain.answers([order.job for _, order in orders], tuple[Case, ...])
        placed = [
            (*pair, _duels(pair[1], cases or ())) for pair, cases in zip(orders, made, strict=True)
        ]
        heeded = [each for each in placed if even_if_settled or not each[0].is_settled]
        self._trace(placed, heeded)
        waiting: dict[Lane, list[Duel]] = defaultdict(list)
        for lane, order, duels in heeded:
            waiting[lane] += _to_run(order, duels)
        for duels in waiting.values():
            duels.sort(key=lambda duel: not (duel.case.call.jit and duel.programs[1] is None))
        # A plain fault shows in a lane's first few cases, and then the others need not run.
        first = {lane: duels[: _FIRST * (not lane.duels)] for lane, duels in waiting.items()}
        self._settle([duel for duels in first.values() for duel in duels])
        is_over = {lane: any(map(self.is_suspect, duels)) for lane, duels in first.items()}
        self._settle(
            [d for lane, ds in waiting.items() if not is_over[lane] for d in ds[len(first[lane]) :]]
        )
        for lane, order, duels in placed:
            if isinstance(order.job, VaryJob) and order.variety == "lengths":
                self._measure(order.job.case, duels)
            # An order that the deadline cut short is among what was left out.
            lane.learn(order, duels, is_cut=time.time() > self.head.deadline)
            lane.is_settled |= any(map(self.is_suspect, duels))

    def ask_base(self) -> None:
        """Run on the base what the head gets right, which can only show a fix."""
        lanes = (lane for lane in self.lanes if not lane.is_settled)
        duels = [duel for lane in lanes for duel in lane.duels if duel.is_right and duel.after]
        duels = [duel for duel in duels if duel.before is None]
        # Should the time run out, the models' own calls matter most.
        for some in ([d for d in duels if d.originals], [d for d in duels if not d.originals]):
            self._on_base(some)

    def _measure(self, original: Case, duels: Sequence[Duel]) -> None:
        for short, long in zip(duels[::2], duels[1::2], strict=False):
            if found := slowdown(short, long):
                # A fix may well take more work than the fault did.
                old = _verdicts(self.base.examine([original, short.case], "run")).values()
                if old and all(verdict.outcome not in FAILURES for verdict in old):
                    self.slow[long.case.id] = found

    def _trace(self, placed: Sequence[Placed], heeded: Sequence[Placed]) -> None:
        # Other values leave a program as it is, and were only made where the two differ.
        traced = [d for _, order, duels in placed if order.variety != "values" for d in duels]
        new = self._on_head([duel.case for duel in traced], "trace")
        for lane, order, duels in placed:
            for duel in duels:
                seen = new.get(duel.case.id)
                duel.reaches = order.variety == "values" or _reaches(lane.aim, duel.case, seen)
        traced = [d for _, order, duels in heeded if order.variety != "values" for d in duels]
        old = self.base.examine([duel.case for duel in traced if duel.reaches], "trace")
        for duel in traced:
            duel.reaches &= duel.case.id in old
            if duel.reaches:
                duel.programs = (old[duel.case.id].program, new[duel.case.id].program)

    def _settle(self, duels: Sequence[Duel]) -> None:
        """Run the cases on the head, and on the base where that could show a regression."""
        new = _verdicts(self._on_head([duel.case for duel in duels], "glance"))
        # Judging a distribution takes seconds, so a few calls of each op stand for the others.
        random = [d.case for d in duels if (v := new.get(d.case.id)) and _is_undrawn(v)]
        random.sort(key=lambda case: abs(size_of(case) - _DRAWN_SIZE))
        drawn = list({case.call.op: case for case in random[::-1]}.values())
        drawn = [case for case in drawn if self._draws[stem(case.call.op)] < _DRAWN]
        self._draws.update(stem(case.call.op) for case in drawn)
        self.undrawn += len(random) - len(drawn)
        new |= _verdicts(self._on_head(drawn, "run"))
        for duel in duels:
            duel.after = new.get(duel.case.id)
        self._on_base([duel for duel in duels if duel.needs_base])
        self._compare_choices([duel for duel in duels if duel.had_a_choice])
        for duel in duels:
            # The deadline may have come between.
            duel.reaches = duel.after is not None and not duel.needs_base
        doubted = [duel.case for duel in duels if duel.is_newly_wrong and duel.binds_new_code]
        changed = {lane.aim.op for lane in self.lanes}
        for case, verdict in _verdicts(self._on_head(doubted, "blame")).items():
            # The fault may be an old one, in an op that the new code calls.
            own = (cause.lowering for cause in verdict.causes if cause.lowering.id != NARROWING)
            if verdict.outcome == "wrong" and any(lowering.op in changed for lowering in own):
                self.newly_wrong.add(case)

    def _compare_choices(self, duels: Sequence[Duel]) -> None:
        """A base that breaks ties as PyTorch does binds the head to that, unless it was by luck."""
        free = [duel for duel in duels if stem(duel.case.call.op) not in self._unbound]
        tied = [(duel, replace(duel.case, hostile="tied")) for duel in free]
        new = _verdicts(self._on_head([case for _, case in tied], "glance"))
        tied = [(d, c) for d, c in tied if c.id in new and new[c.id].outcome in FAILURES]
        old = _verdicts(self.base.examine([case for _, case in tied], "run"))
        tied = [(duel, case) for duel, case in tied if case.id in old]
        self._unbound |= {stem(c.call.op) for _, c in tied if old[c.id].outcome != "ok"}
        for duel, case in tied:
            if stem(case.call.op) not in self._unbound:
                duel.case, duel.before, duel.after = case, old[case.id], new[case.id]

    def _on_base(self, duels: Sequence[Duel]) -> None:
        old = _verdicts(self.base.examine([duel.case for duel in duels], "run"))
        for duel in duels:
            duel.before = old.get(duel.case.id)

    def _on_head(self, cases: Iterable[Case], how: How) -> dict[str, Seen]:
        found = self.head.examine(cases, how, self._watched)
        self.executed.update(line for seen in found.values() for line in seen.lines)
        self._watched = self._unexecuted()
        return found

    def _unexecuted(self) -> frozenset[Line]:
        missed = (s for s in self.diff.changed if s.function and s.lines.isdisjoint(self.executed))
        return frozenset(line for statement in missed for line in statement.lines)


def _duels(order: Order, cases: Sequence[Case]) -> list[Duel]:
    if not isinstance(order.job, ShrinkJob):
        return [Duel(case) for case in cases]
    return [Duel(case, (full.id,)) for case, full in zip(cases, order.job.cases, strict=False)]


def _reaches(aim: Aim, case: Case, seen: Seen | None) -> bool:
    if seen is None or seen.asked is None or not aim.keys or case.reader is not None:
        return seen is not None
    names = (*seen.asked, case.call.op, *(view.op for view in case.views))
    return bool(seen.lines) or not set(aim.keys).isdisjoint(names)


def _to_run(order: Order, duels: list[Duel]) -> list[Duel]:
    """Those that may differ. This adds the compiled forms of some to `duels`."""
    reaching = [duel for duel in duels if duel.reaches]
    if order.variety == "lengths":
        # The others are there to be measured.
        short = (d for d in reaching[1:2] if all(not p or p.size < _UNROLLED for p in d.programs))
        return [duel for duel in short if not duel.is_same]
    differing = [duel for duel in reaching if not duel.is_same]
    # Tracing does not show how a tensor is moved, nor what code does only outside a trace.
    anyway = [duel for duel in reaching if duel.is_same][: _ANYWAY * (order.tier == Tier.FIRST)]
    forward = [d for d in differing if not d.case.call.wrt and d.case.reader is None]
    compiled = [
        duel for duel in forward if (duel.programs[0] is None) != (duel.programs[1] is None)
    ]
    compiled += forward[-_COMPILED:] if order.variety is None and not compiled else []
    twins = [
        Duel(replace(d.case, call=replace(d.case.call, jit=True)), d.originals, True, d.programs)
        for d in compiled
    ]
    duels += twins
    return [*differing, *anyway, *twins]


def _verdicts(found: Mapping[str, Seen]) -> dict[str, Verdict]:
    return {case: seen.verdict for case, seen in found.items() if seen.verdict}


def _is_undrawn(verdict: Verdict) -> bool:
    return verdict.rule == "random" and verdict.outcome == "unchecked"
