"""From a change to the entries of a backend's table that it can affect."""

import difflib
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace

from opcov.gate.by_diff.change import Change
from opcov.gate.by_diff.python_diff import constants_of
from opcov.gate.by_diff.statements import Statement
from opcov.records.gate import Constants, Entry, Line, Outline
from opcov.records.op_stems import stem

SHARED_CODE = "shared code"
# A changed function gets the whole plan for so many of the ops that lead to it.
_WHOLE = 3
_MOST_NAMED = 24


@dataclass(frozen=True)
class AffectedOp:
    """An op that may behave differently. One without keys stands for every op."""

    op: str
    keys: tuple[str, ...] = ()
    source: str | None = None
    # The stems of the ops that the backend writes in terms of this one.
    callers: frozenset[str] = frozenset()
    # The changed statements that it leads to, and what they name.
    statements: tuple[Statement, ...] = ()
    constants: Constants = field(default_factory=Constants)
    # Its part of a whole plan, which is less if the code that changed is many other ops' too.
    share: float = 1
    # No statement of a function stands for the change to it, so some case has to judge it.
    needs_a_case: bool = False
    # Shared code names it, as in a table of policies.
    is_named: bool = False

    @property
    def stems(self) -> frozenset[str]:
        return frozenset(map(stem, self.keys))


@dataclass(frozen=True)
class Affected:
    ops: list[AffectedOp]
    # The changed statements outside the files that hold only lowerings.
    elsewhere: list[Statement]
    # Whether small modules and scripts are to be run.
    has_modules: bool


def affected_by(
    change: Change, before: Outline, after: Outline, known: Collection[str], is_built: bool
) -> Affected:
    """`known` are the stems of the ops that there are cases for.

    `is_built` says that the base is a build of its own, and not a copy of its files.
    """
    diff, everywhere = change.python, {*before.files, *after.files}
    ops = list(_lowerings(change, before, after))
    ops += (AffectedOp(op, (op,), at, needs_a_case=True) for op, at in change.cpp.ops.items())
    own = {f for side in (before, after) for e in side.entries.values() for f, _ in e.functions}
    own -= {file for side in (before, after) for file, _ in side.core.functions}
    led_to = {each for op in ops for each in op.statements}
    elsewhere = [each for each in diff.changed if each.file not in own]
    gone = [each for each in diff.deleted if each.file not in own]
    is_shared = (
        _differs(before.core, after.core, _functions(diff.changed))
        or any(
            each.configures and each.file in everywhere for each in (*diff.changed, *diff.deleted)
        )
        or bool(set(change.others).difference(() if is_built else change.needs_building))
        or change.cpp.is_shared
        # With no table to go by, any of its code may be a lowering.
        or bool(diff and not after.entries)
    )
    if is_shared:
        shared = (*elsewhere, *(e for e in diff.changed if e.file in own and e not in led_to))
        constants = constants_of(shared, gone)
        ops.insert(0, AffectedOp(SHARED_CODE, statements=shared, constants=constants))
        named = [op for op in _named(change, (*elsewhere, *gone)) if stem(op) in known]
        named = [op for op in named if op not in {each.op for each in ops}][:_MOST_NAMED]
        share = min(1, _WHOLE / max(len(named), 1))
        ops += (
            AffectedOp(op, (op,), None, frozenset(), shared, constants, share, is_named=True)
            for op in named
        )
    return Affected(ops, elsewhere, is_shared or bool(elsewhere or gone))


def _lowerings(change: Change, before: Outline, after: Outline) -> Iterator[AffectedOp]:
    diff, by_op = change.python, defaultdict(list)
    edited = _functions(diff.changed)
    for key, entry in (before.entries | after.entries).items():
        if _differs(before.entries.get(key), after.entries.get(key), edited):
            by_op[entry.op].append((key, entry))
    callers = defaultdict(set)
    for key, entry in after.entries.items():
        for name in entry.names:
            callers[stem(name)].add(stem(key))
    reached = {
        op: edited
        & {
            line
            for key, _ in pairs
            if key in after.entries
            for line in after.entries[key].functions
        }
        for op, pairs in by_op.items()
    }
    # An op that leads to no changed function leads to a changed constant, or is registered anew.
    counts = Counter[Line | None](line for lines in reached.values() for line in lines or [None])
    loose = [each for each in diff.changed if each.function is None]
    for op, pairs in sorted(by_op.items()):
        keys = tuple(key for key, _ in pairs)
        old = {
            line for key in keys if key in before.entries for line in before.entries[key].functions
        }
        own = [each for each in diff.changed if (each.file, each.function) in reached[op]]
        gone = [
            each
            for each in diff.deleted
            if each.function is None or (each.file, each.function) in old
        ]
        is_new = any((key in before.entries) != (key in after.entries) for key in keys)
        is_mentioned = any(m.value == op for each in (*loose, *gone) for m in each.mentions)
        found = AffectedOp(op, keys, pairs[0][1].source, statements=tuple(own or loose))
        yield replace(
            found,
            callers=frozenset(name for key in keys for name in callers[stem(key)]),
            constants=constants_of((*own, *loose), gone),
            share=1
            if is_mentioned
            else min(1, sum(_WHOLE / counts[n] for n in reached[op] or [None])),
            needs_a_case=not own and (is_new or is_mentioned or counts[None] <= _WHOLE),
        )


def _functions(statements: Collection[Statement]) -> set[Line]:
    return {(each.file, each.function) for each in statements if each.function}


def _differs(old: Entry | None, new: Entry | None, edited: set[Line]) -> bool:
    if old is None or new is None:
        return True
    # A decorator's arguments may leave no trace on the object that it returns.
    return old.digest != new.digest or not edited.isdisjoint(new.functions)


def _named(change: Change, statements: Collection[Statement]) -> list[str]:
    """The ops on the changed lines, which in a file that is not Python may be any word."""
    found = [str(m.value) for each in statements for m in each.mentions if m.kind == "op"]
    compiled = () if change.is_python else (f for f in change.after if not f.endswith(".py"))
    versions = [
        *change.others.values(),
        *((change.before.get(f, b""), change.after[f]) for f in compiled),
    ]
    for old, new in (pair for pair in versions if pair[0] != pair[1]):
        lines = difflib.diff_bytes(difflib.unified_diff, old.splitlines(), new.splitlines(), n=0)
        words = (
            word for line in lines for word in re.findall(rb"(?:aten::|^[-+]\s*- )(\w+)", line)
        )
        found += (f"aten.{word.decode()}" for word in words)
    return list(dict.fromkeys(found))
