"""Knowing a backend again without importing it, which is most of a warm run's time."""

import os
import platform
import time
from collections.abc import Iterable

import msgspec
import psutil

import opcov
from opcov.cache.store import Store, digest
from opcov.records.backends import BackendInfo
from opcov.records.jobs import Survey
from opcov.records.options import Scope

Known = tuple[BackendInfo, Survey]
# File systems round their times, some to two seconds.
_ROUNDING_NS = 2 * 10**9
# What a shell changes from one command to the next.
VOLATILE = ("_", "OLDPWD", "SHLVL")


class Memo:
    """What a worker last said of itself, for as long as no file that it loaded is touched."""

    def __init__(self, python: str, adapter: str, scope: Scope, is_on: bool = True) -> None:
        self._began = time.time_ns()
        self._store = Store()
        self._python = python
        self._is_on = is_on
        variables = sorted(pair for pair in os.environ.items() if pair[0] not in VOLATILE)
        place = (platform.node(), psutil.boot_time(), os.getcwd(), opcov.__file__, variables)
        self._key = digest(repr((python, adapter, scope.settings, place)))

    def close(self) -> None:
        self._store.close()

    def recall(self) -> Known | None:
        for _, stamp, value in self._store.get([self._key]) if self._is_on else ():
            try:
                known = msgspec.msgpack.decode(value, type=Known)
            except msgspec.ValidationError:
                # Another version of opcov wrote it.
                return None
            if stamp == digest(repr(_stats(known[1].paths))):
                return known
        return None

    def keep(self, info: BackendInfo, survey: Survey) -> None:
        # These files do not show an accelerator, a checkout's commit or a launcher's choice.
        if not self._is_on or info.platform != "cpu" or info.commit or info.python != self._python:
            return
        stats = _stats(survey.paths)
        # A file that changed after the import began may not be the one that was imported.
        if all(stat[0] < self._began - _ROUNDING_NS for stat in stats if stat):
            self.forget()
            self._store.put(self._key, digest(repr(stats)), msgspec.msgpack.encode((info, survey)))

    def forget(self) -> None:
        self._store.drop(self._key)


def _stats(paths: Iterable[bytes]) -> list[tuple[int, ...]]:
    def stat(path: bytes) -> tuple[int, ...]:
        try:
            found = os.stat(path)
        except OSError:
            return ()
        return found.st_ctime_ns, found.st_mtime_ns, found.st_ino, found.st_size

    return list(map(stat, paths))
