"""All that differs between a checkout and a ref, as far as it is built into a backend or run."""

import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

from opcov.gate.by_diff import cpp_diff, python_diff
from opcov.gate.by_diff.checkout import Repository, Tree, Versions

_PROSE = re.compile(r"\.(md|rst|pyi|typed|png|svg|jpg|gif|ipynb)$|(^|/)(LICENSE|CODEOWNERS)[^/]*$")
# Beside a package, these folders hold nothing that goes into it.
_APART = re.compile(r"(^|/)(docs?|tests?|examples?|benchmarks?|\.[^/]+)/|(^|/)\.git[^/]*$")
# What building a Python package reads, beside its Python.
_BUILT = re.compile(
    r"(^|/)(setup\.(py|cfg)|pyproject\.toml|MANIFEST\.in|requirements\.txt|CMakeLists\.txt"
    r"|meson\.build|Cargo\.(toml|lock)|BUILD(\.bazel)?)$|\.(c|cc|cpp|cu|cuh|h|hpp|pyx|pxd|rs|bzl)$"
)
_IMPORTED = re.compile(rb"(?m)^\s*(?:from|import)\s+(\w+)")


@dataclass(frozen=True)
class Change:
    # The ref as the user would recognise it, and the way from the repository's top to the trees.
    base: str
    prefix: str
    before: Tree
    after: Tree
    # Whether the backend is made of its files alone, so that a copy of them is a build.
    is_python: bool = True
    # The files that differ outside the trees and go into a build, from the repository's top.
    outside: Mapping[str, Versions] = field(default_factory=dict)

    @cached_property
    def python(self) -> python_diff.Diff:
        return python_diff.diff_of(self.before, self.after)

    @cached_property
    def cpp(self) -> cpp_diff.CppDiff:
        return cpp_diff.CppDiff() if self.is_python else cpp_diff.diff_of(self.before, self.after)

    @cached_property
    def others(self) -> dict[str, Versions]:
        """The changed files that are read as neither, from the repository's top."""
        known = (".py", *(() if self.is_python else cpp_diff.SOURCES))
        return dict(self.outside) | {
            self.prefix + file: (self.before.get(file, b""), self.after.get(file, b""))
            for file in sorted({*self.before, *self.after})
            if self.before.get(file) != self.after.get(file)
            and not (file.endswith(known) or _PROSE.search(file))
        }

    @property
    def needs_building(self) -> list[str]:
        """Those among them that a copy of the package does not take in."""
        return [file for file in self.others if file in self.outside or _BUILT.search(file)]

    @property
    def modules(self) -> tuple[str, ...]:
        tops = {file.partition("/")[0] for file in (*self.before, *self.after)}
        return tuple(sorted(top.removesuffix(".py") for top in tops))

    def __bool__(self) -> bool:
        return bool(self.python or self.cpp or self.others)


def change_of(repository: Repository, module: Path, ref: str, is_python: bool) -> Change:
    """`module` is the backend's package, or its one file."""
    commit, root = repository.merge_base(ref), module.parent
    base = commit[:12] if commit.startswith(ref) else f"{ref} ({commit[:12]})"
    if commit != repository.commit(ref):
        base = f"the merge base with {ref} ({commit[:12]})"
    names, prefix = (
        _with_neighbours(module) if is_python else {module.name},
        repository.prefix(root),
    )
    # A package in `src` is built from the folder above.
    project = prefix.removesuffix("src/")

    def is_built(file: str) -> bool:
        is_inside = any(PurePosixPath(file).is_relative_to(prefix + name) for name in names)
        if is_inside or not file.startswith(project) or _APART.search(file.removeprefix(project)):
            return False
        return bool(_BUILT.search(file)) if is_python else not _PROSE.search(file)

    outside = {
        file: (old, new)
        for file, (old, new) in repository.changed_files(commit, is_built).items()
        if not file.endswith("pyproject.toml") or _for_building(old) != _for_building(new)
    }
    trees = map(_without_tests, repository.trees(root, names, commit))
    return Change(base, prefix, next(trees), next(trees), is_python, outside)


def _without_tests(tree: Tree) -> Tree:
    """Some projects keep a module's tests beside it. One that other code names is no test."""
    tests = {file for file in tree if file.endswith("_test.py")}
    rest = b"\n".join(content for file, content in tree.items() if tests and file not in tests)
    unnamed = {file for file in tests if PurePosixPath(file).stem.encode() not in rest}
    return {file: content for file, content in tree.items() if file not in unnamed}


def _with_neighbours(module: Path) -> set[str]:
    """With the packages and files beside it that it imports, which are then the backend's too."""
    found, pending = {module.name}, [module]
    while pending:
        each = pending.pop()
        files = (file for file in (each, *each.rglob("*.py")) if file.is_file())
        for name in {n.decode() for file in files for n in _IMPORTED.findall(file.read_bytes())}:
            for entry, marker in ((name, f"{name}/__init__.py"), (f"{name}.py",) * 2):
                if entry not in found and (module.parent / marker).is_file():
                    found.add(entry)
                    pending.append(module.parent / entry)
    return found


def _for_building(pyproject: bytes) -> object:
    """Less its version, its prose and the settings of tools such as linters."""
    if sys.version_info < (3, 11):
        return pyproject
    import tomllib

    try:
        tables: dict[str, Any] = tomllib.loads(pyproject.decode())
    except ValueError:
        return pyproject
    system, project = tables.get("build-system", {}), tables.get("project", {})
    builder = system.get("build-backend", "setuptools").replace("_", "-")
    tools = {name: t for name, t in tables.get("tool", {}).items() if builder.startswith(name)}
    return system, tools, project.get("dependencies"), project.get("entry-points")
