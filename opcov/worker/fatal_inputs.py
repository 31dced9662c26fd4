"""PyTorch dies of some invalid inputs where it should raise. They are no cases."""

import faulthandler
import os
import pkgutil
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from opcov.records.gate import CarefulJob

_REPEATS = 8
_is_careful = ContextVar("is_careful", default=False)


def run_carefully(job: CarefulJob) -> Any:
    token = _is_careful.set(True)
    try:
        return pkgutil.resolve_name(job.job.handler)(job.job)
    finally:
        _is_careful.reset(token)


def is_fatal(attempt: Callable[[], object]) -> bool:
    """Finding out takes a fork, so it is done only for a job that has lost a worker already."""
    if not _is_careful.get():
        return False
    if (child := os.fork()) == 0:
        faulthandler.disable()
        try:
            # A write beyond a buffer does harm only if something that matters lies there.
            results = [attempt() for _ in range(_REPEATS)]
            results.clear()
        finally:
            os._exit(0)
    return os.waitpid(child, 0)[1] != 0
