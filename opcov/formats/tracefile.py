"""The trace file: one model's cases as JSON, one case to a line."""

import codecs
import dataclasses
import functools
import lzma
import math
import types
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import msgspec

from opcov.errors import OpcovError, shortened
from opcov.formats.files import write_atomically
from opcov.records.cases import Case
from opcov.records.modes import MODES
from opcov.records.traces import Trace

FORMAT = 2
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


def read_trace(path: Path) -> Trace:
    try:
        content = _content(path)
        version = msgspec.json.decode(content, type=_Header).format
        if version > FORMAT:
            raise OpcovError(
                f"{path} has trace format {version}, and this opcov reads up to {FORMAT}. "
                "Upgrade opcov, or trace the model again."
            )
        msgspec.json.decode(content, type=_strict(Trace))
        trace = msgspec.json.decode(content, type=Trace)
        if unknown := trace.modes.keys() - MODES.keys():
            raise msgspec.ValidationError(f"there is no mode {min(unknown)!r}")
    except OSError as error:
        raise OpcovError(f"Cannot read {path}: {error.strerror}.") from None
    except (msgspec.DecodeError, UnicodeError, RecursionError, EOFError, lzma.LZMAError) as error:
        raise OpcovError(
            f"{path} is damaged or is not a trace ({shortened(str(error), 200)}). "
            "Write it again with `opcov trace`."
        ) from None
    for case in (use.case for recording in trace.modes.values() for use in recording.uses):
        _check_limits(case, path)
    return trace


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


def write_trace(trace: Trace, path: Path) -> None:
    content = msgspec.json.encode({"format": FORMAT, **_compact(trace)})
    content = content.replace(b'{"case":{', b'\n{"case":{') + b"\n"
    write_atomically(path, lzma.compress(content) if path.suffix == COMPRESSED else content)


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
