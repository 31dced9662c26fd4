"""Digests of a backend's code, by which a cached verdict is known to be still true.

A Python backend's code falls into the functions that only its table of lowerings leads to, and
the core: all the rest, with whatever it names. Reading the source, not watching it run, keeps this
true where JAX's caches skip Python that an earlier case ran.
"""

import ast
import builtins
import functools
import gc
import hashlib
import inspect
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

# Decorators that do no more than wrap or register the function that they are given.
_CONTAINED = re.compile(r"(op|register_function|op_base\.\w+)(\(.*)?", re.DOTALL)
# Code that uses these can reach a function without naming it.
_REFLECTION = frozenset(("globals", "eval", "exec", "getmembers", "import_module", "modules"))
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


def files_of(module: ModuleType) -> list[Path]:
    """A package's files, and the compiled modules that lie beside it under a private name."""
    file = Path(module.__file__ or "")
    if file.name != "__init__.py":
        return [file]
    inside = (p for p in file.parent.rglob("*") if p.is_file() and "__pycache__" not in p.parts)
    return sorted(path for path in inside if not path.name.startswith("."))


def digest_files(paths: Iterable[Path]) -> str:
    total = hashlib.sha1(usedforsecurity=False)
    for path in paths:
        total.update(path.name.encode())
        with path.open("rb") as file:
            while block := file.read(1 << 22):
                total.update(block)
    return total.hexdigest()


class SourceTree:
    """A Python package whose lowerings are top-level functions in one folder."""

    def __init__(self, package: ModuleType, folder: str) -> None:
        self._root = Path(package.__file__ or "").parent.parent
        self._folder = Path(package.__file__ or "").parent / folder
        self._contents = {path: path.read_bytes() for path in files_of(package)}
        # Definitions by name, whatever their file, since a name is all that a caller shows.
        self._units: dict[str, list[tuple[str, ast.FunctionDef]]] = defaultdict(list)
        self._core: list[tuple[str, Any]] = []
        self._owners: dict[tuple[str, int], str] = {}
        self._claimed: set[str] = set()
        # For the `file:line` of each function, a name that edits elsewhere leave alone.
        self.anchors: dict[str, str] = {}

    def parse(self) -> None:
        if self._core or self._units:
            return
        counts = Counter[str]()
        for path, content in self._contents.items():
            file = str(path.relative_to(self._root))
            try:
                statements = ast.parse(content).body if path.suffix == ".py" else None
            except (SyntaxError, ValueError):
                statements = None
            if statements is None:
                self._core.append((file, hashlib.sha256(content).hexdigest()))
            for node in statements or ():
                owner = ""
                if path.parent == self._folder and _stands_alone(node):
                    assert isinstance(node, ast.FunctionDef)
                    owner = node.name
                    self._units[owner].append((file, node))
                else:
                    self._core.append((file, node))
                for line in _first_lines(node):
                    counts[owner] += 1
                    self.anchors.setdefault(f"{file}:{line}", f"{owner}#{counts[owner]}")
                    self._owners[str(path), line] = owner

    def digest_of(self, implementation: object) -> str:
        """Covers the functions behind one entry of the table, and all that they name."""
        codes = list(_code_behind(implementation))
        owners = [self._owners.get((code.co_filename, code.co_firstlineno)) for code in codes]
        self._claimed.update(filter(None, owners))
        foreign = (code.co_filename for code, o in zip(codes, owners, strict=True) if o is None)
        names = [code.co_name for code in codes]
        return digest(names, self._reach(filter(None, owners)), list(map(_digest_file, foreign)))

    def core_digest(self) -> str:
        """Call this after `digest_of` has seen the whole table."""
        nodes = [node for _, node in self._core if isinstance(node, ast.AST)]
        names = {name for node in nodes for name in _names(node)}
        for name, definitions in self._units.items():
            decorators = [each for _, node in definitions for each in node.decorator_list]
            names.update(name for each in decorators for name in _names(_callee(each)))
            if name in vars(builtins) or (decorators and name not in self._claimed):
                names.add(name)
        everything = names.union(*(self._unit(name)[1] for name in self._units))
        if self._is_reflective():
            names.update(self._units)
        core = [(file, _dump(node)) for file, node in self._core]
        variables = {name: os.environ[name] for name in sorted(everything & os.environ.keys())}
        return digest(core, self._reach(names), variables)

    def core_by_file(self) -> dict[str, str]:
        shares = defaultdict(list)
        for file, node in self._core:
            shares[file].append(_dump(node))
        return {file: digest(share) for file, share in shares.items()}

    def whole_digest(self) -> str:
        return digest([hashlib.sha256(content).digest() for content in self._contents.values()])

    def _is_reflective(self) -> bool:
        modules = {Path(file).stem for found in self._units.values() for file, _ in found}
        nodes = [*self._core, *(pair for found in self._units.values() for pair in found)]
        for file, statement in nodes:
            is_near = (self._root / file).parent == self._folder
            for node in ast.walk(statement) if isinstance(statement, ast.AST) else ():
                match node:
                    case ast.Name(name) | ast.Attribute(_, name) if is_near and name in _REFLECTION:
                        return True
                    case ast.Call(ast.Name("getattr" | "vars"), [first, *_]):
                        if ast.unparse(first).rpartition(".")[2] in modules:
                            return True
        return False

    @functools.cache  # noqa: B019
    def _unit(self, name: str) -> tuple[str, set[str]]:
        definitions = self._units[name]
        # What a decorator is given says where the function is registered, which the table shows.
        parts = (part for _, node in definitions for part in (node.args, *node.body))
        names = {each for part in parts for each in _names(part)}
        for _, node in definitions:
            for decorator in node.decorator_list:
                names.update(n.id for n in ast.walk(decorator) if isinstance(n, ast.Name))
        return digest([(file, ast.dump(node)) for file, node in definitions]), names

    def _reach(self, names: Iterable[str]) -> list[tuple[str, str]]:
        found, pending = {}, list(names)
        while pending:
            name = pending.pop()
            if name in self._units and name not in found:
                found[name], named = self._unit(name)
                pending += named
        return sorted(found.items())


@functools.cache
def _dump(node: ast.AST | str) -> str:
    return ast.dump(node) if isinstance(node, ast.AST) else node


def _stands_alone(node: ast.stmt) -> bool:
    """Whether defining this function can have no effect but to register it."""
    if not isinstance(node, ast.FunctionDef) or node.name.startswith("__"):
        return False
    given = (part for each in node.decorator_list for part in ast.iter_child_nodes(each))
    evaluated = (inner for part in (node.args, *given) for inner in ast.walk(part))
    is_plain = not any(isinstance(inner, ast.Call | ast.NamedExpr) for inner in evaluated)
    is_pure = not any(isinstance(inner, ast.Global) for inner in ast.walk(node))
    return (
        is_plain
        and is_pure
        and all(_CONTAINED.fullmatch(ast.unparse(d)) for d in node.decorator_list)
    )


def _callee(decorator: ast.expr) -> ast.expr:
    return decorator.func if isinstance(decorator, ast.Call) else decorator


def _names(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        match node:
            case (
                ast.Name(name) | ast.Attribute(_, name) | ast.alias(name) | ast.Constant(str(name))
            ):
                yield name
            case ast.FunctionDef(name) | ast.ClassDef(name):
                yield name


def _first_lines(tree: ast.AST) -> Iterator[int]:
    for node in ast.walk(tree):
        if isinstance(node, _FUNCTIONS):
            yield min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))


def _code_behind(root: object) -> Iterator[CodeType]:
    """The functions that an object calls or holds, through wrappers, partials and closures."""
    seen, pending = set(), [(root, 0)]
    while pending:
        value, depth = pending.pop()
        is_library = type(value).__module__.startswith("torch.") or isinstance(
            value, ModuleType | type
        )
        if id(value) in seen or is_library or depth > 8:
            continue
        seen.add(id(value))
        held = gc.get_referents(value)
        if inspect.isfunction(value):
            yield value.__code__
            held = [value.__closure__, vars(value), value.__defaults__]
        pending += [(inner, depth + 1) for inner in held]


@functools.cache
def _digest_file(filename: str) -> str:
    return digest_files([Path(filename)]) if os.path.isfile(filename) else filename


@functools.cache
def short_path(filename: str) -> str:
    """A file's path from the folder that its package was imported from."""
    path = Path(filename)
    packages = [parent for parent in path.parents if (parent / "__init__.py").exists()]
    return str(path.relative_to(packages[-1].parent)) if packages else path.name
