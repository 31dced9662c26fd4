"""The bundled models' calls, indexed so that a gate decodes only those that it needs."""

import contextlib
import inspect
import zlib
from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from opcov.cache.store import digest
from opcov.errors import OpcovError
from opcov.formats.files import cache_folder, prepare_folder, write_atomically
from opcov.formats.tracefile import read_trace
from opcov.gate.group_findings import size_of
from opcov.records.cases import Case
from opcov.tracers.target_kinds import bundled_files

# Calls of one function that come to the same ops on the CPU.
Kind = tuple[str, ...]
# A model and a mode.
User = tuple[str, str]
# A larger integer is taken for a size.
_SMALL = 4


class Row(msgspec.Struct, array_like=True):
    case: Case
    id: str
    users: list[int]


class Calls(msgspec.Struct):
    """Rows and users go by their places in these lists."""

    rows: list[msgspec.Raw]
    users: list[User]
    # For each user its rows, and for each kind its rows with the most unlike first.
    made: list[list[int]]
    kinds: list[tuple[Kind, list[int]]]
    # The users of which the tracer did not see every call.
    partial: list[User]


def load(is_cached: bool) -> Calls:
    """Unpacking every trace takes seconds, which each edit would cost again."""
    files, path = bundled_files(), cache_folder() / "bundled-calls"
    sources = (*files.values(), Path(__file__), Path(inspect.getfile(Case)))
    stamp = digest(repr([(s, s.stat().st_size, s.stat().st_ctime_ns) for s in sources])).encode()
    with contextlib.suppress(OSError, msgspec.DecodeError):
        head, _, body = (path.read_bytes() if is_cached else b"").partition(b"\n")
        if head == b"%s %d" % (stamp, zlib.crc32(body)):
            return msgspec.msgpack.decode(body, type=Calls)
    calls = _read(files)
    if is_cached:
        body = msgspec.msgpack.encode(calls)
        with contextlib.suppress(OpcovError):
            prepare_folder(path.parent)
            write_atomically(path, b"%s %d\n%s" % (stamp, zlib.crc32(body), body))
    return calls


def _read(files: Mapping[str, Path]) -> Calls:
    calls, rows, numbers = Calls([], [], [], [], []), list[Row](), dict[bytes, int]()
    kinds = defaultdict(list)
    # The traces of a bundle hold the very same objects. Keeping them keeps their addresses apart.
    met: dict[int, tuple[Case, int]] = {}
    for model, path in files.items():
        for mode, recording in read_trace(path).modes.items():
            calls.made.append([])
            for use in recording.uses:
                case = use.case
                if id(case) not in met:
                    # Most calls are shared, and this is far quicker than a case's id.
                    met[id(case)] = (
                        case,
                        numbers.setdefault(msgspec.msgpack.encode(case), len(rows)),
                    )
                number = met[id(case)][1]
                if number == len(rows):
                    rows.append(Row(case, case.id, []))
                    aliased = (view.op for view in case.views if case.reader is not None)
                    kind = (case.call.op, *dict.fromkeys((*use.ops, *aliased)))
                    if case.unchecked is None:
                        kinds[kind].append(number)
                rows[number].users.append(len(calls.users))
                calls.made[-1].append(number)
            calls.users.append((model, mode))
            calls.partial += [(model, mode)] * bool(recording.gaps)
    calls.kinds = [(kind, _unlike_first(rows, own)) for kind, own in kinds.items()]
    calls.rows = [msgspec.Raw(msgspec.msgpack.encode(row)) for row in rows]
    return calls


def _unlike_first(rows: list[Row], numbers: list[int]) -> list[int]:
    """One call of each form, then a second of each. Those that most models make come first."""
    seen, turns = Counter[object](), {}
    for number in sorted(numbers, key=lambda n: (-len(rows[n].users), size_of(rows[n].case))):
        seen[form := _form(rows[number].case)] += 1
        turns[number] = seen[form]
    return sorted(turns, key=turns.__getitem__)


def _form(case: Case) -> object:
    """A call less its sizes and values."""

    def plain(value: Any) -> Any:
        if isinstance(value, list | dict):
            return tuple(map(plain, value.items() if isinstance(value, dict) else value))
        if isinstance(value, tuple):
            return value[0], plain(value[1])
        if isinstance(value, int | float) and not isinstance(value, bool):
            is_kept = abs(value) <= _SMALL and value == int(value)
            return repr(value) if is_kept else (type(value), value > 0)
        return value

    call = case.call
    tensors = tuple((t.dtype, t.host, *(min(n, 2) for n in t.shape)) for t in case.tensors)
    how = (call.jit, call.wrt, call.autocast, *(view.op for view in case.views))
    return plain(call.args), plain(call.kwargs), tensors, how
