"""Compiling a script, and the modules beside it, so that opcov sees their loops and calls."""

import ast
import contextlib
import re
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from opcov.tracers.programs import loops, method_calls

# What rewritten code finds among its globals.
HELPERS = {
    f"_opcov_{each.__name__}": each
    for each in (loops.rounds, loops.forever, loops.operand, loops.outcome, method_calls.method)
}
_COMPILERS = re.compile("jit|compile|kernel")
# Calls that do no tensor work, unless their arguments do.
_IDLE = re.compile(
    r"print|len|str|repr|exit|sys\.exit|time\..*|log(ger|ging)?\..*"
    r"|.*\.(append|format|write|flush|close|info|debug|warn|warning|error)"
)
_EXITS = (ast.Continue, ast.Break, ast.Return, ast.Raise)
_ORDERS = (ast.Eq, ast.NotEq, ast.Lt, ast.LtE, ast.Gt, ast.GtE, ast.In, ast.NotIn)


def rewritten(path: Path, folder: Path) -> CodeType:
    tree = ast.parse(path.read_bytes(), str(path))
    tree = _Rewriter(str(path.relative_to(folder))).visit(tree)
    return compile(ast.fix_missing_locations(tree), str(path), "exec", dont_inherit=True)


def is_own(file: str, folder: Path) -> bool:
    """Whether a file is the user's, and no library that happens to be installed in their folder."""
    path = Path(file)
    is_library = "-packages/" in file or any(
        map(path.is_relative_to, (sys.prefix, sys.base_prefix))
    )
    return path.is_relative_to(folder) and not is_library


@contextlib.contextmanager
def rewriting_imports(folder: Path) -> Iterator[None]:
    class Loader(SourceFileLoader):
        def get_code(self, fullname: str) -> CodeType:
            return rewritten(Path(self.path), folder)

        def exec_module(self, module: ModuleType) -> None:
            vars(module).update(HELPERS)
            super().exec_module(module)

    class Finder(PathFinder):
        @classmethod
        def find_spec(
            cls, fullname: str, path: Any = None, target: Any = None
        ) -> ModuleSpec | None:
            spec = PathFinder.find_spec(fullname, path, target)
            is_source = spec is not None and type(spec.loader) is SourceFileLoader
            if spec and is_source and is_own(spec.origin or "", folder):
                spec.loader = Loader(fullname, spec.origin or "")
                return spec
            return None

    finders: list[Any] = sys.meta_path
    finders.insert(finders.index(PathFinder), Finder)
    try:
        yield
    finally:
        finders.remove(Finder)


class _Rewriter(ast.NodeTransformer):
    def __init__(self, file: str) -> None:
        self._file = file

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        # A model's own loops take no steps, and compilers are to see their code as it is.
        is_compiled = any(_COMPILERS.search(ast.unparse(each)) for each in node.decorator_list)
        return node if node.name == "forward" or is_compiled else self.generic_visit(node)

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.func, ast.Attribute):
            node.func = ast.copy_location(_call("method", node.func), node.func)
        return node

    def visit_For(self, node: ast.For) -> ast.AST:
        collects = _collects(node)
        self.generic_visit(node)
        node.iter = _call("rounds", node.iter, f"{self._file}:{node.lineno}", collects)
        return node

    def visit_While(self, node: ast.While) -> ast.AST:
        test, node.test, collects = node.test, ast.Constant(True), _collects(node)
        self.generic_visit(node)
        node.test = test
        if node.orelse:
            return node
        leave = ast.If(ast.UnaryOp(ast.Not(), test), [ast.Break()], [])
        forever = _call("forever", f"{self._file}:{node.lineno}", collects)
        loop = ast.For(ast.Name("_opcov_round", ast.Store()), forever, [leave, *node.body], [])
        return ast.copy_location(loop, node)

    def visit_If(self, node: ast.If) -> ast.AST:
        # What follows an `if` that leaves is its other arm.
        leaves = [bool(arm) and isinstance(arm[-1], _EXITS) for arm in (node.body, node.orelse)]
        works = (_may_work(node.body) or leaves[1], _may_work(node.orelse) or leaves[0])
        return self._branch(node, works)

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        return self._branch(node, (_may_work([node.body]), _may_work([node.orelse])))

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        """Such as a flag that is set here, and tested elsewhere."""
        is_order = all(isinstance(op, _ORDERS) for op in node.ops)
        return self._watched(node, (True, False), is_test=False) if is_order else node

    def _branch(self, node: ast.If | ast.IfExp, works: tuple[bool, bool]) -> ast.AST:
        test, node.test = node.test, ast.Constant(True)
        self.generic_visit(node)
        wanted = tuple(each for each, does in zip((True, False), works, strict=True) if does)
        node.test = self._watched(test, wanted, is_test=True) if wanted else test
        return node

    def _watched(self, test: ast.expr, wanted: tuple[bool, ...], is_test: bool) -> ast.expr:
        place = f"{self._file}:{test.lineno}:{test.col_offset}"
        operands = _Operands(place)
        inner = operands.visit(test) if is_test else operands.generic_visit(test)
        return ast.copy_location(_call("outcome", inner, place, wanted, is_test), test)


class _Operands(ast.NodeTransformer):
    """Has each value that goes into a condition noted."""

    def __init__(self, place: str) -> None:
        self._place = place

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.Lambda | ast.JoinedStr | ast.comprehension):
            return node
        if isinstance(node, ast.Call):
            node.args = list(map(self.visit, node.args))
        elif not isinstance(node, ast.Attribute):
            self.generic_visit(node)
        is_computed = isinstance(node, ast.Call | ast.Compare)
        if is_computed or isinstance(getattr(node, "ctx", None), ast.Load):
            is_value = not isinstance(node, ast.Starred | ast.Tuple | ast.List)
            noted = _call("operand", node, self._place, is_computed)
            return ast.copy_location(noted, node) if is_value else node
        return node


def _may_work(block: Sequence[ast.AST]) -> bool:
    """Whether it may call on a tensor. Counting, logging and raising are taken not to."""

    def may_work(node: ast.AST) -> bool:
        if isinstance(node, ast.Raise):
            return False
        if isinstance(node, ast.Call) and not _IDLE.fullmatch(ast.unparse(node.func)):
            return True
        if isinstance(node, ast.BinOp | ast.AugAssign):
            parts = ast.iter_child_nodes(node)
            if not any(isinstance(part, ast.Constant | ast.JoinedStr) for part in parts):
                return True
        is_write = isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store)
        return is_write or any(map(may_work, ast.iter_child_nodes(node)))

    return any(map(may_work, block))


def _collects(loop: ast.AST) -> bool:
    def adds(node: ast.AST) -> bool:
        is_method = isinstance(node, ast.Attribute) and node.attr in ("append", "extend", "cat")
        # As in `+= [x]` and `+= x.tolist()`.
        return is_method or (isinstance(node, ast.AugAssign) and "list" in ast.dump(node).lower())

    return any(map(adds, ast.walk(loop)))


def _call(helper: str, *arguments: Any) -> ast.Call:
    given = [each if isinstance(each, ast.expr) else ast.Constant(each) for each in arguments]
    return ast.Call(ast.Name(f"_opcov_{helper}", ast.Load()), given, [])
