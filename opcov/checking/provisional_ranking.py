"""An early ranking for a large run, from a few calls of each signature.

Thousands of calls differ only in their sizes, and most such fare alike. So a few of each signature
run first, and the rest are guessed from them until they have run too. A guess is only ever shown as
progress, and is no part of a result.
"""

import math
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping

from opcov.errors import printable
from opcov.records.cases import Case, signature
from opcov.records.traces import Trace
from opcov.records.verdicts import Cause, Verdict, severity_of

# A signature gets one more early case for each such factor in the number of models that call it.
_MODELS_PER_CASE = 16
# With fewer models than this, the progress line's own news is enough.
_LEAST_MODELS = 13
_ROWS, _SECONDS = 12, 15


class ProvisionalRanking:
    def __init__(self, title: str, traces: Iterable[Trace]) -> None:
        self._title = title
        self._models: dict[str, set[str]] = defaultdict(set)
        cases: dict[str, Case] = {}
        for trace in traces:
            for use in (use for recording in trace.modes.values() for use in recording.uses):
                cases[use.case.id] = use.case
                self._models[use.case.id].add(trace.model)
        is_large = len(set[str]().union(*self._models.values())) >= _LEAST_MODELS
        self._alike: dict[Hashable, list[Case]] = defaultdict(list)
        for case in cases.values() if is_large else ():
            self._alike[signature(case), case.call.jit, case.call.exported].append(case)
        self._shown: list[str] = []
        self._shown_at = time.monotonic()

    def telling_cases(self) -> list[str]:
        """The ids of those to run first, beginning with the ones that speak for most models."""
        chosen = []
        for cases in self._alike.values():
            models = len(self._models_of(cases))
            count = min(1 + int(math.log(models, _MODELS_PER_CASE)), len(cases))
            # The smaller half, which is quicker, and spread out, since neighbours are near twins.
            by_size = sorted(
                cases, key=lambda c: (sum(math.prod(t.shape) for t in c.tensors), c.id)
            )
            spread = by_size[:: max(len(cases) // (2 * count), 1)][:count]
            chosen += [(-models / 4**turn, case.id) for turn, case in enumerate(spread)]
        return [case for _, case in sorted(chosen)]

    def ranking(self, verdicts: Mapping[str, Verdict]) -> list[tuple[Cause, float]]:
        """Each blocker that has been met, with about how many models it blocks."""
        causes: dict[str, Cause] = {}
        odds: dict[str, dict[str, float]] = defaultdict(dict)
        for cases in self._alike.values():
            known = {case.id: verdicts[case.id].causes for case in cases if case.id in verdicts}
            met = [cause for own in known.values() for cause in own]
            causes |= {cause.lowering.id: cause for cause in met}
            for blocker, count in Counter(cause.lowering.id for cause in met).items():
                for case in cases:
                    own = {cause.lowering.id for cause in known.get(case.id, ())}
                    chance = float(blocker in own) if case.id in known else count / len(known)
                    for model in self._models[case.id]:
                        odds[blocker][model] = max(odds[blocker].get(model, 0), chance)
        rows = ((causes[blocker], sum(models.values())) for blocker, models in odds.items())
        return sorted(rows, key=lambda row: (-row[1], row[0].lowering.id))

    def show(self, verdicts: Mapping[str, Verdict]) -> None:
        """On standard error, now and then, and only when its order has changed."""
        if not self._alike or time.monotonic() - self._shown_at < _SECONDS:
            return
        rows, self._shown_at = self.ranking(verdicts)[:_ROWS], time.monotonic()
        if (order := [cause.lowering.id for cause, _ in rows]) == self._shown:
            return
        self._shown, width = order, max(len(cause.lowering.op) for cause, _ in rows)
        lines = [
            f"Provisional ranking for {self._title}, estimated from {len(verdicts):,} of "
            f"{len(self._models):,} cases. Ctrl-C writes what is known so far.",
            *(
                f"{rank:>4} {cause.lowering.op:<{width}}  {severity_of(cause.verdict):<14}  "
                f"blocks about {round(models):,}"
                for rank, (cause, models) in enumerate(rows, start=1)
            ),
        ]
        print("\n".join(map(printable, lines)), file=sys.stderr, flush=True)

    def _models_of(self, cases: Iterable[Case]) -> set[str]:
        return set[str]().union(*(self._models[case.id] for case in cases))
