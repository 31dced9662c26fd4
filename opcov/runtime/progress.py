"""Progress on standard error: a bar on a terminal, and plain lines elsewhere."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

_LINE_SECONDS = 10


@contextlib.contextmanager
def progress(title: str, total: int) -> Iterator[Callable[[], None]]:
    """Yields the function to call after each of `total` pieces of work."""
    if total and sys.stderr.isatty():
        text = TextColumn("{task.description}", markup=False)
        columns = (text, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
        with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
            task = bar.add_task(title, total=total)
            yield lambda: bar.advance(task)
        return

    done, spoke, last_line = 0, False, time.monotonic()

    def advance() -> None:
        nonlocal done, spoke, last_line
        done += 1
        # Quick work stays silent, so that an error is the only line.
        is_due = time.monotonic() - last_line >= _LINE_SECONDS
        if (is_due and total > 1) or (spoke and done == total):
            print(f"{title}: {done}/{total}", file=sys.stderr, flush=True)
            spoke, last_line = True, time.monotonic()

    yield advance
