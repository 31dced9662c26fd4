"""The cases that the gate on a change draws on: the bundled models' calls, and OpInfo's entries."""

from collections.abc import Iterable

import msgspec

from opcov.cache.verdicts import Cache
from opcov.gating import bundled
from opcov.gating.builds import Build
from opcov.gating.bundled import Kind, User
from opcov.records.aiming import IndexJob
from opcov.records.cases import Case
from opcov.records.stems import stem

Index = dict[str, tuple[int, tuple[str, ...]]]
_INDEX_PARTS = 8
# How many entries stand in for an op that has none of its own.
_STAND_INS = 3


class Library:
    def __init__(self, is_cached: bool) -> None:
        self._calls = bundled.load(is_cached)
        self._kinds = dict(self._calls.kinds)
        self._made = dict(zip(self._calls.users, self._calls.made, strict=True))
        self._cases: dict[int, Case] = {}
        self.counts = {kind: len(rows) for kind, rows in self._kinds.items()}
        # By the id of each case that was handed out, the models and modes that make the call.
        self.users: dict[str, list[User]] = {}
        self.entries: Index = {}

    def cases(self, kind: Kind, most: int | None = None) -> list[Case]:
        """The most unlike first."""
        return list(map(self._case, self._kinds[kind][:most]))

    def calls(self, user: User) -> list[Case]:
        return list(map(self._case, self._made[user]))

    def count(self, user: User) -> int:
        return len(self._made[user])

    def _case(self, number: int) -> Case:
        if number not in self._cases:
            row = msgspec.msgpack.decode(self._calls.rows[number], type=bundled.Row)
            # Hashing the case again would take longer than decoding it did.
            vars(row.case)["id"] = row.id
            self.users.setdefault(row.id, []).extend(self._calls.users[at] for at in row.users)
            self._cases[number] = row.case
        return self._cases[number]

    def index(self, plain: Build, cache: Cache) -> None:
        jobs = [IndexJob(part, _INDEX_PARTS) for part in range(_INDEX_PARTS)]
        for part in () if self.entries else plain.answers(jobs, Index, cache):
            self.entries |= part or {}

    def kinds_of(self, stems: frozenset[str]) -> list[Kind]:
        """The commonest first."""
        found = (kind for kind in self.counts if not stems.isdisjoint(map(stem, kind)))
        return sorted(found, key=lambda kind: -self.counts[kind])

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
        return tuple(sorted({model for case in cases for model, _ in self.users.get(case, ())}))
