"""Ending a script's loops early, so that it still reaches what comes after them.

A round of a loop is quiet if it takes a step and makes no new kind of call. After two quiet rounds
the loop is ended, unless later rounds may differ. Those then run too, and are forgotten if quiet.
"""

import itertools
import numbers
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from opcov.tracers.programs.recorder import ProgramRecorder

T = TypeVar("T")
_QUIET_ROUNDS = 2
# The calls and seconds that each loop gets beyond those, which take a short one to its own end.
_SPARE_CALLS, _SPARE_SECONDS = 2000, 2
# Those that all loops together get, to reach what has yet to happen.
_SEARCH_CALLS, _SEARCH_SECONDS = 100_000, 30
_NO_STEP = "the optimizer's step"


@dataclass
class _Allowance:
    calls: int
    seconds: float

    def spend(self, calls: int, seconds: float) -> bool:
        """Whether any is left."""
        self.calls, self.seconds = self.calls - calls, self.seconds - seconds
        return self.calls > 0 and self.seconds > 0


@dataclass(eq=False)
class _Round:
    # By the place of each condition that it evaluated, a hash of the numbers that went into it.
    operands: dict[str, int] = field(default_factory=dict)


class Repetition:
    """Ends each loop where an earlier run ended it."""

    def __init__(self, cuts: Mapping[tuple[str, int], int]) -> None:
        # By a loop's place and which time it ran, the rounds after which it is ended.
        self.cuts = dict(cuts)
        self._turns = Counter[str]()

    def rounds(self, items: Iterable[T], place: str, collects: bool) -> Iterator[T]:
        limit = self.cuts.get(self._next_turn(place))
        for done, item in enumerate(items):
            if done == limit:
                return
            yield item

    def _next_turn(self, place: str) -> tuple[str, int]:
        self._turns[place] += 1
        return place, self._turns[place]

    def note_operand(self, place: str, value: Any, is_computed: bool) -> None:
        pass

    def note_outcome(self, place: str, wanted: Iterable[bool], outcome: bool) -> None:
        pass


class Watch(Repetition):
    """Decides where each loop ends, in the run that is recorded."""

    def __init__(self, recorder: ProgramRecorder) -> None:
        super().__init__({})
        self._recorder = recorder
        # The places of the loops that were ended, each with what it was still waiting for.
        self.ended: dict[str, set[str]] = {}
        # By a condition's place, the outcomes that would lead to tensor work and have yet to occur.
        self._unseen: dict[str, set[bool]] = {}
        self._rounds: list[_Round] = []
        self._spare: dict[str, _Allowance] = {}
        self._search = _Allowance(_SEARCH_CALLS, _SEARCH_SECONDS)
        self._fresh = itertools.count()

    def note_operand(self, place: str, value: Any, is_computed: bool) -> None:
        if is_computed and isinstance(value, torch.Tensor):
            # Reading it would be one more call, so it is taken to differ every time.
            value = next(self._fresh)
        if isinstance(value, numbers.Real):
            for each in self._rounds:
                each.operands[place] = hash((each.operands.get(place, 0), value))

    def note_outcome(self, place: str, wanted: Iterable[bool], outcome: bool) -> None:
        self._unseen.setdefault(place, set(wanted)).discard(outcome)

    def rounds(self, items: Iterable[T], place: str, collects: bool) -> Iterator[T]:
        """`collects` says that its body adds to a list, whose length later code may rely on."""
        recorder, quiet, previous = self._recorder, 0, _Round()
        is_over, awaited, turn = False, set[str](), self._next_turn(place)
        for done, item in enumerate(items):
            if is_over:
                self.cuts[turn] = done
                self.ended.setdefault(place, set()).update(awaited)
                return
            is_extra = quiet >= (1 if place in self.ended else _QUIET_ROUNDS)
            before, began, current = recorder.mark(), time.monotonic(), _Round()
            self._rounds.append(current)
            try:
                yield item
            finally:
                self._rounds.remove(current)
            after = recorder.mark()
            is_quiet = after.steps > before.steps and after.kinds == before.kinds
            quiet = quiet + 1 if is_quiet else 0
            if is_quiet and is_extra:
                recorder.forget_since(before)
            trains = after.backward_passes > before.backward_passes
            is_done = quiet >= (1 if place in self.ended else _QUIET_ROUNDS)
            if is_done:
                awaited = self._awaited(previous, current, trains)
                cost = (after.all_calls - before.all_calls, time.monotonic() - began)
                spare = self._spare.setdefault(place, _Allowance(_SPARE_CALLS, _SPARE_SECONDS))
                # A list of losses is only logged, but one of predictions is compared with labels.
                searches = bool(awaited) or (collects and not trains)
                is_done = not (spare.spend(*cost) or (searches and self._search.spend(*cost)))
            is_over, previous = self._all_ranks_agree(is_done, trains), current

    def _awaited(self, previous: _Round, current: _Round, trains: bool) -> set[str]:
        """A condition on numbers that stay the same, such as an option, will not turn later."""
        changing = (p for p, own in current.operands.items() if previous.operands.get(p) != own)
        awaited = {place for place in changing if self._unseen.get(place)}
        return awaited | {_NO_STEP} if trains and self._recorder.awaits_optimizer else awaited

    def _all_ranks_agree(self, is_done: bool, trains: bool) -> bool:
        """A rank that left a loop alone would keep the others waiting. All of them train alike."""
        if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
            return is_done
        if not trains:
            return is_done and torch.distributed.get_world_size() == 1
        with self._recorder.paused():
            votes = torch.tensor([int(not is_done)])
            torch.distributed.all_reduce(votes)
            return not votes.item()

    def notes(self) -> Iterator[str]:
        for place in self.ended:
            yield f"the loop at {place} was stopped once its steps brought no new calls"

    def gaps(self) -> Iterator[str]:
        for loop, awaited in self.ended.items():
            for each in sorted(awaited):
                if self._recorder.awaits_optimizer if each == _NO_STEP else self._unseen[each]:
                    what = each if each == _NO_STEP else f"a branch at {each.rpartition(':')[0]}"
                    yield f"{what}, which the loop at {loop} had not reached when it was stopped"


# That of the script which is running, if any.
watches: list[Repetition] = []


def rounds(items: Iterable[T], place: str, collects: bool) -> Iterable[T]:
    return watches[0].rounds(items, place, collects) if watches else items


def forever(place: str, collects: bool) -> Iterable[None]:
    return rounds(itertools.repeat(None), place, collects)


def operand(value: T, place: str, is_computed: bool) -> T:
    for watch in watches:
        watch.note_operand(place, value, is_computed)
    return value


def outcome(value: Any, place: str, wanted: tuple[bool, ...], is_test: bool) -> Any:
    """A comparison that is no `if`'s test is handed on as it is, since it may be a mask."""
    value = bool(value) if is_test else value
    for watch in watches if isinstance(value, bool) else ():
        watch.note_outcome(place, wanted, value)
    return value
