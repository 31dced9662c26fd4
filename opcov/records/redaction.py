"""Taking a user's values out of messages, which end up in files that people share."""

import dataclasses
import re
from collections.abc import Container
from typing import Any, TypeVar

T = TypeVar("T")
HIDDEN = "…"
# Integers below this are dims, flags and counts far more often than data.
LEAST_PRIVATE = 16
# The fields of a record that hold a message.
_MESSAGES = ("detail", "reason", "notes", "error", "gaps", "unchecked")
_PRINTED_ARRAY = re.compile(r"\b((?:tensor|array)\()[^()]*?(?=, \w+=|\)|$)", re.IGNORECASE)
_COMPARED = re.compile(r"\b(expected|observed) (?:\[[^;]*?\]+(?=,|$)|\(?-?\d[\d.ej+-]*\)?)")
# Not a part of a name, a version or a `file:line`, and not a count or a limit.
_NUMBER = re.compile(
    r"(?<![\w.])(?<!\.py:)\d+(\.\d+)?(e[+-]?\d+)?"
    r"(?!\w|\.\d|(,\d{3})* (of \d|(elements|steps|calls|s|GiB)\b))"
)


def redacted_text(text: str, integers: Container[int] = ()) -> str:
    """Without printed tensors, compared elements, precise floats, and these integers."""

    def number(found: re.Match[str]) -> str:
        if found[1]:
            digits = found[0].partition("e")[0].replace(".", "").strip("0")
            return HIDDEN if len(digits) > 2 else found[0]
        is_private = not found[2] and int(found[0]) >= LEAST_PRIVATE and int(found[0]) in integers
        return HIDDEN if is_private else found[0]

    text = _PRINTED_ARRAY.sub(rf"\1{HIDDEN}", text)
    return _NUMBER.sub(number, _COMPARED.sub(rf"\1 {HIDDEN}", text))


def redacted(record: T, integers: Container[int] = ()) -> T:
    """A record, or a tuple of them, with every message at any depth redacted."""

    def clean(value: Any, is_message: bool) -> Any:
        if isinstance(value, str):
            return redacted_text(value, integers) if is_message else value
        if isinstance(value, tuple):
            return tuple(clean(item, is_message) for item in value)
        if not dataclasses.is_dataclass(value) or isinstance(value, type):
            return value
        old = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        new = {name: clean(item, name in _MESSAGES) for name, item in old.items()}
        return value if new == old else dataclasses.replace(value, **new)

    return clean(record, False)
