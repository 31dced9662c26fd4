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
        self._can_read = self._can_write = True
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
        """A file that cannot be written, as on a full disk, is still read."""
        reads = statement.startswith("SELECT")
        for is_last_try in (False, True) if self._can_write or (reads and self._can_read) else ():
            try:
                return self._connect().execute(statement, values).fetchall()
            except (sqlite3.Error, OSError) as error:
                self.close()
                if is_last_try:
                    if self._can_write:
                        doing = "the cache" if reads else "adding to the cache"
                        print(f"opcov: going on without {doing}: {error}", file=sys.stderr)
                    self._can_read, self._can_write = not reads, False
                elif _is_corruption(error):
                    for suffix in ("", "-journal", "-wal", "-shm"):
                        with contextlib.suppress(OSError):
                            Path(f"{self._path}{suffix}").unlink()
        return []

    def _connect(self) -> sqlite3.Connection:
        if self._connection is None:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._connection = sqlite3.connect(self._path, _WAIT_SECONDS, isolation_level=None)
            # A damaged row is then left to fail its checksum.
            self._connection.text_factory = lambda text: text.decode(errors="replace")
            # Waiting for the disk would cost more than most cases do. A killed run still leaves
            # the file whole. A power cut may not, which costs the cache and no wrong verdict.
            self._connection.execute("PRAGMA synchronous=OFF")
            # WAL needs shared memory, which machines that share a network folder do not have.
            # A file in that mode cannot leave it while an older release has it open.
            with contextlib.suppress(sqlite3.OperationalError):
                self._connection.execute("PRAGMA journal_mode=TRUNCATE")
            self._connection.execute(_SCHEMA)
        return self._connection


def _is_corruption(error: Exception) -> bool:
    """SQLITE_CORRUPT or SQLITE_NOTADB. Locks, full disks and I/O errors raise a subclass."""
    return type(error) is sqlite3.DatabaseError


def _checksum(key: str, depends: str, value: bytes) -> int:
    return zlib.crc32(value, zlib.crc32(f"{key} {depends}".encode()))


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]
