"""Digests of values and files, by which a cached result is known to be still true."""

import functools
import hashlib
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType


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


@functools.cache
def short_path(filename: str) -> str:
    """A file's path from the folder that its package was imported from."""
    path = Path(filename)
    packages = [parent for parent in path.parents if (parent / "__init__.py").exists()]
    return str(path.relative_to(packages[-1].parent)) if packages else path.name
