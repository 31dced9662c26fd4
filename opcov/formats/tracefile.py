"""The trace file: one model's cases as JSON, one case to a line."""

import codecs
import dataclasses
import lzma
import math
from pathlib import Path
from typing import Any

import msgspec

from opcov.errors import OpcovError
from opcov.formats.files import write_atomically
from opcov.records.traces import Trace

FORMAT = 2
COMPRESSED = ".xz"
MAX_FILE_BYTES = 256 << 20
MAX_CASES = 200_000
MAX_ELEMENTS = 1 << 31


class _Header(msgspec.Struct):
    format: int


def read_trace(path: Path) -> Trace:
    try:
        content = _content(path).removeprefix(codecs.BOM_UTF8)
        if (count := content.count(b'"case":')) > MAX_CASES:
            raise OpcovError(f"{path} has {count:,} cases, over the limit of {MAX_CASES:,}.")
        version = msgspec.json.decode(content, type=_Header).format
        if version > FORMAT:
            raise OpcovError(
                f"{path} has trace format {version}, and this opcov reads up to {FORMAT}. "
                "Upgrade opcov, or trace the model again."
            )
        trace = msgspec.json.decode(content, type=Trace)
        _check_limits(trace, path)
    except OSError as error:
        raise OpcovError(f"Cannot read {path}: {error.strerror}.") from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError, lzma.LZMAError) as error:
        raise OpcovError(
            f"{path} is damaged or is not a trace ({error}). Write it again with `opcov trace`."
        ) from None
    return trace


def _content(path: Path) -> bytes:
    if (size := path.stat().st_size) <= MAX_FILE_BYTES:
        content = path.read_bytes()
        if path.suffix == COMPRESSED:
            content = lzma.LZMADecompressor().decompress(content, MAX_FILE_BYTES + 1)
        size = len(content)
    if size > MAX_FILE_BYTES:
        raise OpcovError(f"{path} is over the limit of {MAX_FILE_BYTES >> 20} MiB for a trace.")
    return content


def _check_limits(trace: Trace, path: Path) -> None:
    cases = [use.case for recording in trace.modes.values() for use in recording.uses]
    if len(cases) > MAX_CASES:
        raise OpcovError(f"{path} has {len(cases):,} cases, over the limit of {MAX_CASES:,}.")
    for case in cases:
        # Hashing recurses, so it finds arguments that are nested too deeply to send to a worker.
        _ = case.id
        for shape in (s for spec in case.tensors for s in (spec.shape, spec.data_shape)):
            if min(shape, default=0) < 0 or math.prod(shape) > MAX_ELEMENTS:
                raise OpcovError(
                    f"{path} has a tensor of shape {list(shape)}, outside the limit of "
                    f"{MAX_ELEMENTS:,} elements. Trace the model with smaller inputs."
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
