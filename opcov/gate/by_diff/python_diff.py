"""Which statements of a Python package a change touches. Comments and layout count for nothing."""

import difflib
from collections.abc import Collection, Iterable, Iterator, Sequence, Set
from dataclasses import dataclass, field, replace
from functools import lru_cache

from opcov.errors import OpcovError
from opcov.gate.by_diff.checkout import Tree
from opcov.gate.by_diff.statements import Statement, statements, without_prose
from opcov.records.gate import Constants, Span

# A statement of more lines than this is a table, of which only the changed rows matter.
_TABLE_LINES = 8
_MOST_CONSTANTS = 6


@dataclass
class Diff:
    # The files that run otherwise, if only in an annotation.
    files: list[str] = field(default_factory=list)
    # In runs of statements that follow one another.
    runs: list[tuple[Statement, ...]] = field(default_factory=list)
    # The statements that now stand where others were deleted from a function, and all deleted ones.
    beside_deletions: list[Statement] = field(default_factory=list)
    deleted: list[Statement] = field(default_factory=list)

    @property
    def changed(self) -> list[Statement]:
        return [each for run in self.runs for each in run] + self.beside_deletions

    def __bool__(self) -> bool:
        return bool(self.files)

    def unexecuted(self, executed: Set[Span]) -> list[list[Statement]]:
        """The stretches of changed statements that were to run, and did not or only in part."""
        found: list[list[Statement]] = []
        for run in (*self.runs, *([neighbour] for neighbour in self.beside_deletions)):
            is_open = False
            for each in (each for each in run if not each.is_excused):
                missed = [span for span, _ in each.arms if span not in executed]
                if is_missed := each.spans.isdisjoint(executed):
                    found.append([*(found.pop() if is_open else ()), each])
                elif missed:
                    found.append([replace(each, line=missed[0][1], last=missed[-1][3])])
                is_open = is_missed
        return found


def spans_of(found: Iterable[Statement]) -> frozenset[Span]:
    return frozenset(span for each in found for span in (*each.spans, *dict(each.arms)))


def constants_of(changed: Sequence[Statement], deleted: Sequence[Statement]) -> Constants:
    """What is new comes first, then what decides whether it runs, and then what has gone."""
    old = [mention for each in deleted for mention in each.mentions]
    new = [mention for each in changed for mention in each.mentions]
    known = {mention.value for mention in old}
    new.sort(key=lambda mention: mention.value in known)
    every = (*new, *(mention for each in changed for mention in each.guards[::-1]), *old)

    def some(kind: str) -> Iterator[object]:
        values = (each.value for each in every if each.kind == kind and each.value not in (0, 1))
        return iter(list(dict.fromkeys(values))[:_MOST_CONSTANTS])

    numbers = tuple(each for each in some("number") if isinstance(each, int | float))
    return Constants(numbers, tuple(map(str, some("dtype"))), tuple(map(str, some("word"))))


def diff_of(before: Tree, after: Tree) -> Diff:
    diff = Diff()
    for file in sorted({*before, *after}):
        if before.get(file) == after.get(file) or not file.endswith(".py"):
            continue
        try:
            new_code, new = _read(file, after.get(file, b""))
        except (SyntaxError, ValueError) as error:
            raise OpcovError(f"{file} does not parse: {error}. Mend it first.") from None
        try:
            old_code, old = _read(file, before.get(file, b""))
        except (SyntaxError, ValueError):
            old_code, old = "", []
        if old_code != new_code or (file in before) != (file in after):
            diff.files.append(file)
            _add(diff, old, new, *(tree.get(file, b"").splitlines() for tree in (before, after)))
    return diff


@lru_cache(8)
def _read(file: str, content: bytes) -> tuple[str, list[Statement]]:
    return without_prose(file, content), statements(file, content)


def _add(
    diff: Diff, old: list[Statement], new: list[Statement], was: list[bytes], now: list[bytes]
) -> None:
    texts = [[each.text for each in side] for side in (old, new)]
    matcher = difflib.SequenceMatcher(None, texts[0], texts[1], autojunk=False)
    for tag, start, end, new_start, new_end in matcher.get_opcodes():
        if tag == "equal":
            continue
        gone, come = old[start:end], new[new_start:new_end]
        diff.deleted += _against(gone, was, come, now)
        diff.runs += [tuple(_against(come, now, gone, was))] * bool(come)
        if tag == "delete" and gone[0].function and not gone[0].is_definition:
            # Its neighbour in the same block runs when it would have, and failing that its head.
            near = new[new_start - 1 : new_start + 1]
            beside = [
                e for e in near if e.place == gone[0].place and e.function == near[0].function
            ]
            diff.beside_deletions.append(replace((*beside, *near)[0], arms=(), mentions=()))


def _against(
    own: Sequence[Statement], lines: list[bytes], others: Sequence[Statement], theirs: list[bytes]
) -> Iterator[Statement]:
    """The statements, less the lines and arms that the other side has too."""
    known: Collection[bytes] = {t.strip() for e in others for t in theirs[e.first - 1 : e.last]}
    arms = {code for each in others for _, code in each.arms}
    for each in own:
        texts = {number: lines[number - 1].strip() for number in range(each.first, each.last + 1)}
        new = [n for n, text in texts.items() if text not in known and text[:1] not in b"#"]
        is_table = each.last - each.first > _TABLE_LINES
        yield replace(
            each,
            line=(*new, each.first)[0],
            arms=tuple(a for a in each.arms if a[1] not in arms or (is_table and a[0][1] in new)),
            mentions=tuple(m for m in each.mentions if not is_table or m.line in new),
        )
