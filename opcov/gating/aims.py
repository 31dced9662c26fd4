"""From a diff to the entries of a backend's table that it can affect."""

from collections import defaultdict
from dataclasses import dataclass

from opcov.gating.diffs import Diff
from opcov.records.aiming import Entry, Line, Outline
from opcov.records.stems import stem


@dataclass(frozen=True)
class Aim:
    """An op that may behave differently. One without keys stands for every op."""

    op: str
    keys: tuple[str, ...] = ()
    source: str | None = None
    # The stems of the ops that the backend writes in terms of this one.
    callers: frozenset[str] = frozenset()
    functions: frozenset[Line] = frozenset()

    @property
    def stems(self) -> frozenset[str]:
        return frozenset(map(stem, self.keys))


EVERYTHING = Aim("every op")


def aims_of(diff: Diff, before: Outline, after: Outline) -> list[Aim]:
    edited = {(each.file, each.function) for each in (*diff.changed, *diff.scars)}

    def differs(old: Entry | None, new: Entry | None) -> bool:
        if old is None or new is None:
            return True
        # A decorator's arguments may leave no trace on the object that it returns.
        return old.digest != new.digest or not edited.isdisjoint(new.functions)

    by_op = defaultdict(list)
    for key, entry in (before.entries | after.entries).items():
        if differs(before.entries.get(key), after.entries.get(key)):
            by_op[entry.op].append((key, entry))
    callers = defaultdict(set)
    for key, entry in after.entries.items():
        for name in entry.names:
            callers[stem(name)].add(stem(key))
    aims = []
    for op, pairs in sorted(by_op.items()):
        keys = tuple(key for key, _ in pairs)
        calling = frozenset(name for key in keys for name in callers[stem(key)])
        functions = frozenset(line for _, entry in pairs for line in entry.functions)
        aims.append(Aim(op, keys, pairs[0][1].source, calling, functions))
    loaded = {*before.files, *after.files}
    configures = any(s.configures and s.file in loaded for s in (*diff.changed, *diff.deleted))
    is_shared = differs(before.core, after.core) or configures or bool(diff.data)
    return [EVERYTHING] * is_shared + aims
