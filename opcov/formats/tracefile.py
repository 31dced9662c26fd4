"""The trace file: one model's cases as JSON, one case to a line.

In format 3, which bundles use, a number stands in the place of each case. The cases lie in the
folder `cases` beside the file, in parts, and many traces share them.
"""

import codecs
import contextlib
import dataclasses
import functools
import lzma
import math
import re
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import msgspec

from opcov.errors import OpcovError, shortened
from opcov.formats.files import write_atomically
from opcov.records.cases import Case
from opcov.records.modes import MODES
from opcov.records.traces import Recording, Site, Trace, Use

FORMAT, SHARING = 2, 3
# The cases in one part, as it is written.
PART = 1024
# Bytes of text have no alignment for the compressor to learn.
_FOR_TEXT = [{"id": lzma.FILTER_LZMA2, "pb": 0}]
COMPRESSED = ".xz"
MAX_FILE_BYTES = 256 << 20
MAX_CASES = 200_000
MAX_ELEMENTS = 1 << 31
# Lists, objects and their items together. Each takes memory, however few bytes it is written in.
MAX_VALUES = 30_000_000
MAX_RANK = 64
MAX_DEPTH = 32
_CASE = b'"case":'
_CHUNK = 1 << 22


class _Header(msgspec.Struct):
    format: int


class _Shared(msgspec.Struct):
    trace: msgspec.Raw
    # By mode, the number, the count and the sites of each use.
    uses: dict[str, list[tuple[Annotated[int, msgspec.Meta(ge=0)], int, tuple[Site, ...]]]]


def read_trace(path: Path, with_shared: bool = True) -> Trace:
    with _refusing(path):
        content = _content(path)
        version = msgspec.json.decode(content, type=_Header).format
        if version > SHARING:
            raise OpcovError(
                f"{path} has trace format {version}, and this opcov reads up to {SHARING}. "
                "Upgrade opcov, or trace the model again."
            )
        shared = msgspec.json.decode(content, type=_Shared) if version == SHARING else None
        trace: Trace = _decoded(shared.trace if shared else content, Trace)
        if unknown := trace.modes.keys() - MODES.keys():
            raise msgspec.ValidationError(f"there is no mode {min(unknown)!r}")
        for case in (use.case for recording in trace.modes.values() for use in recording.uses):
            _check_limits(case, path)
        trace = dataclasses.replace(trace, modes={m: _counted(r) for m, r in trace.modes.items()})
        return _with_shared_cases(trace, shared, path.parent) if shared and with_shared else trace


def _counted(recording: Recording) -> Recording:
    """Older traces say only in a note how many calls they leave out."""
    found = (re.match(r"([\d,]{1,15}) of [\d,]+ distinct calls", note) for note in recording.notes)
    count = sum(int("0" + match[1].replace(",", "")) for match in found if match)
    return dataclasses.replace(recording, left_out=recording.left_out or count)


def _with_shared_cases(trace: Trace, shared: _Shared, folder: Path) -> Trace:
    @functools.cache
    def part(number: int) -> tuple[Use, ...]:
        path = part_path(folder, number)
        with _refusing(path):
            return _read_part(path, path.stat().st_mtime_ns)

    def use(number: int, count: int, sites: tuple[Site, ...]) -> Use:
        # The first part is full if there is a second, and so tells the size of them all.
        which, at = divmod(number, len(part(0)) or 1)
        if at >= len(uses := part(which)):
            raise msgspec.ValidationError(f"there is no shared case {number}")
        return Use(uses[at].case, count, sites, uses[at].ops)

    modes = {
        mode: dataclasses.replace(found, uses=tuple(use(*row) for row in shared.uses.get(mode, ())))
        for mode, found in trace.modes.items()
    }
    return dataclasses.replace(trace, modes=modes)


@functools.lru_cache(1024)
def _read_part(path: Path, modified: int) -> tuple[Use, ...]:
    """Traces get the very same cases, which so are decoded and hashed once."""
    uses: tuple[Use, ...] = _decoded(_content(path), tuple[Use, ...])
    for use in uses:
        _check_limits(use.case, path)
    return uses


def part_path(folder: Path, number: int) -> Path:
    return folder / "cases" / f"{number:03}.json{COMPRESSED}"


def _decoded(content: Any, kind: Any) -> Any:
    msgspec.json.decode(content, type=_strict(kind))
    return msgspec.json.decode(content, type=kind)


@contextlib.contextmanager
def _refusing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OpcovError(f"Cannot read {path}: {error.strerror}.") from None
    except (msgspec.DecodeError, UnicodeError, RecursionError, EOFError, lzma.LZMAError) as error:
        raise OpcovError(
            f"{path} is damaged or is not a trace ({shortened(str(error), 200)}). "
            "Write it again with `opcov trace`."
        ) from None


def _content(path: Path) -> bytearray:
    """Counted as it is read, so that a file over a limit is never held whole."""
    content, cases, values = bytearray(), 0, 0
    is_packed = path.suffix.lower() == COMPRESSED
    with lzma.open(path) if is_packed else path.open("rb") as file:
        while chunk := file.read(_CHUNK):
            # A key may lie across two chunks.
            cases += (bytes(content[-len(_CASE) + 1 :]) + chunk).count(_CASE)
            values += sum(map(chunk.count, b"[{,"))
            content += chunk
            size = len(content) if is_packed else path.stat().st_size
            for count, limit, what in (
                (size, MAX_FILE_BYTES, "bytes"),
                (cases, MAX_CASES, "cases"),
                (values, MAX_VALUES, "values"),
            ):
                if count > limit:
                    raise OpcovError(
                        f"{path} is over the limit of {limit:,} {what} for a trace. "
                        "Trace the model with smaller inputs."
                    )
    del content[: len(codecs.BOM_UTF8) * content.startswith(codecs.BOM_UTF8)]
    return content


@functools.cache
def _strict(kind: Any) -> Any:
    """A type that decodes like a record and refuses unknown keys, which the record would drop."""
    if dataclasses.is_dataclass(kind):
        fields = [(name, _strict(hint), None) for name, hint in kind.__annotations__.items()]
        header = [("format", int, None)] * (kind is Trace)
        return msgspec.defstruct("Strict", fields + header, forbid_unknown_fields=True)
    parts = [
        part if part in (str, ...) else _strict(part)
        for part in get_args(kind)
        if get_origin(kind) is not Literal
    ]
    if all(part in (str, ..., msgspec.Raw) for part in parts):
        return msgspec.Raw
    return (
        parts[0] | None if get_origin(kind) is types.UnionType else get_origin(kind)[tuple(parts)]
    )


def _check_limits(case: Case, path: Path) -> None:
    for spec in case.tensors:
        for shape in (spec.shape, spec.data_shape, spec.strides or ()):
            if len(shape) > MAX_RANK:
                raise OpcovError(
                    f"{path} has a tensor of {len(shape):,} dims, over the limit of {MAX_RANK}. "
                    "Write it again with `opcov trace`."
                )
        for shape in (spec.shape, spec.data_shape):
            if min(shape, default=0) < 0 or math.prod(shape) > MAX_ELEMENTS:
                raise OpcovError(
                    f"{path} has a tensor of shape {shortened(str(list(shape)), 80)}, outside the "
                    f"limit of {MAX_ELEMENTS:,} elements. Trace the model with smaller inputs."
                )
    level: list[Any] = [[c.args, c.kwargs] for c in (*case.views, case.call, *case.later_views)]
    for _ in range(MAX_DEPTH):
        items = (item for v in level for item in (v.values() if isinstance(v, dict) else v))
        if not (level := [item for item in items if isinstance(item, list | dict)]):
            return
    raise OpcovError(
        f"{path} has an argument nested over the limit of {MAX_DEPTH} deep. "
        "Write it again with `opcov trace`."
    )


def write_trace(trace: Trace, path: Path, number: Callable[[Use], int] | None = None) -> None:
    """With `number`, the file refers to shared cases in place of holding its own."""
    if number is None:
        return _write({"format": FORMAT, **_compact(trace)}, path)
    uses = {
        mode: [(number(use), use.count, _compact(use.sites)) for use in found.uses]
        for mode, found in trace.modes.items()
    }
    modes = {mode: dataclasses.replace(found, uses=()) for mode, found in trace.modes.items()}
    rest = _compact(dataclasses.replace(trace, modes=modes))
    return _write({"format": SHARING, "trace": rest, "uses": uses}, path)


def write_part(uses: tuple[Use, ...], path: Path) -> None:
    _write(_compact(uses), path)


def _write(value: Any, path: Path) -> None:
    content = msgspec.json.encode(value)
    content = content.replace(b'{"case":{', b'\n{"case":{') + b"\n"
    is_packed = path.suffix == COMPRESSED
    write_atomically(path, lzma.compress(content, filters=_FOR_TEXT) if is_packed else content)


def _compact(value: Any) -> Any:
    """Records as dicts, without the fields that hold their default."""
    if isinstance(value, tuple):
        return [_compact(item) for item in value]
    if isinstance(value, dict):
        return {key: _compact(item) for key, item in value.items()}
    if not dataclasses.is_dataclass(value):
        return value
    fields = ((field, getattr(value, field.name)) for field in dataclasses.fields(value))
    return {field.name: _compact(item) for field, item in fields if item != field.default}
