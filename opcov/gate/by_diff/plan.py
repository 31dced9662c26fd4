"""Which cases to make for one op, and in what order.

What earlier cases showed decides that, and never the clock, the cores or the cache.
"""

import heapq
import itertools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from opcov.gate.by_diff.affected_ops import AffectedOp
from opcov.gate.by_diff.batches import Batch, Tier, elements_of
from opcov.gate.by_diff.case_runs import CaseRun, longest_axis
from opcov.gate.by_diff.python_diff import spans_of
from opcov.gate.by_diff.seed_batches import Seeds
from opcov.gate.by_diff.seed_cases import Corpus
from opcov.gate.group_findings import size_of
from opcov.records.cases import Case
from opcov.records.gate import Constants, Variety, VaryJob
from opcov.records.op_stems import stem

# Work is counted in cases traced. A case that is run counts for so many.
RUN = 4
# The work of an op's whole plan, the least for any op, and that for shared code.
_WHOLE, _LEAST, _SHARED = 5000, 70, 50_000
# A converter's plans have so many times less work, since each case takes it that much longer.
_CONVERSION_COST = 3
# So many ops may have whole plans at once. More than that share their work.
_MOST_WHOLE = 8
# How many cases of each sort are varied in each way. A dtype that the diff names is as float32.
_QUOTAS: dict[Variety, dict[str, int]] = {
    "values": {"float32": 6, "bfloat16": 2, "int64": 4, "bool": 2, "gradient": 2, "neighbour": 4},
    "constants": {"float32": 4, "int64": 1, "bfloat16": 1},
    "arguments": {"float32": 4, "int64": 1},
    "gradient": {"float32": 12, "bfloat16": 1, "float16": 1, "complex64": 1, "neighbour": 6},
    "partials": {"gradient": 4},
    "dtypes": {"float32": 4, "int64": 1, "bool": 1},
    "autocast": {"float32": 2},
    "ranks": {"float32": 3, "int64": 1},
    "lengths": {"float32": 2, "bfloat16": 1, "float16": 1, "int64": 1},
}
# Shared code has these for each op, and so many times these in all.
_SHARED_OPS = 12
_CASES: dict[Variety, int] = {"values": 20, "arguments": 30, "constants": 30, "dtypes": 16}


def plans_for(
    ops: Sequence[AffectedOp],
    corpus: Corpus,
    first: Mapping[str, Sequence[Case]],
    converts: bool = False,
) -> list["Plan"]:
    """`first` has the cases that failed in the user's last run, by the op at fault."""
    cost = _CONVERSION_COST if converts else 1
    return [
        Plan(op, corpus, int((_WHOLE * op.share if op.keys else _SHARED) / cost), _of(op, first))
        for op in ops
    ]


def share_out_work(plans: Sequence["Plan"]) -> None:
    """An op that has been shown wrong needs no more, so the others of a large change get it."""
    own = [plan for plan in plans if plan.op.keys]
    total = sum(plan.op.share for plan in own if not plan.is_settled)
    for plan in own:
        plan.work = max(int(plan.whole_work * _MOST_WHOLE / max(total, _MOST_WHOLE)), _LEAST)


def _of(op: AffectedOp, failed: Mapping[str, Sequence[Case]]) -> list[Case]:
    related = op.stems | op.callers
    pairs = ((name, case) for name, cases in failed.items() for case in cases)
    return [c for name, c in pairs if not op.keys or related & {stem(name), stem(c.call.op)}]


class Plan:
    def __init__(self, op: AffectedOp, corpus: Corpus, work: int, first: Sequence[Case]) -> None:
        self.op = op
        # What it may spend if it has the gate to itself, and what it may spend now.
        self.whole_work = self.work = max(work, _LEAST)
        self.runs: list[CaseRun] = []
        # Set once it has shown a regression, after which its other cases could change no answer.
        self.is_settled = False
        # Set if an earlier gate has run it to its end on the same code.
        self.has_passed = False
        # Whether some of its changed statements have yet to run.
        self.is_searching = True
        self.spent = 0
        self._queue: list[tuple[Tier, int, int, Batch]] = []
        self._numbers, self._turns = itertools.count(), Counter[object]()
        self._used = Counter[tuple[object, ...]]()
        self._varied: set[object] = set()
        self._dtype_sets, self._modes = {frozenset[str]()}, set[str]()
        # The changed code that no case which was varied has executed.
        self._changed = spans_of(op.statements)
        self._unvaried = set(self._changed)
        self._push([Batch(tuple(first), Tier.FIRST, len(first))] * bool(first))
        seeds = Seeds(op, corpus)
        self._push(seeds.of_one_op(self.work / _WHOLE) if op.keys else seeds.of_every_op())

    @property
    def tier(self) -> Tier | None:
        """That of its next batch, or None if it is at its end."""
        if self.is_settled or self.has_passed or not self._queue:
            return None
        tier = self._queue[0][0]
        if self.is_searching:
            return tier if self.spent < self._work_with_search else None
        return tier if tier < Tier.SEARCH and self.spent < self.work else None

    @property
    def left(self) -> int:
        """About how much work it has yet to do. Its batches bring forth as many again."""
        if self.tier is None:
            return 0
        # A statement that its first cases have missed may well be missed by all.
        searches = self.is_searching and self.tier > Tier.FIRST
        queued = (batch for *_, batch in self._queue if searches or batch.tier < Tier.SEARCH)
        cases = sum(each.cases for batch in queued for each in (batch, *batch.then))
        each = self.spent / len(self.runs) if self.runs else RUN
        most = self._work_with_search if searches else self.work
        return max(min(int(2 * each * cases), most - self.spent), 1)

    @property
    def _work_with_search(self) -> int:
        return min(3 * self.work, self.work + _WHOLE // 2)

    @property
    def waiting(self) -> int:
        """The same in cases."""
        return (
            -(-self.left * len(self.runs) // self.spent)
            if self.runs and self.spent
            else -(-self.left // RUN)
        )

    @property
    def only_searches(self) -> bool:
        """Its work is spent, and it only looks for a case for a statement that has not run."""
        return self.spent >= self.work

    def pop(self) -> Batch:
        # Other samples and other models' calls take new branches more often than variations do.
        seeds = (e for e in self._queue if e[-1].variety is None and e[0] < Tier.INDIRECT)
        if self.only_searches and (entry := min(seeds, default=None)):
            self._queue.remove(entry)
            heapq.heapify(self._queue)
            return entry[-1]
        return heapq.heappop(self._queue)[-1]

    def put_back(self, batch: Batch) -> None:
        self._push([batch])

    def learn(self, batch: Batch, runs: Sequence[CaseRun]) -> None:
        self.spent += 1 + sum(_work_of(run) for run in runs)
        if batch.variety == "lengths":
            self._lengthen(runs)
            return
        # Every call reaches shared code, so there only those that it may alter are followed up.
        telling = [r for r in runs if r.reaches]
        telling = [
            r for r in telling if self.op.keys or r.programs[0] != r.programs[1] or r.executed
        ]
        if telling:
            self._push(batch.then)
        usable = [r for r in telling if not (r.fails or r.case.hostile or r.case.call.jit)]
        usable = [r for r in usable if r.case.reader is None and not r.case.call.vmap]
        usable.sort(key=lambda run: abs(size_of(run.case) - 64))
        if batch.variety != "sizes":
            self._follow_up(batch, telling, usable)

    def _follow_up(self, batch: Batch, telling: list[CaseRun], usable: list[CaseRun]) -> None:
        is_seed, has_constants = batch.variety is None, self.op.constants != Constants()
        # A call of the op itself has a schema, which names every argument.
        direct = sorted(usable, key=lambda run: run.case.call.op.startswith("torch."))
        firsts = [run for run in direct if self._is_first_to_execute(run)]
        wider: list[Variety] = ["arguments", "dtypes", "ranks", "lengths"]
        wider += ["constants"] * has_constants
        # The first call to execute each changed statement is varied whatever is left of the quotas.
        for variety in (*wider, "values", "gradient"):
            self._vary(variety, firsts, Tier.VARIED, has_quota=False, is_urgent=True)
        differing = [run for run in usable if not run.is_same]
        self._vary("values", differing, Tier.VARIED)
        if batch.variety in (None, "arguments", "dtypes", "constants", "ranks"):
            self._vary("gradient", usable if is_seed else differing, Tier.VARIED)
        # A gradient that is wrong on both builds must not hide those by the other arguments.
        masked = [r for r in telling if r.fails and len(r.case.call.wrt) > 1 and not r.case.hostile]
        self._vary("partials", masked, Tier.VARIED)
        if not is_seed:
            direct = [run for run in direct if _sort(run) in self.op.constants.dtypes]
        if is_seed and self.is_searching and self.op.keys:
            # A branch on the dtype of a mask or an index needs a call that has one.
            unlike = [run for run in direct if self._has_new_dtypes(run)]
            self._vary("dtypes", unlike, Tier.VARIED, has_quota=False)
        # Each mode of an op tends to have code of its own.
        modes = [run for run in direct if is_seed and self.op.keys and self._has_new_mode(run)]
        for variety in ("dtypes", "ranks", "lengths"):
            self._vary(variety, modes, Tier.VARIED, has_quota=False)
        if is_seed and self.is_searching and not usable:
            # Where the base gets every seed wrong, it may be right with other arguments.
            failing = [run for run in telling if not run.case.call.jit and run.case.reader is None]
            self._vary("arguments", failing, Tier.SEARCH)
        for variety in wider:
            self._vary(variety, direct, Tier.VARIED)
        if is_seed and (self.op.is_named or not self.op.keys):
            self._vary("autocast", usable, Tier.FIRST if self.op.is_named else Tier.VARIED)
        for variety in wider if self.is_searching else ():
            self._vary(variety, usable, Tier.SEARCH, has_quota=False)

    def _has_new_dtypes(self, run: CaseRun) -> bool:
        """Whether it is the first with these dtypes beside that of its first tensor."""
        first, *others = [spec.dtype for spec in run.case.tensors if not spec.host] or [""]
        dtypes = frozenset(others) - {first}
        is_new = dtypes not in self._dtype_sets
        self._dtype_sets.add(dtypes)
        return is_new

    def _has_new_mode(self, run: CaseRun) -> bool:
        """Whether it is the first to have some word as an argument."""
        given = (*run.case.call.args, *run.case.call.kwargs.values())
        words = {each for each in given if isinstance(each, str) and each.isidentifier()}
        is_new = not words <= self._modes
        self._modes |= words
        return is_new

    def _is_first_to_execute(self, run: CaseRun) -> bool:
        new = (run.executed & self._unvaried) if not run.case.call.wrt else None
        self._unvaried -= new or set()
        return bool(new)

    def _lengthen(self, runs: Sequence[CaseRun]) -> None:
        for short, long in zip(runs[::2], runs[1::2], strict=False):
            if long.reaches and not long.fails and (longest := longest_axis(short, long)):
                # A size that costs the backend much is worth it only for a branch that has not run.
                numbers = (n for n in self.op.constants.numbers if n < longest or self.is_searching)
                job = VaryJob(long.case, "sizes", Constants(tuple(numbers)), longest)
                self._push([Batch(job, Tier.VARIED, 8)])

    def _vary(
        self,
        variety: Variety,
        runs: Sequence[CaseRun],
        tier: Tier,
        has_quota: bool = True,
        is_urgent: bool = False,
    ) -> None:
        taken = Counter[tuple[str, bool]]()
        for run in runs:
            case, sort = run.case, _sort(run)
            if case.call.wrt and variety not in ("values", "partials"):
                continue
            quotas = _QUOTAS[variety]
            quota = quotas.get(sort, int(variety == "values"))
            quota = max(quota, quotas.get("float32", 0) * (sort in self.op.constants.dtypes))
            plain = [arg for arg in (*case.call.args, *case.call.kwargs.values()) if _is_plain(arg)]
            # Calls that miss the change have quotas of their own, and wait for those that run it.
            misses = self._misses_the_change(run)
            owner = misses if self.op.keys else stem(case.call.op)
            size = run.programs[1] and run.programs[1].size
            ranks = (min(len(t.shape) // 2, 2) for t in case.tensors)
            dtypes = frozenset(spec.dtype for spec in case.tensors)
            form = (variety, owner, sort, dtypes, repr(plain), size, *ranks)
            is_full = self._used[variety, sort, owner] >= quota or 2 * taken[sort, misses] >= quota
            is_full |= self._used[variety, sort] >= quota * _SHARED_OPS
            if form in self._varied or (is_full and has_quota):
                continue
            self._varied.add(form)
            self._used.update([(variety, sort, owner), (variety, sort)] * has_quota)
            taken[sort, misses] += 1
            constants = self.op.constants if variety in ("constants", "dtypes") else Constants()
            job, own = VaryJob(case, variety, constants), max(tier, Tier.WIDER) if misses else tier
            self._push([Batch(job, own, _CASES.get(variety, 4))], is_urgent)

    def _misses_the_change(self, run: CaseRun) -> bool:
        """Whether it executes none of the op's changed code, where another call has."""
        is_known = bool(self.op.keys) and self._unvaried != self._changed
        return is_known and run.programs[1] is not None and self._changed.isdisjoint(run.executed)

    def _push(self, batches: Iterable[Batch], is_urgent: bool = False) -> None:
        """The ways of making cases take turns, so that a short plan has some of each."""
        for batch in batches:
            way = (batch.tier, batch.variety or type(batch.job))
            self._turns[way] += 1
            turn = 0 if is_urgent else self._turns[way]
            heapq.heappush(self._queue, (batch.tier, turn, next(self._numbers), batch))


def _work_of(run: CaseRun) -> int:
    """A large case takes longer, though far from in proportion."""
    runs = (run.before is not None) + (run.after is not None) + 2 * run.is_blamed
    return (1 + RUN * runs) * (1 + min(elements_of(run.case) >> 17, 4))


def _sort(run: CaseRun) -> str:
    case = run.case
    if case.call.wrt:
        return "gradient"
    dtype = case.tensors[0].dtype if case.tensors else "float32"
    return "neighbour" if case.probe and dtype == "float32" else dtype


def _is_plain(argument: object) -> bool:
    return not (isinstance(argument, dict) and "tensor" in argument)
