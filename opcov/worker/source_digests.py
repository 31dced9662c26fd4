"""Which code an interpreter would test, in a form that can be compared between machines.

Nothing here imports torch, since the machine that sends work to a cluster may have no backend.
"""

import os
import pkgutil
import sys
from collections.abc import Callable, Iterable
from typing import Any

import opcov
from opcov.backends import interpreter_startup, package_digests
from opcov.backends.fingerprint import digest
from opcov.records.jobs import Source, SourcesJob

# No verdict depends on these parts of opcov. Every other file counts as the judge.
_DOWNSTREAM = ("cli", "fixing", "gate", "reports", "results")
_LIBRARIES = ("torch", "torchvision", "jax", "jaxlib", "flax", "numpy")
_COMPILED = (".so", ".dylib")


def judge(memory: str | None = None) -> package_digests.Contents:
    own = os.path.dirname(opcov.__file__)
    return package_digests.read(own, memory, suffixes=(".py",), skipped=_DOWNSTREAM)


class Chosen:
    """A server's handler that greets with the code which the user has chosen on this machine."""

    def __init__(self, packages: tuple[str, ...], imports: tuple[str, ...], is_named: bool) -> None:
        """Naming an interpreter chooses its libraries and binaries too."""
        self._packages, self._imports, self._is_named = packages, imports, is_named

    def start(self) -> dict[str, Source]:
        folders = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
        others = {*_LIBRARIES, *(module.name for module in pkgutil.iter_modules(folders))}
        found = {}
        for name in sorted({*self._packages, *self._imports, *others} - {opcov.__name__}):
            roots = package_digests.locate(name)
            is_plain = all(map(package_digests.is_installed, roots))
            if name in self._packages and is_plain and os.path.isfile(f"{name}/__init__.py"):
                roots, is_plain = [os.path.abspath(name)], False
            is_plain = is_plain and not self._is_named
            is_needed = name in (*self._packages, *self._imports)
            # A released library differs between a CPU and an accelerator, as binaries do.
            if roots and (is_needed or not is_plain):
                found[name] = _source(roots, is_needed, with_binaries=not is_plain)
        return found | _always()

    def run(self, job: Any, notify: Callable[[Any], None]) -> None:
        """It takes no jobs."""


def run_sources(backend: object, job: SourcesJob) -> dict[str, Source]:
    """The node's side of each of the client's sources, as far as its backend has loaded them."""
    loaded = {name: s for name, s in job.chosen.items() if name in sys.modules}
    found = {
        n: _source(package_digests.locate(n), True, bool(s.binaries)) for n, s in loaded.items()
    }
    return found | _always()


def _always() -> dict[str, Source]:
    found = {opcov.__name__: Source(os.path.dirname(opcov.__file__), judge().digest)}
    if patches := interpreter_startup.patches():
        digests = [package_digests.read(path).digest for path in patches]
        found["start-up code"] = Source(", ".join(patches), digest(digests))
    return found


def _source(roots: Iterable[str], is_needed: bool, with_binaries: bool) -> Source:
    def read(suffixes: tuple[str, ...]) -> str:
        return digest(
            [package_digests.read(root, None, suffixes=suffixes).digest for root in roots]
        )

    binaries = read(_COMPILED) if with_binaries else ""
    return Source(", ".join(roots), read((".py",)), binaries, is_needed)
