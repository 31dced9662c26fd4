"""The cases that the gate on a change draws on: the bundled models' calls, and OpInfo's entries."""

import contextlib
import inspect
import math
import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import msgspec

from opcov.cache.store import digest
from opcov.cache.verdicts import Cache
from opcov.errors import OpcovError
from opcov.formats.files import cache_folder, write_atomically
from opcov.formats.tracefile import read_trace
from opcov.gating.builds import Build
from opcov.records.aiming import IndexJob
from opcov.records.cases import Case
from opcov.records.stems import stem
from opcov.tracers.kinds import bundled_files

# Calls of one function that come to the same aten ops.
Kind = tuple[str, ...]
Index = dict[str, tuple[int, tuple[str, ...]]]
_INDEX_PARTS = 8
# How many entries stand in for an op that has none of its own.
_STAND_INS = 3


@dataclass(frozen=True)
class _Row:
    case: Case
    id: str
    kind: Kind
    # The models and modes that make the call.
    users: list[tuple[str, str]]


def _read(files: Mapping[str, Path]) -> list[_Row]:
    rows: dict[str, _Row] = {}
    for model, path in files.items():
        for mode, recording in read_trace(path).modes.items():
            for use in recording.uses:
                case = use.case
                aliased = (view.op for view in case.views if case.reader is not None)
                kind = (case.call.op, *dict.fromkeys((*use.ops, *aliased)))
                rows.setdefault(case.id, _Row(case, case.id, kind, [])).users.append((model, mode))
    return sorted(rows.values(), key=lambda row: size_of(row.case))


def _rows(is_cached: bool) -> list[_Row]:
    """Unpacking and checking every trace takes seconds, which each edit would cost again."""
    files, path = bundled_files(), cache_folder() / "bundled-calls"
    sources = (*files.values(), Path(__file__), Path(inspect.getfile(Case)))
    stamp = digest(repr([(s, s.stat().st_size, s.stat().st_mtime_ns) for s in sources])).encode()
    with contextlib.suppress(OSError, msgspec.DecodeError):
        head, _, body = (path.read_bytes() if is_cached else b"").partition(b"\n")
        if head == b"%s %d" % (stamp, zlib.crc32(body)):
            return msgspec.msgpack.decode(body, type=list[_Row])
    rows = _read(files)
    if is_cached:
        body = msgspec.msgpack.encode(rows)
        with contextlib.suppress(OpcovError):
            write_atomically(path, b"%s %d\n%s" % (stamp, zlib.crc32(body), body))
    return rows


class Library:
    def __init__(self, is_cached: bool) -> None:
        # Each kind's cases, the smallest first.
        self.kinds: dict[Kind, list[Case]] = defaultdict(list)
        # By case id, the models that make the call. By model and mode, all of its calls.
        self.users: dict[str, list[tuple[str, str]]] = {}
        self.calls: dict[tuple[str, str], list[Case]] = defaultdict(list)
        self.entries: Index = {}
        for row in _rows(is_cached):
            # Hashing the cases again would take longer than reading them did.
            vars(row.case)["id"] = row.id
            self.users[row.id] = row.users
            if row.case.unchecked is None:
                self.kinds[row.kind].append(row.case)
            for user in row.users:
                self.calls[user].append(row.case)

    def index(self, plain: Build, cache: Cache) -> None:
        jobs = [IndexJob(part, _INDEX_PARTS) for part in range(_INDEX_PARTS)]
        for part in () if self.entries else plain.answers(jobs, Index, cache):
            self.entries |= part or {}

    def kinds_of(self, stems: frozenset[str]) -> list[Kind]:
        """The commonest first."""
        found = (kind for kind in self.kinds if not stems.isdisjoint(map(stem, kind)))
        return sorted(found, key=lambda kind: -len(self.kinds[kind]))

    def entries_of(self, stems: frozenset[str]) -> tuple[list[str], list[str]]:
        """The entries that are about these ops, and the others that come to them."""
        own = [name for name in self.entries if not stems.isdisjoint(map(stem, name.split(".")))]
        others = [
            name
            for name, (_, ops) in self.entries.items()
            if name not in own and not stems.isdisjoint(map(stem, ops))
        ]
        others.sort(key=lambda name: (len(self.entries[name][1]), name))
        own.sort(key=lambda name: (name.startswith(("masked", "sparse")), len(name), name))
        return (own, others) if own else (others[:_STAND_INS], others[_STAND_INS:])

    def models_of(self, cases: Iterable[str]) -> tuple[str, ...]:
        return tuple(sorted({model for case in cases for model, _ in self.users.get(case, ())}))


def size_of(case: Case) -> float:
    """Empty and zero-dimensional tensors make poor examples, and count as large."""
    sizes = [math.prod(spec.shape) for spec in case.tensors]
    return sum(sizes) + 1e6 * (0 in sizes) + 1e3 * (max(sizes, default=2) == 1)
