"""Putting any text into Markdown, so that it stays text."""

import re
from collections.abc import Iterable

from opcov.errors import printable

_NAMED = 8
_SPAN_OR_MARK = re.compile(r"(?<!`)(`+)(?!`).+?(?<!`)\1(?!`)|([\\`*<\[&])")


def code(value: object) -> str:
    """Any text as a code span, in which Markdown and HTML mean nothing."""
    text = printable(str(value))
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    pad = " " if "`" in text else ""
    return f"{fence}{pad}{text}{pad}{fence}"


def prose(text: str) -> str:
    """A sentence that may quote a user's text. Its code spans are the only markup that counts."""
    return _SPAN_OR_MARK.sub(lambda found: "\\" * bool(found[2]) + found[0], printable(text))


def block(source: str, language: str = "python") -> str:
    fence = "`" * max(3, max(map(len, re.findall("`+", source)), default=0) + 1)
    lines = "\n".join(map(printable, source.rstrip("\n").split("\n")))
    return f"{fence}{language}\n{lines}\n{fence}"


def bullets(lines: Iterable[str]) -> str:
    return "\n".join(f"- {line}" for line in lines)


def listed(names: Iterable[str]) -> str:
    spans = [code(name) for name in names]
    more = f" and {len(spans) - _NAMED} more" if len(spans) > _NAMED else ""
    return ", ".join(spans[:_NAMED]) + more


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
