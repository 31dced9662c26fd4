"""Which statements of a Python package a change touches. Comments and layout count for nothing."""

import ast
import difflib
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from opcov.errors import OpcovError
from opcov.gating.checkout import Tree
from opcov.records.aiming import Line

_PROSE = (".md", ".rst", ".pyi", ".typed")
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_BLOCKS = ("body", "orelse", "finalbody", "handlers", "cases")


@dataclass(frozen=True)
class Statement:
    """A simple statement, or the head of a compound one."""

    file: str
    first: int
    last: int
    # Its code and where it is nested, without comments or layout.
    text: str
    # The first line of the outermost function that it is in, or is the head of.
    function: int | None = None
    is_definition: bool = False
    # It sets something up in another library, with an effect that no table shows.
    configures: bool = False
    # Of a changed statement, the first line that differs.
    line: int = 0

    @property
    def lines(self) -> frozenset[Line]:
        return frozenset((self.file, line) for line in range(self.first, self.last + 1))


@dataclass(frozen=True)
class Diff:
    # In runs of statements that follow one another.
    runs: tuple[tuple[Statement, ...], ...] = ()
    # The statements that now stand where others were deleted, and the deleted ones.
    scars: tuple[Statement, ...] = ()
    deleted: tuple[Statement, ...] = ()
    # Changed files that are not Python, and so may bear on anything.
    data: tuple[str, ...] = ()

    @property
    def changed(self) -> list[Statement]:
        return [statement for run in self.runs for statement in run]

    def __bool__(self) -> bool:
        return bool(self.runs or self.deleted or self.data)

    def unexecuted(self, executed: Collection[Line]) -> list[tuple[Statement, Statement]]:
        """The first and last of each stretch of changed statements in functions that never ran."""
        found: list[tuple[Statement, Statement]] = []
        for run in self.runs:
            is_open = False
            for each in run:
                is_missed = each.function is not None and each.lines.isdisjoint(executed)
                if is_missed:
                    found.append((found.pop()[0] if is_open else each, each))
                is_open = is_missed
        return found


def diff_of(before: Tree, after: Tree) -> Diff:
    runs, scars, deleted, data = [], list[Statement](), list[Statement](), []
    for file in sorted({*before, *after}):
        if before.get(file) == after.get(file) or file.endswith(_PROSE):
            continue
        if not file.endswith(".py"):
            data.append(file)
            continue
        try:
            new = statements(file, after.get(file, b""))
        except (SyntaxError, ValueError) as error:
            raise OpcovError(f"{file} does not parse: {error}. Mend it first.") from None
        try:
            old = statements(file, before.get(file, b""))
        except (SyntaxError, ValueError):
            old = []
        lines = [tree.get(file, b"").splitlines() for tree in (before, after)]
        texts = [[each.text for each in side] for side in (old, new)]
        matcher = difflib.SequenceMatcher(None, texts[0], texts[1], autojunk=False)
        for tag, start, end, new_start, new_end in matcher.get_opcodes():
            if tag != "equal":
                deleted += old[start:end]
                known = {lines[0][n - 1] for each in old[start:end] for _, n in each.lines}
                run = (_placed(each, lines[1], known) for each in new[new_start:new_end])
                runs += [tuple(run)] * (new_end > new_start)
            if tag == "delete":
                near = new[max(new_start - 1, 0) : new_start + 1]
                scars += near[:1] if near[-1:] and near[-1].is_definition else near[-1:]
    return Diff(tuple(runs), tuple(scars), tuple(deleted), tuple(data))


def _placed(statement: Statement, lines: list[bytes], known: Collection[bytes]) -> Statement:
    """One statement may be a table of a hundred lines."""
    numbers = range(statement.first, statement.last + 1)
    new = (n for n in numbers if lines[n - 1] not in known and lines[n - 1].strip()[:1] not in b"#")
    return replace(statement, line=next(new, statement.first))


def statements(file: str, content: bytes) -> list[Statement]:
    tree, package = ast.parse(content, file), file.partition("/")[0]
    foreign = {
        (alias.asname or alias.name).partition(".")[0]
        for node in tree.body
        if isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0)
        for alias in node.names
        if (getattr(node, "module", None) or alias.name).partition(".")[0] != package
    }

    def walk(node: ast.AST, place: str, function: int | None) -> Iterator[Statement]:
        for block in _BLOCKS:
            for child in getattr(node, block, ()):
                if isinstance(child, ast.Expr) and isinstance(child.value, ast.Constant):
                    continue
                own = [part for part in _head(child) if hasattr(part, "lineno")]
                starts = [part.lineno for part in (child, *own) if hasattr(part, "lineno")]
                is_compound = any(hasattr(child, name) for name in _BLOCKS)
                ends = [vars(part)["end_lineno"] for part in (own if is_compound else [child])]
                first, is_function = min(starts), isinstance(child, _FUNCTIONS)
                inside = function or (first if is_function else None)
                head = (
                    type(child).__name__,
                    getattr(child, "name", ""),
                    *map(ast.dump, _head(child)),
                )
                text = f"{place}/{block} {head if is_compound else ast.dump(child)}"
                # These leave no code whose execution could be seen.
                is_silent = isinstance(child, ast.Global | ast.Nonlocal | ast.Try)
                yield Statement(
                    file,
                    first,
                    max(starts + ends),
                    text,
                    None if is_silent else inside,
                    is_function and not function,
                    inside is None and _root(child) in foreign,
                    first,
                )
                if is_compound:
                    # A renamed function is a change to its head alone.
                    yield from walk(child, f"{place}/{block}", inside)

    return list(walk(tree, "", None))


def _head(node: ast.AST) -> list[ast.AST]:
    """The parts of a statement that are not its blocks. A function's annotations are left out."""
    if isinstance(node, _FUNCTIONS):
        for parameter in ast.walk(node.args):
            if isinstance(parameter, ast.arg):
                parameter.annotation = None
        return [*node.decorator_list, node.args, *ast.iter_child_nodes(node.args)]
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
