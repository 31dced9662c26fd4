"""From a diff of torch_xla's C++ to the ops that it can affect, by the names that functions use."""

import difflib
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from opcov.gate.by_diff.checkout import Tree

SOURCES = (".cpp", ".cc", ".h")
_NOISE = re.compile(r'//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"|\'(?:\\.|[^\'\\\n])\'', re.DOTALL)
_OPENS_SCOPE = re.compile(r'\b(namespace\b[\w:\s]*|extern\s*"_*"\s*)$')
_CLASS = re.compile(
    r"\s*(?:template\s*<.*?>\s*)?(?:class|struct|enum(?: class)?)\s+(\w+)", re.DOTALL
)
_NAME = re.compile(r"((?:\w+::)*~?\w+)\s*[(=]")
_WORD = re.compile(r"\w+|\S")
_ENTRY = "XLANativeFunctions"
_OVERLOAD = re.compile(r"(_(out|symint))+$")
_GENERATED = re.compile(r"(Tensor|Scalar|Dim|OutputShape)+$")
# A function that leads to more ops than this is shared code.
_MANY = 60


@dataclass(frozen=True)
class _Definition:
    file: str
    first: int
    last: int
    # The class that it belongs to, if any, and its own name.
    owner: str
    name: str
    words: tuple[str, ...]

    @property
    def handle(self) -> str:
        """The name by which other code uses it."""
        return self.owner if self.owner[:1].isupper() and self.owner != _ENTRY else self.name

    @property
    def op(self) -> str | None:
        if self.owner == _ENTRY:
            return f"aten.{_OVERLOAD.sub('', self.name)}"
        # A generated op has a class and a shape function that are named after it.
        if self.file.endswith(("ops_lower_fn.cpp", "ops_xla_shape_fn.cpp")) and (
            self.name == "Lower" or self.name.endswith("OutputShape")
        ):
            camel = _GENERATED.sub("", self.handle)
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
    found, edited = CppDiff(), list[tuple[_Definition, int]]()
    for file in sorted({*before, *after}):
        if before.get(file) == after.get(file) or not file.endswith(SOURCES):
            continue
        old, new = (list(_definitions(file, tree.get(file, b""))) for tree in (before, after))
        was, now = ({each.words for each in side} for side in (old, new))
        added = [each for each in new if each.words not in was]
        edited += [(each, _first_change(each, before, after)) for each in added]
        replaced = {(each.owner, each.name) for each in added}
        gone = (each for each in old if each.words not in now)
        edited += [(each, each.first) for each in gone if (each.owner, each.name) not in replaced]
        # Macros, declarations and the preprocessor's lines are no definitions.
        rest = [_outside(tree.get(file, b""), side) for tree, side in ((before, old), (after, new))]
        found.is_shared |= rest[0] != rest[1]
    users = defaultdict(list)
    for file in (file for file in after if edited and file.endswith(SOURCES)):
        for definition in _definitions(file, after[file]):
            for word in set(definition.words):
                users[word].append(definition)
    for start, line in edited:
        seen, pending, ops = {start.handle}, [start], set[str]()
        while pending and len(ops) <= _MANY:
            each = pending.pop()
            if each.op:
                ops.add(each.op)
                continue
            for user in users[each.handle]:
                if user.op or user.handle not in seen:
                    seen.add(user.handle)
                    pending.append(user)
        found.is_shared |= len(ops) > _MANY
        found.strays += [] if ops else [(start.file, line, start.last)]
        for op in sorted(ops) if len(ops) <= _MANY else ():
            found.ops.setdefault(op, f"{start.file}:{line}")
    return found


def _outside(content: bytes, definitions: list[_Definition]) -> list[str]:
    """The words of a file that are in none of its definitions."""
    words = "\0".join(["", *_WORD.findall(_without_comments(content.decode(errors="replace"))), ""])
    for each in definitions:
        words = words.replace("\0".join(["", *each.words, ""]), "\0", 1)
    return words.split("\0")


def _without_comments(source: str) -> str:
    return _NOISE.sub(lambda m: " " * len(m[0]) if m[0][0] == "/" else m[0], source)


def _first_change(definition: _Definition, before: Tree, after: Tree) -> int:
    old, new = (tree.get(definition.file, b"").splitlines() for tree in (before, after))
    for tag, _, _, start, end in difflib.SequenceMatcher(None, old, new).get_opcodes():
        if tag != "equal" and start < definition.last and end >= definition.first:
            return max(start + 1, definition.first)
    return definition.first


def _definitions(file: str, content: bytes) -> Iterator[_Definition]:
    """What stands at the top of a file or of a namespace, and has a body or a value."""
    source = content.decode(errors="replace")
    # Comments go, and strings keep their length, so that neither can hold a brace.
    text = _NOISE.sub(lambda m: re.sub(r"[^\n\"]", " " if m[0][0] == "/" else "_", m[0]), source)
    text = re.sub(r"(?m)^#\s*(include|pragma|if|else|endif).*$", lambda m: " " * len(m[0]), text)
    plain = _without_comments(source)
    start = depth = 0
    for mark in re.finditer(r"[{};]", text):
        head = text[start : mark.start()]
        if mark[0] == "{":
            if not depth and _OPENS_SCOPE.search(head):
                start = mark.end()
            else:
                depth += 1
            continue
        is_body = mark[0] == "}" and depth == 1
        depth -= mark[0] == "}" and depth > 0
        if depth:
            continue
        named = _CLASS.match(head) or _NAME.search(head)
        if named and (is_body or named[0].endswith("=")):
            owner, _, name = named[1].rpartition("::")
            first = text.count("\n", 0, mark.start() - len(head.lstrip())) + 1
            words = tuple(_WORD.findall(plain[mark.start() - len(head.lstrip()) : mark.end()]))
            last = first + head.lstrip().count("\n")
            yield _Definition(file, first, last, owner.rpartition("::")[2], name, words)
        start = mark.end()
