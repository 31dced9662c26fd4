"""A Python file as statements: what each is made of, what it names, and how to see that it ran."""

import ast
import io
import math
import operator
import re
import tokenize
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from opcov.records.gate import Span, entering, whole_line

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_BLOCKS = ("body", "orelse", "finalbody", "handlers", "cases")
# As coverage.py has it.
_PRAGMA = re.compile(r"#\s*pragma[:\s]?\s*no\s*cover", re.IGNORECASE)
_DTYPE = re.compile(r"bool|(u?int|b?float|complex)\d+(_e\w+)?")
_OP = re.compile(r"\baten(?:\.|::)(\w+)")
_ARITHMETIC: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Pow: operator.pow,
    ast.LShift: operator.lshift,
}


@dataclass(frozen=True)
class Mention:
    kind: Literal["number", "dtype", "word", "op"]
    value: int | float | str
    line: int


@dataclass(frozen=True)
class Statement:
    """A simple statement, or the head of a compound one."""

    file: str
    first: int
    last: int
    # The blocks that it is nested in, and its code without comments or layout.
    place: str
    text: str
    # It has run once any of these has.
    spans: frozenset[Span]
    # Its expressions that need not run when it does, each with its code.
    arms: tuple[tuple[Span, str], ...] = ()
    # What it names, and what the conditions around it do.
    mentions: tuple[Mention, ...] = ()
    guards: tuple[Mention, ...] = ()
    # The first line of the outermost function that it is in, or is the head of.
    function: int | None = None
    is_definition: bool = False
    # It sets something up in another library, with an effect that no table shows.
    configures: bool = False
    # It need not run: it leaves no code, leads only to a `raise`, or is marked so.
    is_excused: bool = False
    # Of a changed statement, the first line that differs.
    line: int = 0


def without_prose(file: str, content: bytes) -> str:
    """All of a file that running it can depend on."""
    tree = ast.parse(content, file)
    for node in ast.walk(tree):
        if isinstance(body := getattr(node, "body", None), list):
            body[:] = [each for each in body if not _is_prose(each)]
    return ast.dump(tree)


def statements(file: str, content: bytes) -> list[Statement]:
    return list(_Reader(file, content).statements())


class _Reader:
    def __init__(self, file: str, content: bytes) -> None:
        self._file, self._tree, package = file, ast.parse(content, file), file.partition("/")[0]
        self._foreign = {
            (alias.asname or alias.name).partition(".")[0]
            for node in self._tree.body
            if isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0)
            for alias in node.names
            if (getattr(node, "module", None) or alias.name).partition(".")[0] != package
        }
        tokens = (
            tokenize.tokenize(io.BytesIO(content).readline) if b"cover" in content.lower() else ()
        )
        comments = (token for token in tokens if token.type == tokenize.COMMENT)
        self._pragmas = {token.start[0] for token in comments if _PRAGMA.search(token.string)}
        self._numbers: dict[str, int | float] = {}
        for node in self._tree.body:
            if (name := _assigned(node)) and (value := _number(vars(node)["value"], self._numbers)):
                self._numbers[name] = value
        # By name, the lines of functions that read it.
        self._readers: dict[str, set[Span]] = {}
        functions = (node for node in ast.walk(self._tree) if isinstance(node, _FUNCTIONS))
        for part in (part for each in functions for line in each.body for part in ast.walk(line)):
            if isinstance(part, ast.Name):
                self._readers.setdefault(part.id, set()).add(whole_line(file, part.lineno))

    def statements(self) -> Iterator[Statement]:
        return self._inside(self._tree, "", None, (), False)

    def _inside(
        self,
        node: Any,
        place: str,
        function: int | None,
        guards: tuple[Mention, ...],
        excused: bool,
    ) -> Iterator[Statement]:
        end = getattr(node, "lineno", 0)
        for block in _BLOCKS:
            children: list[Any] = [each for each in getattr(node, block, ()) if not _is_prose(each)]
            if not children:
                continue
            # A marked `else:` or `finally:` lies between two blocks.
            start = _first_line(children[0])
            is_marked = block != "body" and not self._pragmas.isdisjoint(range(end + 1, start))
            is_for_types = block == "body" and "TYPE_CHECKING" in ast.dump(
                getattr(node, "test", ast.Pass())
            )
            is_spared = excused or is_marked or is_for_types or _only_raises(children)
            for child in children:
                found = self._statement(child, f"{place}/{block}", function, guards, is_spared)
                yield found
                is_guard = isinstance(child, ast.If | ast.While | ast.Match | ast.match_case)
                is_hidden = is_spared or self._is_marked(found.first, found.last)
                inner = guards + found.mentions * is_guard
                yield from self._inside(child, found.place, found.function, inner, is_hidden)
                # What follows an `if` may run only because that did not return.
                guards += found.mentions * (is_guard and function is not None)
            end = getattr(children[-1], "end_lineno", end)

    def _statement(
        self,
        node: Any,
        place: str,
        function: int | None,
        guards: tuple[Mention, ...],
        excused: bool,
    ) -> Statement:
        file, head, is_function = self._file, _head(node), isinstance(node, _FUNCTIONS)
        is_compound, first = any(hasattr(node, name) for name in _BLOCKS), _first_line(node)
        parts = [part for each in head for part in ast.walk(each)]
        ends = (getattr(part, "end_lineno", 0) for part in (parts if is_compound else [node]))
        last = max(getattr(node, "lineno", first), *ends, 0)
        spans = {whole_line(file, line) for line in range(first, last + 1)}
        if is_function:
            spans = {entering(file, first)}
        elif place == "/body":
            # A constant has been tested only once something has read it.
            spans = self._readers.get(_assigned(node) or "", spans)
        named = (type(node).__name__, getattr(node, "name", ""), *map(ast.dump, head))
        is_silent = isinstance(node, ast.Global | ast.Nonlocal | ast.Try | ast.Raise) or (
            isinstance(node, ast.AnnAssign) and node.value is None
        )
        is_refusal = isinstance(node, ast.ExceptHandler | ast.match_case) or is_function
        body = [each for each in getattr(node, "body", ()) if not _is_prose(each)]
        return Statement(
            file,
            first,
            last,
            place,
            f"{place} {named if is_compound else ast.dump(node)}",
            frozenset(spans),
            tuple((_span(file, arm), ast.dump(arm)) for part in parts for arm in _arms(part)),
            () if isinstance(node, ast.Raise) else tuple(self._mentions(head)),
            guards,
            function or (first if is_function else None),
            is_function and not function,
            function is None and _root(node) in self._foreign,
            excused
            or is_silent
            or self._is_marked(first, last)
            or (is_refusal and (not body or _only_raises(body))),
            first,
        )

    def _is_marked(self, first: int, last: int) -> bool:
        return not self._pragmas.isdisjoint(range(first, last + 1))

    def _mentions(self, nodes: Iterable[ast.AST]) -> Iterator[Mention]:
        for node in nodes:
            line = getattr(node, "lineno", 0)
            name = getattr(node, "attr", None) or getattr(node, "value", None)
            if (number := _number(node, self._numbers)) is not None:
                yield Mention("number", number, line)
            elif isinstance(name, str) and (op := _OP.search(ast.unparse(node))):
                yield Mention("op", f"aten.{op[1]}", line)
            elif isinstance(name, str) and _DTYPE.fullmatch(name.rstrip("_")):
                yield Mention("dtype", name.rstrip("_"), line)
            elif isinstance(node, ast.Constant) and isinstance(name, str) and name.isidentifier():
                yield Mention("word", name, line)
            else:
                yield from self._mentions(ast.iter_child_nodes(node))


def _number(node: ast.AST | None, known: Mapping[str, int | float]) -> int | float | None:
    match node:
        case ast.Constant(int(value) | float(value)) if not isinstance(value, bool):
            return value if abs(value) < 1e300 else None
        case ast.Name(name):
            return known.get(name)
        case ast.BinOp(left, op, right) if type(op) in _ARITHMETIC:
            a, b = _number(left, known), _number(right, known)
            is_growing = isinstance(op, ast.Pow | ast.LShift)
            if a is None or b is None or (is_growing and (abs(b) > 128 or not 0 < a < 128)):
                return None
            if isinstance(op, ast.LShift) and not (isinstance(a + b, int) and b >= 0):
                return None
            value = _ARITHMETIC[type(op)](a, b)
            return value if abs(value) < 1e300 and math.isfinite(value) else None
    return None


def _assigned(node: ast.AST) -> str | None:
    match node:
        case ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name)):
            return name
    return None


def _arms(node: ast.AST) -> Sequence[ast.expr]:
    if isinstance(node, ast.IfExp):
        return node.body, node.orelse
    return [node.body] if isinstance(node, ast.Lambda) else []


def _span(file: str, node: ast.expr) -> Span:
    return file, node.lineno, node.col_offset, node.end_lineno or 0, node.end_col_offset or 0


def _first_line(node: Any) -> int:
    """A `case` has no line of its own, and decorators come before their function's."""
    parts = (node, *getattr(node, "decorator_list", ()), getattr(node, "pattern", None))
    return min(part.lineno for part in parts if part and hasattr(part, "lineno"))


def _is_prose(node: ast.AST) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _only_raises(block: Sequence[ast.AST]) -> bool:
    if not isinstance(block[-1], ast.Raise):
        return False
    ways_out = (ast.Return, ast.Break, ast.Continue, ast.Yield, *_FUNCTIONS)
    leaves = any(isinstance(part, ways_out) for each in block for part in ast.walk(each))
    return not leaves


def _head(node: ast.AST) -> list[ast.AST]:
    """The parts of a statement that are not its blocks. A function's annotations are left out."""
    if isinstance(node, _FUNCTIONS):
        for parameter in ast.walk(node.args):
            if isinstance(parameter, ast.arg):
                parameter.annotation = None
        return [*node.decorator_list, node.args]
    fields = (value for name, value in ast.iter_fields(node) if name not in _BLOCKS)
    parts = (part for value in fields for part in (value if isinstance(value, list) else [value]))
    return [part for part in parts if isinstance(part, ast.AST)]


def _root(node: ast.AST) -> str | None:
    """The name that a call statement, or an assignment to an attribute or item, starts from."""
    match node:
        case ast.Expr(ast.Call() as value) | ast.Assign(
            [ast.Attribute() | ast.Subscript() as value]
        ):
            inner: ast.AST = value
            while isinstance(inner, ast.Call | ast.Attribute | ast.Subscript):
                inner = inner.func if isinstance(inner, ast.Call) else inner.value
            return getattr(inner, "id", None)
    return None
