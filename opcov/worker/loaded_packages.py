"""Which packages and native libraries this process has loaded."""

import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import opcov
from opcov.backends import package_digests
from opcov.records.jobs import Loaded


class Loads:
    """Each package is named by its root: its top folder, or its one file."""

    def __init__(self) -> None:
        self._modules: set[str] = set()
        self._latest = (0, "")
        self._files: set[str] = set()
        self._roots: set[str] = set()
        # torch writes a module of its own to the scratch folder, and a gate's builds lie there.
        own = (os.path.dirname(opcov.__file__), os.environ.get("OPCOV_SCRATCH"))
        self._own = {form for path in own if path for form in (path, os.path.realpath(path))}

    def take(self) -> Loaded:
        """What was loaded since the last time."""
        # This follows every job, and most import nothing.
        if (latest := (len(sys.modules), next(reversed(sys.modules)))) == self._latest:
            return Loaded()
        self._latest, names = latest, sys.modules.keys() - self._modules
        self._modules |= names
        modules = (getattr(sys.modules.get(name), "__dict__", {}).get("__file__") for name in names)
        files = {file for file in modules if isinstance(file, str) and os.path.isabs(file)}
        roots, changed, began = [], None, package_digests.started_ns()
        for group in (files, set(_mapped())):
            for root, file in sorted((_root(file), file) for file in group - self._files):
                self._files.add(file)
                if _is_under(file, self._own):
                    continue
                changed = file if _has_changed(file, began) else changed
                if root not in self._roots and not _is_under(root, self._roots):
                    roots.append(root)
                    self._roots |= {root, os.path.realpath(root)}
        return Loaded(tuple(roots), changed and f"{changed} changed during the run")


def _mapped() -> Iterator[str]:
    """Native libraries, which need not lie in any package. Only Linux lists them."""
    with contextlib.suppress(OSError), open("/proc/self/maps", errors="surrogateescape") as maps:
        for line in maps:
            match line.rstrip("\n").split(maxsplit=5):
                case [_, access, _, _, _, path] if "x" in access and path.startswith("/"):
                    if not path.startswith(("/dev/", "/memfd:")):
                        yield path.removesuffix(" (deleted)")


def _root(file: str) -> str:
    if package_digests.is_standard(file):
        return package_digests.STANDARD_LIBRARY
    return _package(os.path.dirname(file)) or file


@functools.cache
def _package(folder: str) -> str | None:
    """The outermost package that holds a folder, or the archive that it is in."""
    parent = os.path.dirname(folder)
    if (
        parent == folder
        or folder in sys.path
        or os.path.basename(folder) in package_digests.SITE_FOLDERS
    ):
        return folder if os.path.isfile(folder) else None
    is_package = os.path.exists(os.path.join(folder, "__init__.py"))
    if is_package and not os.path.exists(os.path.join(parent, "__init__.py")):
        # Only a folder on the path can lead to it through a namespace.
        return (_package(parent) if _is_under(parent, set(sys.path)) else None) or folder
    return _package(parent)


def _is_under(path: str, roots: set[str]) -> bool:
    # Installed packages may lie below the standard library, and are no part of it.
    parents = map(str, Path(path).parents)
    return any(parent in roots and parent != package_digests.STANDARD_LIBRARY for parent in parents)


def _has_changed(file: str, began: int) -> bool:
    try:
        return package_digests.changed_ns(os.stat(file)) >= began
    except OSError:
        return False
