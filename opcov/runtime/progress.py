"""Progress on standard error: a bar on a terminal, and plain lines elsewhere."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from opcov.errors import printable

_LINE_SECONDS = 10
_NAMED = 3


@contextlib.contextmanager
def progress(title: str, total: int) -> Iterator[Callable[..., None]]:
    """Yields the function to call after each of `total` pieces of work, with what it found."""
    found: dict[str, None] = {}
    if total and sys.stderr.isatty():
        texts = [TextColumn(f"{{task.{n}}}", markup=False) for n in ("description", "fields[news]")]
        columns = (texts[0], BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), texts[1])
        with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
            task = bar.add_task(title, total=total, news="")

            def move(*findings: str) -> None:
                found.update(dict.fromkeys(findings))
                bar.update(task, advance=1, news=_news(list(found)[::-1]))

            yield move
        return

    done = told = 0
    began = last_line = time.monotonic()

    def advance(*findings: str) -> None:
        nonlocal done, told, last_line
        done, now = done + 1, time.monotonic()
        found.update(dict.fromkeys(findings))
        # Quick work stays silent, so that an error is the only line.
        is_due = now - last_line >= _LINE_SECONDS
        if (is_due and total > 1) or (last_line > began and done == total):
            left = timedelta(seconds=round((now - began) * (total - done) / done))
            parts = (
                f"{title}: {done}/{total}",
                left and f"about {left} left",
                _news([*found][told:]),
            )
            print(", ".join(part for part in parts if part), file=sys.stderr, flush=True)
            told, last_line = len(found), now

    yield advance


def _news(findings: list[str]) -> str:
    more = f" and {len(findings) - _NAMED} more" * (len(findings) > _NAMED)
    return printable(f"found {', '.join(findings[:_NAMED])}{more}") if findings else ""
