"""The traces of library models, kept for as long as no file that made them is touched."""

import contextlib
import functools
import importlib.util
import os
import sys
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import msgspec

import opcov
from opcov.cache.store import Store, digest
from opcov.records.options import Scope
from opcov.records.traces import Trace
from opcov.tracers.kinds import KINDS
from opcov.tracers.messages import Target


class KeptTraces:
    def __init__(self, scope: Scope) -> None:
        self._store = Store()
        self._scope = scope
        self._stamp = functools.cache(_stamp)

    def close(self) -> None:
        self._store.close()

    def key(self, target: Target) -> str | None:
        """None for a model that more than its name and its library's code go into."""
        kind, scope = KINDS[target.kind], self._scope
        is_elsewhere = "/" in target.location or os.path.lexists(target.location)
        if kind.is_users_code or is_elsewhere or scope.pretrained:
            return None
        libraries = sorted({name.partition(".")[0] for name in kind.preloads(target)})
        stamps = [self._stamp(name) for name in (opcov.__name__, "torch", *libraries)]
        return digest(repr((target, replace(scope, ops=()), stamps))) if libraries else None

    def recall(self, key: str) -> Trace | None:
        for _, _, value in self._store.get([key]):
            with contextlib.suppress(msgspec.ValidationError):
                return msgspec.msgpack.decode(value, type=Trace)
        return None

    def keep(self, key: str, trace: Trace) -> None:
        # An integer may be too wide to encode.
        with contextlib.suppress(OverflowError):
            self._store.put(key, "", msgspec.msgpack.encode(trace))


def _stamp(package: str) -> str:
    """A package's files, and which other packages there are, without importing any."""
    spec = importlib.util.find_spec(package)
    folders = (spec and spec.submodule_search_locations) or ()
    installed = sorted(path.name for entry in sys.path for path in Path(entry).glob("*-info"))
    return digest(repr((installed, sorted(stat for each in folders for stat in _sources(each)))))


def _sources(folder: str) -> Iterable[tuple[str, int, int]]:
    for parent, children, names in os.walk(folder, followlinks=True):
        children[:] = (name for name in children if name not in ("__pycache__", "include"))
        for path in (os.path.join(parent, name) for name in names if name.endswith(".py")):
            with contextlib.suppress(OSError):
                stat = os.stat(path)
                yield path, stat.st_mtime_ns, stat.st_size
