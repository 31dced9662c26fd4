"""From a diff of torch_xla's C++ to the ops that it can affect, by the names that functions use."""

import difflib
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from opcov.gating.aims import EVERYTHING, Aim
from opcov.gating.checkout import Tree

_SOURCES = (".cpp", ".cc", ".h")
_PROSE = (".md", ".rst", "BUILD")
_NOISE = re.compile(r'//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"|\'(?:\\.|[^\'\\\n])\'', re.DOTALL)
_OPENS_SCOPE = re.compile(r'\b(namespace\b[\w:\s]*|extern\s*"_*"\s*)$')
_CLASS = re.compile(
    r"\s*(?:template\s*<.*?>\s*)?(?:class|struct|enum(?: class)?)\s+(\w+)", re.DOTALL
)
_NAME = re.compile(r"((?:\w+::)*~?\w+)\s*[(=]")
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


def aims_of(before: Tree, after: Tree) -> tuple[list[Aim], list[tuple[str, int, int]]]:
    """The ops, and the changed stretches of code that lead to none."""
    files = [f for f in sorted({*before, *after}) if before.get(f) != after.get(f)]
    files = [file for file in files if not file.endswith(_PROSE)]
    is_shared = any(not file.endswith(_SOURCES) for file in files)
    edited = []
    for file in (file for file in files if file.endswith(_SOURCES)):
        old, new = (list(_definitions(file, tree.get(file, b""))) for tree in (before, after))
        kept, gone = {each.words for each in old}, {each.name for each in new}
        edited += [(d, _first_change(d, before, after)) for d in new if d.words not in kept]
        edited += [(each, each.first) for each in old if each.name not in gone]
    users = defaultdict(list)
    for file in (file for file in after if edited and file.endswith(_SOURCES)):
        for definition in _definitions(file, after[file]):
            for word in set(definition.words):
                users[word].append(definition)
    aims: dict[str, Aim] = {}
    strays = []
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
        is_shared |= len(ops) > _MANY
        strays += [] if ops else [(start.file, line, start.last)]
        for op in sorted(ops) if len(ops) <= _MANY else ():
            aims.setdefault(op, Aim(op, (op,), f"{start.file}:{line}"))
    return [EVERYTHING] * is_shared + list(aims.values()), strays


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
    plain = _NOISE.sub(lambda m: " " * len(m[0]) if m[0][0] == "/" else m[0], source)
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
            words = tuple(
                re.findall(r"\w+|\S", plain[mark.start() - len(head.lstrip()) : mark.end()])
            )
            last = first + head.lstrip().count("\n")
            yield _Definition(file, first, last, owner.rpartition("::")[2], name, words)
        start = mark.end()
