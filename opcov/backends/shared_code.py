"""The part of a Python backend's source on which any cached verdict may rest.

Most of a backend is top-level functions that only its table of lowerings leads to, and an edit to
one outdates just the verdicts that looked it up. All the rest is shared. What a function leads to
is for `reachable_code` to say, here as in the gate.
"""

import ast
import hashlib
import os
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path
from types import ModuleType

from opcov.backends.fingerprint import digest, files_of
from opcov.backends.reachable_code import Reach
from opcov.backends.source_lines import start_of

# Decorators that do no more than wrap or register the function that they are given.
_CONTAINED = re.compile(r"(op|register_function|op_base\.\w+)(\(.*)?", re.DOTALL)
# Code that uses these can reach a function without naming it.
_REFLECTION = frozenset(("globals", "eval", "exec", "getmembers", "import_module", "modules"))
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)


class SourceTree:
    """A Python package whose lowerings are top-level functions in one folder."""

    def __init__(self, package: ModuleType, folder: str) -> None:
        self.root = Path(package.__file__ or "").parent.parent
        self._folder = f"{package.__name__}/{folder}"
        self._contents = {
            str(path.relative_to(self.root)): path.read_bytes() for path in files_of(package)
        }

    def whole_digest(self) -> str:
        return digest([hashlib.sha256(content).digest() for content in self._contents.values()])

    def shared_code(self, reach: Reach) -> "SharedCode":
        """`reach` must not enter the table of lowerings."""
        return SharedCode(self._contents, self._folder, reach)


class SharedCode:
    """Digests of what is shared, and names for the functions that outlast edits elsewhere."""

    def __init__(self, contents: dict[str, bytes], folder: str, reach: Reach) -> None:
        statements = {file: _statements(file, content) for file, content in contents.items()}
        near = {file for file in contents if os.path.dirname(file) == folder}
        can_split = near & set(reach.files()) if not _is_reflective(statements, near) else set()
        shared: dict[str, list[ast.stmt]] = defaultdict(list)
        own: list[tuple[str, ast.FunctionDef]] = []
        counts = Counter[str]()
        # For the `file:line` of each function, a name that edits elsewhere leave alone.
        self.anchors: dict[str, str] = {}
        for file, node in ((file, n) for file, nodes in statements.items() for n in nodes):
            owner = ""
            if file in can_split and isinstance(node, ast.FunctionDef) and _stands_alone(node):
                owner = node.name
                own.append((file, node))
            else:
                shared[file].append(node)
            for function in (each for each in ast.walk(node) if isinstance(each, _FUNCTIONS)):
                counts[owner] += 1
                self.anchors.setdefault(f"{file}:{start_of(function)}", f"{owner}#{counts[owner]}")
        self.by_file = {file: digest(*map(ast.dump, nodes)) for file, nodes in shared.items()}
        # Shared code may lie in a file that is not imported yet, so it goes by names.
        decorators = (_callee(each) for _, node in own for each in node.decorator_list)
        named = {*_names(*decorators), *(n for nodes in shared.values() for n in _names(*nodes))}
        called = [vars(_module(file)).get(node.name) for file, node in own if node.name in named]
        everything = named.union(_names(*(node for _, node in own)))
        variables = {name: os.environ[name] for name in sorted(everything & os.environ.keys())}
        self.digest = digest(self.by_file, reach.of(called)[0], variables)


def _statements(file: str, content: bytes) -> list[ast.stmt]:
    """A file that is not Python counts as one statement, which holds its digest."""
    try:
        if file.endswith(".py"):
            return ast.parse(content).body
    except (SyntaxError, ValueError):
        pass
    return [ast.Expr(ast.Constant(hashlib.sha256(content).digest()))]


def _module(file: str) -> ModuleType:
    return sys.modules[file.removesuffix(".py").removesuffix("/__init__").replace("/", ".")]


def _is_reflective(statements: dict[str, list[ast.stmt]], near: Collection[str]) -> bool:
    modules = {Path(file).stem for file in near}
    for file, nodes in statements.items():
        for node in (inner for each in nodes for inner in ast.walk(each)):
            match node:
                case ast.Name(name) | ast.Attribute(_, name) if name in _REFLECTION:
                    if file in near:
                        return True
                case ast.Call(ast.Name("getattr" | "vars"), [first, *_]):
                    if ast.unparse(first).rpartition(".")[2] in modules:
                        return True
    return False


def _stands_alone(node: ast.FunctionDef) -> bool:
    """Whether defining this function can have no effect but to register it."""
    given = (part for each in node.decorator_list for part in ast.iter_child_nodes(each))
    evaluated = (inner for part in (node.args, *given) for inner in ast.walk(part))
    is_plain = not any(isinstance(inner, ast.Call | ast.NamedExpr) for inner in evaluated)
    is_pure = not any(isinstance(inner, ast.Global) for inner in ast.walk(node))
    is_contained = all(_CONTAINED.fullmatch(ast.unparse(d)) for d in node.decorator_list)
    return is_plain and is_pure and is_contained and not node.name.startswith("__")


def _callee(decorator: ast.expr) -> ast.expr:
    return decorator.func if isinstance(decorator, ast.Call) else decorator


def _names(*trees: ast.AST) -> Iterator[str]:
    for node in (node for tree in trees for node in ast.walk(tree)):
        match node:
            case (
                ast.Name(name) | ast.Attribute(_, name) | ast.alias(name) | ast.Constant(str(name))
            ):
                yield name
