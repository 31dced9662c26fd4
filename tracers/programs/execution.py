"""Running a script as `__main__`, so that its next run starts as this one did."""

import contextlib
import io
import os
import sys
import types
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from opcov.tracers.programs.rewriting import HELPERS, is_own, rewriting_imports, rewritten
from opcov.tracers.programs.sandbox_limits import renaming_by_copy


@contextlib.contextmanager
def as_main(path: Path, arguments: Sequence[str], stdin: io.RawIOBase) -> Iterator[dict[str, Any]]:
    """The globals in which to `execute` it. What it prints is discarded."""
    main, imported, dtype = (
        types.ModuleType("__main__"),
        set(sys.modules),
        torch.get_default_dtype(),
    )
    vars(main).update(HELPERS, __file__=str(path))
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 1)
    # Libraries keep the streams that they first met, so these stay.
    sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
    with contextlib.ExitStack() as stack:
        reader = io.TextIOWrapper(io.BufferedReader(stdin))
        argv, folders = [str(path), *arguments], [str(path.parent), *sys.path]
        stack.enter_context(mock.patch.multiple(sys, stdin=reader, argv=argv, path=folders))
        stack.enter_context(mock.patch.dict(os.environ))
        stack.enter_context(renaming_by_copy())
        stack.enter_context(rewriting_imports(path.parent))
        stack.callback(os.chdir, Path.cwd())
        stack.callback(torch.set_default_dtype, dtype)
        stack.callback(torch.set_grad_enabled, torch.is_grad_enabled())
        stack.callback(sys.modules.__setitem__, "__main__", sys.modules["__main__"])
        stack.callback(_forget_own_modules, imported, path.parent)
        sys.modules["__main__"] = main
        yield vars(main)


def execute(path: Path, names: dict[str, Any]) -> None:
    exec(rewritten(path, path.parent), names)


def _forget_own_modules(kept: set[str], folder: Path) -> None:
    for name in sys.modules.keys() - kept:
        file = vars(sys.modules[name]).get("__file__") if sys.modules[name] else None
        if isinstance(file, str) and is_own(file, folder) and not name.startswith("opcov."):
            del sys.modules[name]


class CopiedInput(io.RawIOBase):
    """Standard input, with all that is read of it kept in a file."""

    def __init__(self, copy: Path) -> None:
        self._copy = copy
        copy.touch()

    def readable(self) -> bool:
        return True

    def fileno(self) -> int:
        return 0

    def readinto(self, buffer: Any) -> int:
        read = os.read(0, len(buffer))
        buffer[: len(read)] = read
        with self._copy.open("ab") as copy:
            copy.write(read)
        return len(read)
