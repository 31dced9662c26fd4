"""The SQLite file that holds the cache, bounded in size and safe to share."""

import contextlib
import hashlib
import sqlite3
import sys
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from opcov.formats.files import cache_folder

MAX_BYTES = 512 << 20
_NAME = "verdicts.sqlite"
_SCHEMA = """
    CREATE TABLE IF NOT EXISTS results (
        key TEXT, depends TEXT, value BLOB, checksum INTEGER, UNIQUE (key, depends)
    )
"""
_KEYS_AT_ONCE = 500
_WAIT_SECONDS = 30


class Store:
    """A table that several runs can share. If it cannot be used, it acts as an empty one."""

    def __init__(self, limit: int = MAX_BYTES) -> None:
        self._path = cache_folder() / _NAME
        self._limit = limit
        self._connection: sqlite3.Connection | None = None
        self._is_off = False
        self._written = 0

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None

    def get(self, keys: list[str]) -> Iterable[tuple[str, str, bytes]]:
        for start in range(0, len(keys), _KEYS_AT_ONCE):
            some = keys[start : start + _KEYS_AT_ONCE]
            marks = ",".join("?" * len(some))
            for *row, checksum in self._execute(
                f"SELECT * FROM results WHERE key IN ({marks})", some
            ):
                if isinstance(row[2], bytes) and checksum == _checksum(*row):
                    yield row[0], row[1], row[2]

    def put(self, key: str, depends: str, value: bytes) -> None:
        if self._written <= 0:
            self._trim()
            self._written = self._limit // 20
        self._written -= len(value)
        row = (key, depends, value, _checksum(key, depends, value))
        self._execute("INSERT OR REPLACE INTO results VALUES (?, ?, ?, ?)", row)

    def drop(self, key: str) -> None:
        self._execute("DELETE FROM results WHERE key = ?", (key,))

    def _trim(self) -> None:
        """Drop the older half when the table nears its limit. SQLite reuses the freed pages."""
        used = self._execute(
            "SELECT (page_count - freelist_count) * page_size "
            "FROM pragma_page_count, pragma_freelist_count, pragma_page_size"
        )
        if used and used[0][0] > 0.8 * self._limit:
            older = (
                "SELECT rowid FROM results ORDER BY rowid LIMIT (SELECT count(*) / 2 FROM results)"
            )
            self._execute(f"DELETE FROM results WHERE rowid IN ({older})")

    def _execute(self, statement: str, values: Any = ()) -> list[Any]:
        for is_last_try in () if self._is_off else (False, True):
            try:
                return self._connect().execute(statement, values).fetchall()
            except (sqlite3.Error, OSError) as error:
                self.close()
                if is_last_try:
                    self._is_off = True
                    print(f"opcov: going on without the cache: {error}", file=sys.stderr)
                elif isinstance(error, sqlite3.Error) and "locked" not in str(error):
                    for suffix in ("", "-wal", "-shm"):
                        with contextlib.suppress(OSError):
                            Path(f"{self._path}{suffix}").unlink()
        return []

    def _connect(self) -> sqlite3.Connection:
        if self._connection is None:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._connection = sqlite3.connect(self._path, _WAIT_SECONDS, isolation_level=None)
            for statement in ("PRAGMA journal_mode=WAL", "PRAGMA synchronous=NORMAL", _SCHEMA):
                self._connection.execute(statement)
        return self._connection


def _checksum(key: str, depends: str, value: bytes) -> int:
    return zlib.crc32(value, zlib.crc32(f"{key} {depends}".encode()))


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]
