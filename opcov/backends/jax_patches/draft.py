"""The backend's source with some edits made. Each edit gives a new draft."""

import ast
import difflib
import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from opcov.backends.source_lines import start_of

LOWERINGS, OVERRIDES, DECOMPOSITIONS = "ops/jaten.py", "ops/jtorch.py", "decompositions.py"
TENSOR = "tensor.py"
# The file of each class of tensors.
CLASSES = {"Tensor": TENSOR, "View": "view.py"}
_DECORATORS = ("op", "register_function")
_WIDTH = 88


@dataclass(frozen=True)
class Registration:
    """One op in the decorator of one function."""

    key: Any
    file: str
    function: ast.FunctionDef
    decorator: ast.Call
    argument: ast.expr

    def flag(self, name: str, default: bool) -> bool:
        given = (k.value for k in self.decorator.keywords if k.arg == name)
        return bool(getattr(next(given, None), "value", default))


@dataclass(frozen=True)
class Draft:
    # The package's folder, and the new text of the files in it that changed.
    folder: Path
    texts: Mapping[str, str] = field(default_factory=dict)
    # The ops and functions whose registration was taken out.
    dropped: tuple[Any, ...] = ()
    dropped_methods: tuple[str, ...] = ()
    # The methods that were written, each with the name of its class.
    new_methods: tuple[tuple[str, str], ...] = ()

    def text(self, file: str) -> str:
        return self.texts.get(file) or (self.folder / file).read_text(encoding="utf-8")

    def statements(self, file: str) -> list[ast.stmt]:
        return parsed(self.text(file))

    def diff(self) -> str:
        parts = []
        for file, text in sorted(self.texts.items()):
            path, old = f"{self.folder.name}/{file}", Draft(self.folder).text(file)
            lines = difflib.unified_diff(_lines(old), _lines(text), f"a/{path}", f"b/{path}")
            parts.append(f"diff --git a/{path} b/{path}\n")
            parts += (
                line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n"
                for line in lines
            )
        return "".join(parts)

    def replaced(self, file: str, first: int, last: int, text: str) -> "Draft":
        """With `text` for the lines from `first` to `last`. An empty range inserts."""
        lines = _lines(self.text(file))
        lines[first - 1 : last] = [text]
        return replace(self, texts={**self.texts, file: "".join(lines)})

    def registrations(self) -> Iterator[Registration]:
        for file in (LOWERINGS, OVERRIDES):
            for node in (n for n in self.statements(file) if isinstance(n, ast.FunctionDef)):
                for call in _registering(node):
                    yield from (Registration(_value(a), file, node, call, a) for a in call.args)

    def registration(self, key: Any) -> Registration | None:
        """The last, which is the one that counts."""
        return next((found for found in [*self.registrations()][::-1] if found.key is key), None)

    def table(self, file: str, name: str) -> ast.Dict | ast.List | None:
        """The literal in the statement that assigns `name`."""
        for node in self.statements(file):
            if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == name:
                literals = (n for n in ast.walk(node) if isinstance(n, ast.Dict | ast.List))
                return next(literals, None)
        return None

    def with_entry(self, file: str, name: str, entry: str) -> "Draft":
        """Beside the entry that sorts next to it, so that patches seldom meet in one place."""
        table = self.table(file, name)
        assert table is not None
        keys = table.elts if isinstance(table, ast.List) else list(filter(None, table.keys))
        later = (key for key in keys if ast.unparse(key) > entry)
        beside = min(later, key=ast.unparse, default=keys[0])
        line = f"{' ' * beside.col_offset}{entry}"
        if len(line) >= _WIDTH and entry.endswith(")"):
            head, _, inner = entry[:-1].partition("(")
            line = wrapped(head, inner.split(", "), indent=beside.col_offset)
        return self.replaced(file, beside.lineno, beside.lineno - 1, f"{line},\n")

    def with_function(self, file: str, name: str, source: str) -> "Draft":
        """Before the lowering whose name sorts next to its own."""
        functions = [found.function for found in self.registrations() if found.file == file]
        later = (function for function in functions if function.name > name)
        beside = min(later, key=lambda function: function.name, default=functions[-1])
        first = self._first_line(file, beside)
        return self.replaced(file, first, first - 1, f"{source}\n\n\n")

    def function(self, file: str, name: str) -> ast.FunctionDef | None:
        """Of several with one name, one that is registered for nothing comes first."""
        nodes = self.statements(file)
        spare = [n for n in nodes if isinstance(n, ast.FunctionDef) and not _registering(n)]
        return _last_named(spare, name) or _last_named(nodes, name)

    def spare_function(self, file: str, name: str) -> ast.FunctionDef | None:
        """One that is registered for nothing."""
        found = self.function(file, name)
        return found if found and not _registering(found) else None

    def with_function_replaced(self, file: str, old: ast.FunctionDef, source: str) -> "Draft":
        edited = self.replaced(file, start_of(old), end_of(old), f"{source}\n")
        return edited._without_orphans(file, old)

    def _without_orphans(self, file: str, gone: ast.FunctionDef) -> "Draft":
        """Less the private helpers that only a function which is now gone had called."""
        draft = self
        for name in sorted({n.id for n in ast.walk(gone) if isinstance(n, ast.Name)}):
            helper = draft.function(file, name) if name.startswith("_") else None
            if helper and not (helper.decorator_list or draft._is_used(name)):
                draft = draft._without_function(file, helper)._without_orphans(file, helper)
        return draft

    def _class(self, name: str) -> ast.ClassDef:
        nodes = self.statements(CLASSES[name])
        return next(n for n in nodes if isinstance(n, ast.ClassDef) and n.name == name)

    def method(self, owner: str, name: str) -> ast.FunctionDef | None:
        return _last_named(self._class(owner).body, name)

    def with_method(self, owner: str, name: str, source: str) -> "Draft":
        """In place of the class's own of that name, or else after its last method."""
        file, draft = CLASSES[owner], replace(self, new_methods=(*self.new_methods, (owner, name)))
        if old := self.method(owner, name):
            return draft.replaced(file, start_of(old), end_of(old), f"{source}\n")
        last = max(end_of(n) for n in self._class(owner).body if isinstance(n, ast.FunctionDef))
        return draft.replaced(file, last + 1, last, f"\n{source}\n")

    def without(self, key: Any, keep_function: bool = False) -> "Draft":
        """With nothing registered for `key`. A function that this leaves unused goes too."""
        draft = replace(self, dropped=(*self.dropped, key))
        while found := draft.registration(key):
            draft = draft._unregistered(found, keep_function)
        for node in draft.statements(LOWERINGS)[::-1]:
            if isinstance(node, ast.Assign) and isinstance(table := node.value, ast.Dict):
                for name, value in [*zip(table.keys, table.values, strict=True)][::-1]:
                    if name and _value(name) is key:
                        draft = draft.replaced(LOWERINGS, name.lineno, end_of(value), "")
        return draft

    def _unregistered(self, found: Registration, keep_function: bool) -> "Draft":
        file, function, call = found.file, found.function, found.decorator
        if rest := [ast.unparse(each) for each in call.args if each is not found.argument]:
            items = [*rest, *map(ast.unparse, call.keywords)]
            text = wrapped(f"@{ast.unparse(call.func)}", items) + "\n"
            return self.replaced(file, call.lineno, end_of(call), text)
        if keep_function or len(_registering(function)) > 1 or self._is_used(function.name):
            return self.replaced(file, call.lineno, end_of(call), "")
        return self._without_function(file, function)._without_orphans(file, function)

    def without_method(self, name: str) -> "Draft":
        """With the tensor class inheriting PyTorch's."""
        classes = (n for n in self.statements(TENSOR) if isinstance(n, ast.ClassDef))
        owner = next(n for n in classes if "torch.Tensor" in map(ast.unparse, n.bases))
        method = next(n for n in owner.body if isinstance(n, ast.FunctionDef) and n.name == name)
        draft = self._without_function(TENSOR, method)
        return replace(draft, dropped_methods=(*self.dropped_methods, name))

    def _without_function(self, file: str, function: ast.FunctionDef) -> "Draft":
        lines, last = _lines(self.text(file)), end_of(function)
        while last < len(lines) and lines[last].startswith(
            ("\n", " " * function.col_offset + "  #")
        ):
            last += 1
        return self.replaced(file, self._first_line(file, function), last, "")

    def _is_used(self, name: str) -> bool:
        use = re.compile(rf"(?<!def )(?:(?<![\w.])|jaten\.|jtorch\.){name}\b")
        files = (str(path.relative_to(self.folder)) for path in self.folder.rglob("*.py"))
        return any(name in (text := self.text(file)) and use.search(text) for file in files)

    def _first_line(self, file: str, function: ast.FunctionDef) -> int:
        """With its decorators, and the comment above them."""
        lines, first = _lines(self.text(file)), start_of(function)
        while first > 1 and lines[first - 2].startswith("#"):
            first -= 1
        return first

    def new_statements(self, file: str) -> list[ast.stmt]:
        """Those that the edits wrote or changed, and the loops over a table that changed."""

        def sources(draft: Draft) -> dict[str, ast.stmt]:
            lines, nodes = _lines(draft.text(file)), draft.statements(file)
            return {"".join(lines[start_of(n) - 1 : end_of(n)]): n for n in nodes}

        old, now = sources(Draft(self.folder)), sources(self)
        new = [node for text, node in now.items() if text not in old]
        tables = [ast.unparse(node.targets[0]) for node in new if isinstance(node, ast.Assign)]
        loops = (node for node in now.values() if isinstance(node, ast.For))
        return new + [n for n in loops if ast.unparse(n.iter).partition(".")[0] in tables]


def _last_named(nodes: Sequence[ast.stmt], name: str) -> ast.FunctionDef | None:
    return next((n for n in nodes[::-1] if isinstance(n, ast.FunctionDef) and n.name == name), None)


def wrapped(head: str, items: Sequence[str], tail: str = "", indent: int = 0) -> str:
    """A call or a signature, laid out as the backend's formatter would."""
    pad, flat = " " * indent, ", ".join(items)
    if len(line := f"{pad}{head}({flat}){tail}") < _WIDTH + bool(tail):
        return line
    fits = indent + 2 + len(flat) <= _WIDTH
    inner = f"{pad}  {flat}\n" if fits else "".join(f"{pad}  {item},\n" for item in items)
    return f"{pad}{head}(\n{inner}{pad}){tail}"


def end_of(node: ast.stmt | ast.expr) -> int:
    return node.end_lineno or node.lineno


def _lines(text: str) -> list[str]:
    return re.findall(r"[^\n]*\n|[^\n]+", text)


@functools.lru_cache(maxsize=8)
def parsed(text: str) -> list[ast.stmt]:
    return ast.parse(text).body


def _registering(function: ast.FunctionDef) -> list[ast.Call]:
    calls = (each for each in function.decorator_list if isinstance(each, ast.Call))
    return [call for call in calls if getattr(call.func, "id", None) in _DECORATORS]


def _value(node: ast.expr) -> Any:
    """What a dotted name under `torch` stands for."""
    if isinstance(node, ast.Attribute):
        return getattr(owner, node.attr, None) if (owner := _value(node.value)) else None
    return torch if getattr(node, "id", None) == "torch" else None
