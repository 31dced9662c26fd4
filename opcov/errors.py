"""Errors that users see, and the helpers that keep them to one line."""

import difflib
from collections.abc import Callable, Iterable


class OpcovError(Exception):
    """Bad usage, input or set-up. The message names the cause and the way out."""


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or nothing when none is near."""
    by_lower = {candidate.lower(): candidate for candidate in known}
    nearest = difflib.get_close_matches(name[:200].lower(), by_lower, n=1)
    return f" Did you mean {by_lower[nearest[0]]!r}?" if nearest else ""


def one_line(error: BaseException, limit: int = 300) -> str:
    return shortened(described(error), limit).removesuffix(":")


def described(error: BaseException) -> str:
    """Less the node and the traceback that `torch.fx` adds when it runs a graph."""
    return f"{type(error).__name__}: {error}".partition("\n\nWhile executing %")[0]


def shortened(text: str, limit: int = 300) -> str:
    """On one line, and cut between words unless one word is most of it."""
    text = encodable(" ".join(text[: 20 * limit].split()))
    if len(text) <= limit:
        return text
    space = text.rfind(" ", limit // 2, limit - 3)
    return f"{text[:space]} ..." if space > 0 else f"{text[: limit - 3]}..."


def encodable(text: str) -> str:
    """A file's name need not be UTF-8, and what stands for its other bytes cannot be written."""
    return text.encode(errors="backslashreplace").decode()


def printable(text: str) -> str:
    """Text from models and traces must not steer the terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def some(models: Iterable[str], quote: Callable[[str], str] = str) -> str:
    first, *rest = dict.fromkeys(models)
    if len(rest) < 2:
        return " and ".join(map(quote, (first, *rest)))
    return f"{quote(first)} and {len(rest)} more models"
