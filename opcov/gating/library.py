"""The cases that the gate on a change draws on: the bundled models' calls, and OpInfo's entries."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping

from opcov.cache.verdicts import Cache
from opcov.formats.tracefile import read_trace
from opcov.gating.builds import Build
from opcov.records.aiming import IndexJob
from opcov.records.cases import Case
from opcov.records.stems import stem
from opcov.tracers.kinds import bundled_files

# Calls of one function that come to the same aten ops.
Kind = tuple[str, ...]
Index = dict[str, tuple[int, tuple[str, ...]]]
_INDEX_PARTS = 8
# How many entries stand in for an op that has none of its own.
_STAND_INS = 3


class Library:
    def __init__(self) -> None:
        self.kinds: dict[Kind, list[Case]] = defaultdict(list)
        # By case id, the models that make the call. By model and mode, all of its calls.
        self.users: dict[str, set[tuple[str, str]]] = defaultdict(set)
        self.calls: dict[tuple[str, str], list[Case]] = defaultdict(list)
        self.entries: Index = {}
        for model, path in bundled_files().items():
            for mode, recording in read_trace(path).modes.items():
                for use in recording.uses:
                    case = use.case
                    if case.id not in self.users and case.unchecked is None:
                        aliased = (view.op for view in case.views if case.reader is not None)
                        kind = (case.call.op, *dict.fromkeys((*use.ops, *aliased)))
                        self.kinds[kind].append(case)
                    self.users[case.id].add((model, mode))
                    self.calls[model, mode].append(case)
        for cases in self.kinds.values():
            cases.sort(key=size_of)

    def index(self, plain: Build, cache: Cache) -> None:
        jobs = [IndexJob(part, _INDEX_PARTS) for part in range(_INDEX_PARTS)]
        for part in () if self.entries else plain.answers(jobs, Index, cache):
            self.entries |= part or {}

    def kinds_of(self, stems: frozenset[str]) -> list[Kind]:
        """The commonest first."""
        found = (kind for kind in self.kinds if not stems.isdisjoint(map(stem, kind)))
        return sorted(found, key=lambda kind: -len(self.kinds[kind]))

    def entries_of(self, stems: frozenset[str]) -> tuple[list[str], list[str]]:
        """The entries that are about these ops, and the others that come to them."""
        own = [name for name in self.entries if not stems.isdisjoint(map(stem, name.split(".")))]
        others = [
            name
            for name, (_, ops) in self.entries.items()
            if name not in own and not stems.isdisjoint(map(stem, ops))
        ]
        others.sort(key=lambda name: (len(self.entries[name][1]), name))
        own.sort(key=lambda name: (name.startswith(("masked", "sparse")), len(name), name))
        return (own, others) if own else (others[:_STAND_INS], others[_STAND_INS:])

    def models_of(self, cases: Iterable[str]) -> tuple[str, ...]:
        users: Mapping[str, set[tuple[str, str]]] = self.users
        return tuple(sorted({model for case in cases for model, _ in users.get(case, ())}))


def size_of(case: Case) -> float:
    """Empty and zero-dimensional tensors make poor examples, and count as large."""
    sizes = [math.prod(spec.shape) for spec in case.tensors]
    return sum(sizes) + 1e6 * (0 in sizes) + 1e3 * (max(sizes, default=2) == 1)
