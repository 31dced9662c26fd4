"""From a diff of torch_xla's C++ to the ops that it can affect, by the names that functions use."""

import difflib
import re
from collections import defaultdict
from dataclasses import dataclass, field

from opcov.gate.by_diff.checkout import Tree
from opcov.gate.by_diff.cpp_definitions import Definition, parse

SOURCES = (".cpp", ".cc", ".h")
_ENTRY = "XLANativeFunctions"
_OVERLOAD = re.compile(r"(_(out|symint))+$")
_GENERATED = re.compile(r"(Tensor|Scalar|Dim|OutputShape)+$")
# A function that leads to more ops than this is shared code.
_MANY = 60


def _handle(definition: Definition) -> str:
    """The name by which other code uses it."""
    is_class = definition.owner[:1].isupper() and definition.owner != _ENTRY
    return definition.owner if is_class else definition.name


def _op(definition: Definition) -> str | None:
    if definition.owner == _ENTRY:
        return f"aten.{_OVERLOAD.sub('', definition.name)}"
    # A generated op has a class and a shape function that are named after it.
    if definition.file.endswith(("ops_lower_fn.cpp", "ops_xla_shape_fn.cpp")) and (
        definition.name == "Lower" or definition.name.endswith("OutputShape")
    ):
        camel = _GENERATED.sub("", _handle(definition))
        return "aten." + re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", camel).lower()
    return None


@dataclass
class CppDiff:
    # By op, the changed line that leads to it.
    ops: dict[str, str] = field(default_factory=dict)
    # Some change may bear on any op.
    is_shared: bool = False
    # The changed definitions that lead to no op, by file, first line and last.
    strays: list[tuple[str, int, int]] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.ops or self.is_shared or self.strays)


def diff_of(before: Tree, after: Tree) -> CppDiff:
    found, edited = CppDiff(), list[tuple[Definition, int]]()
    for file in sorted({*before, *after}):
        if before.get(file) == after.get(file) or not file.endswith(SOURCES):
            continue
        (old, old_rest), (new, new_rest) = (parse(file, t.get(file, b"")) for t in (before, after))
        was, now = ({each.words for each in side} for side in (old, new))
        added = [each for each in new if each.words not in was]
        edited += [(each, _first_change(each, before, after)) for each in added]
        replaced = {(each.owner, each.name) for each in added}
        gone = (each for each in old if each.words not in now)
        edited += [(each, each.first) for each in gone if (each.owner, each.name) not in replaced]
        # Macros, declarations and the preprocessor's lines are no definitions.
        found.is_shared |= old_rest != new_rest
    users = defaultdict(list)
    for file in (file for file in after if edited and file.endswith(SOURCES)):
        for definition in parse(file, after[file])[0]:
            for word in set(definition.words):
                users[word].append(definition)
    for start, line in edited:
        seen, pending, ops = {_handle(start)}, [start], set[str]()
        while pending and len(ops) <= _MANY:
            each = pending.pop()
            if op := _op(each):
                ops.add(op)
                continue
            for user in users[_handle(each)]:
                if _op(user) or _handle(user) not in seen:
                    seen.add(_handle(user))
                    pending.append(user)
        found.is_shared |= len(ops) > _MANY
        found.strays += [] if ops else [(start.file, line, start.last)]
        for op in sorted(ops) if len(ops) <= _MANY else ():
            found.ops.setdefault(op, f"{start.file}:{line}")
    return found


def _first_change(definition: Definition, before: Tree, after: Tree) -> int:
    old, new = (tree.get(definition.file, b"").splitlines() for tree in (before, after))
    for tag, _, _, start, end in difflib.SequenceMatcher(None, old, new).get_opcodes():
        if tag != "equal" and start < definition.last and end >= definition.first:
            return max(start + 1, definition.first)
    return definition.first
