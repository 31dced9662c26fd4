"""The samples and models' calls that a plan starts from, before any is varied."""

from collections.abc import Sequence
from dataclasses import replace

from opcov.gate.by_diff.affected_ops import AffectedOp
from opcov.gate.by_diff.batches import Batch, Tier, elements_of
from opcov.gate.by_diff.bundled_calls import Kind
from opcov.gate.by_diff.seed_cases import Corpus
from opcov.records.gate import InventJob, SampleJob, ShrinkJob

_DTYPES = ("int64", "bfloat16", "bool", "float16", "uint8", "complex64", "int8", "int32", "int16")
# Samples and models' calls to a batch, and samples of an entry that is about another op.
_SAMPLES, _CALLS, _FEW = 6, 24, 3
_MODEL_CALLS, _INDIRECT = 240, 40
# Models' calls that run at their own size, and the most elements in them.
_REAL, _REAL_ELEMENTS = 4, 1 << 20


class Seeds:
    def __init__(self, op: AffectedOp, corpus: Corpus) -> None:
        self.op, self._corpus = op, corpus

    def of_one_op(self, share: float) -> list[Batch]:
        """`share` is its part of a whole plan's work."""
        op, corpus = self.op, self._corpus
        own, others = corpus.entries_of(op.stems)
        others += (n for n in corpus.entries_of(op.callers)[0] if n not in (*own, *others))
        kinds = corpus.kinds_of(op.stems)
        indirect = [kind for kind in corpus.kinds_of(op.callers) if kind not in kinds]
        most = _level([corpus.counts[kind] for kind in kinds], int(_MODEL_CALLS * share))
        calls = [case for kind in kinds for case in corpus.cases(kind, most)]
        real = sorted((c for c in calls if elements_of(c) <= _REAL_ELEMENTS), key=elements_of)
        real = list({case.call.op: case for case in real}.values())[:_REAL]
        return [
            *(self._entry(n, Tier.WIDER if at > 2 else Tier.FIRST) for at, n in enumerate(own)),
            Batch(InventJob(op.keys), Tier.FIRST, 4),
            *(self._calls(k, Tier.WIDER if at else Tier.FIRST, most) for at, k in enumerate(kinds)),
            Batch(tuple(real), Tier.WIDER, len(real)),
            *(self._calls(kind, Tier.INDIRECT, _FEW) for kind in indirect[:_INDIRECT]),
            *(self._few(name, "float32", Tier.INDIRECT) for name in others[:_INDIRECT]),
        ]

    def of_every_op(self) -> list[Batch]:
        """Each entry in float32 and in two other dtypes, and one call of each kind."""
        corpus, dtypes = self._corpus, ("float32", *_DTYPES)
        kinds = sorted(corpus.counts, key=lambda kind: -corpus.counts[kind])
        # Shuffled, so that a fault of many ops shows soon.
        names = sorted(corpus.entries, key=lambda name: name[::-1])
        named = [dtype for dtype in self.op.constants.dtypes if dtype in dtypes[1:]]
        samples = [
            self._few(name, dtype, Tier.WIDER if at > _INDIRECT or turn else Tier.FIRST)
            for turn in range(3)
            for at, name in enumerate(names)
            for dtype in [
                (*named, *_DTYPES)[(at + 4 * turn) % (len(named) + len(_DTYPES))]
                if turn
                else "float32"
            ]
        ]
        return [
            *(
                self._calls(k, Tier.WIDER if at > _INDIRECT else Tier.FIRST, _CALLS, 1)
                for at, k in enumerate(kinds)
            ),
            *(
                replace(batch, then=(self._entry(name, Tier.REST),))
                for batch, name in zip(samples, names, strict=False)
            ),
            *samples[len(names) :],
        ]

    def _entry(self, name: str, tier: Tier) -> Batch:
        parts = -(-self._corpus.entries[name][0] // _SAMPLES) or 1

        def batch(dtype: str, part: int, tier: Tier) -> Batch:
            return Batch(SampleJob(name, dtype, self.op.keys, part, parts), tier, _SAMPLES)

        named = [dtype for dtype in self.op.constants.dtypes if dtype in _DTYPES]
        dtypes = [batch(d, 0, max(tier, Tier.VARIED)) for d in dict.fromkeys((*named, *_DTYPES))]
        rest = [batch("float32", part, max(tier, Tier.WIDER)) for part in range(1, parts)]
        rest += (
            batch(dtype, part, Tier.REST)
            for part in range(1, parts)
            for dtype in dict.fromkeys((*named, *_DTYPES[:3]))
        )
        return replace(batch("float32", 0, tier), then=(*dtypes, *rest))

    def _few(self, name: str, dtype: str, tier: Tier) -> Batch:
        parts = -(-self._corpus.entries[name][0] // _FEW) or 1
        return Batch(SampleJob(name, dtype, self.op.keys, 0, parts), tier, _FEW)

    def _calls(self, kind: Kind, tier: Tier, most: int, count: int = _FEW) -> Batch:
        cases = self._corpus.cases(kind, max(most, count))
        chunks = [tuple(cases[at : at + _CALLS]) for at in range(count, len(cases), _CALLS)]
        then = (
            Batch(
                ShrinkJob(chunk),
                max(tier, Tier.REST if at or not self.op.keys else Tier.WIDER),
                len(chunk),
            )
            for at, chunk in enumerate(chunks)
        )
        return Batch(ShrinkJob(tuple(cases[:count])), tier, min(count, len(cases)), tuple(then))


def _level(counts: Sequence[int], total: int) -> int:
    """The most that each may have, for all to come to `total`."""
    for at, count in enumerate(sorted(counts)):
        if count > (share := total // (len(counts) - at)):
            return share
        total -= count
    return max(counts, default=0)
