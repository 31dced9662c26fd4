"""The cases that a plan draws on: the bundled models' calls, and OpInfo's entries."""

from collections.abc import Iterable

import msgspec

from opcov.gate.by_diff import bundled_calls
from opcov.gate.by_diff.bundled_calls import Kind, User
from opcov.records.cases import Case
from opcov.records.op_stems import stem

Index = dict[str, tuple[int, tuple[str, ...]]]
# How many entries stand in for an op that has none of its own.
_STAND_INS = 3


class Corpus:
    def __init__(self, calls: bundled_calls.Calls, entries: Index) -> None:
        self._calls, self.entries, self.partial = calls, entries, frozenset(calls.partial)
        self._kinds = dict(self._calls.kinds)
        self._made = dict(zip(self._calls.users, self._calls.made, strict=True))
        self.everyone = self._made.keys()
        self._cases: dict[int, Case] = {}
        self.counts = {kind: len(rows) for kind, rows in self._kinds.items()}
        # By the id of each case that was handed out, the models and modes that make the call.
        self.users: dict[str, list[User]] = {}

    def cases(self, kind: Kind, most: int | None = None) -> list[Case]:
        """The most unlike first."""
        return list(map(self._case, self._kinds[kind][:most]))

    def calls(self, user: User) -> list[Case]:
        return list(map(self._case, self._made[user]))

    def _case(self, number: int) -> Case:
        if number not in self._cases:
            row = msgspec.msgpack.decode(self._calls.rows[number], type=bundled_calls.Row)
            # Hashing the case again would take longer than decoding it did.
            vars(row.case)["id"] = row.id
            self.users.setdefault(row.id, []).extend(self._calls.users[at] for at in row.users)
            self._cases[number] = row.case
        return self._cases[number]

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

    def users_of(self, cases: Iterable[str]) -> tuple[User, ...]:
        return tuple(sorted({user for case in cases for user in self.users.get(case, ())}))
