"""run.json, which every report is made from."""

import codecs
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec

from opcov.errors import OpcovError

FORMAT = 1
NAME = "run.json"
Row = dict[str, Any]
_TABLES = ("backends", "traces", "models", "ranking", "verdicts", "guidance")


def read_run(location: Path) -> Row:
    """The run in a folder, or in the file itself."""
    path = location / NAME if location.is_dir() else location
    try:
        document = msgspec.json.decode(path.read_bytes().removeprefix(codecs.BOM_UTF8), type=Row)
        if msgspec.convert(document.get("format"), int) > FORMAT:
            raise OpcovError(f"{path} was written by a newer opcov. Upgrade to read it.")
        for table in _TABLES:
            msgspec.convert(document.get(table), list[Row])
    except OSError as error:
        raise OpcovError(
            f"Cannot read {path}: {error.strerror}. Name the output folder of `opcov check`."
        ) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise OpcovError(f"{path} is damaged or is not a run ({error}). Check again.") from None
    return document


def by_view(rows: Iterable[Row]) -> dict[tuple[str, str], list[Row]]:
    """Rows by backend and mode, in their order."""
    groups: dict[tuple[str, str], list[Row]] = {}
    for row in rows:
        groups.setdefault((row["backend"], row["mode"]), []).append(row)
    return groups
