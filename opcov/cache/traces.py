"""The traces of library models, kept for as long as no package that made them changes."""

import contextlib
import functools
import importlib.metadata
import os
import re
import sys
import time
from dataclasses import replace
from pathlib import Path

import msgspec

import opcov
from opcov.backends import interpreter_startup, package_digests
from opcov.cache.store import Store, digest
from opcov.formats.files import digests_folder
from opcov.records.options import Scope
from opcov.records.traces import Trace
from opcov.tracers.messages import Target
from opcov.tracers.target_kinds import KINDS


class KeptTraces:
    def __init__(self, scope: Scope, memory: int) -> None:
        self._began = time.time_ns()
        self._store = Store()
        # A model that is too large for the memory is made smaller.
        self._scope, self._memory = scope, memory
        self._read: dict[str, package_digests.Contents] = {}
        self._new: dict[str, bytes] = {}
        self._stamp = functools.cache(self._stamp_of)
        self._is_patched = functools.cache(lambda: bool(interpreter_startup.patches()))

    def close(self) -> None:
        # A package that changed since its digest was taken may not be the one that was traced.
        if self._new and all(_read(root).changed_ns < self._began for root in self._read):
            for key, value in self._new.items():
                self._store.put(key, "", value)
        self._store.close()

    def key(self, target: Target) -> str | None:
        """None for a model that more than its name and its libraries' code go into."""
        kind, scope = KINDS[target.kind], self._scope
        is_elsewhere = "/" in target.location or os.path.lexists(target.location)
        if kind.is_users_code or is_elsewhere or scope.pretrained or self._is_patched():
            return None
        libraries = {name.partition(".")[0] for name in kind.preloads(target)}
        if not libraries:
            return None
        stamp = self._stamp(tuple(sorted({"torch", *libraries} - {opcov.__name__})))
        return digest(repr((target, replace(scope, ops=()), self._memory, stamp)))

    def recall(self, key: str) -> Trace | None:
        for _, _, value in self._store.get([key]):
            with contextlib.suppress(msgspec.ValidationError):
                return msgspec.msgpack.decode(value, type=Trace)
        return None

    def keep(self, key: str, trace: Trace) -> None:
        # An integer may be too wide to encode.
        with contextlib.suppress(OverflowError):
            self._new[key] = msgspec.msgpack.encode(trace)

    def _stamp_of(self, libraries: tuple[str, ...]) -> str:
        """The files of these and of all that they use, without importing any."""
        installed = sorted(path.name for entry in sys.path for path in Path(entry).glob("*-info"))
        # Reading every distribution's metadata would take as long as the rest of a warm run.
        key = digest(repr(("requirements", installed, libraries)))
        names = next((value.decode().split() for *_, value in self._store.get([key])), None)
        if names is None:
            names = _with_requirements(libraries)
            self._store.put(key, "", " ".join(names).encode())
        roots = [os.path.dirname(opcov.__file__), *(r for name in names for r in _roots(name))]
        self._read |= {root: _read(root) for root in roots if root not in self._read}
        read = [self._read[root] for root in roots]
        digests = [each.digest for each in read]
        return digest(
            repr((installed, sys.version, digests, interpreter_startup.variables(read[1:])))
        )


def _read(root: str) -> package_digests.Contents:
    return package_digests.read(root, digests_folder(), on_cpu=True)


def _roots(name: str) -> list[str]:
    """This process may have the current folder on its path, which a tracer does not."""
    copies = (os.path.abspath(os.path.join(entry, name)) for entry in sys.path)
    packages = (copy for copy in copies if os.path.isfile(os.path.join(copy, "__init__.py")))
    return list(dict.fromkeys((*package_digests.locate(name), *packages)))


def _with_requirements(libraries: tuple[str, ...]) -> list[str]:
    """The top-level modules of libraries, of their extras, and of whatever those need."""
    modules: dict[str, set[str]] = {}
    needs: dict[str, list[str]] = {}
    for distribution in importlib.metadata.distributions():
        name = _normalised(distribution.metadata["Name"] or "")
        if name in needs:
            # An earlier one on the path hides it.
            continue
        listed = re.findall(
            r"^(\w+)(?:/|\.py,|\.\S*so,)", distribution.read_text("RECORD") or "", re.M
        )
        declared = (distribution.read_text("top_level.txt") or "").split()
        modules[name] = set(filter(str.isidentifier, (*listed, *declared))) - {"__pycache__"}
        is_library = bool(modules[name].intersection(libraries))
        wanted = (each for each in distribution.requires or () if is_library or "extra" not in each)
        needs[name] = list(map(_normalised, wanted))
    reached = set[str]()
    pending = [name for name, own in modules.items() if own.intersection(libraries)]
    while pending:
        if (name := pending.pop()) in needs and name not in reached:
            reached.add(name)
            pending += needs[name]
    return sorted({"numpy", *libraries}.union(*(modules[name] for name in reached)))


def _normalised(requirement: str) -> str:
    return re.sub(r"[-_.]+", "-", re.split(r"[^\w.-]", requirement)[0]).lower()
