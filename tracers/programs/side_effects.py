"""Keeping one run of a script from changing what the next does, or from repeating an upload."""

import builtins
import contextlib
import functools
import io
import os
import shutil
import socket
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from opcov.tracers.programs.sandbox_limits import VARIABLE

# The functions that may make a file, each with the position of its name.
_WRITERS = (
    *((owner, "open", 0) for owner in (builtins, io, os)),
    *((os, name, 1) for name in ("rename", "replace", "symlink", "link")),
    (torch, "save", 1),
)


class SideEffects:
    """Takes back the files that a script made as it worked, so that no run resumes from them.

    What it made before its first call is left, since that may be a download. Nothing is removed
    outside the sandbox.
    """

    def __init__(self, folders: Sequence[Path], spared: Path, made_early: Sequence[str]) -> None:
        self._folders, self._spared = folders, spared
        self.is_at_work = False
        self._made: list[Path] = []
        # The folders that a run made before its first call, and so left.
        self.made_early = list(made_early)

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        self.is_at_work, process = False, os.getpid()
        try:
            with contextlib.ExitStack() as stack:
                for owner, name, position in _WRITERS:
                    noting = self._noting(getattr(owner, name), position)
                    stack.enter_context(mock.patch.object(owner, name, noting))
                stack.enter_context(mock.patch.object(os, "mkdir", self._making(os.mkdir)))
                yield
        finally:
            while self._made and VARIABLE in os.environ and os.getpid() == process:
                if (path := self._made.pop()).is_dir() and not path.is_symlink():
                    shutil.rmtree(path, ignore_errors=True)
                elif os.path.lexists(path):
                    path.unlink()

    def _noting(self, writer: Callable[..., Any], position: int) -> Any:
        def noted(*args: Any, **kwargs: Any) -> Any:
            self._note(next(iter(args[position:]), None))
            return writer(*args, **kwargs)

        # Like a built-in function, it does not become a method of a class that holds it.
        return functools.update_wrapper(functools.partial(noted), writer)

    def _making(self, mkdir: Callable[..., None]) -> Any:
        def make(path: Any, *args: Any, **kwargs: Any) -> None:
            full = os.path.abspath(os.fsdecode(path))
            if full in self.made_early and os.path.isdir(full):
                return
            self._note(path)
            mkdir(path, *args, **kwargs)
            self.made_early += [full] * (not self.is_at_work)

        return functools.partial(make)

    def _note(self, name: Any) -> None:
        if self.is_at_work and isinstance(name, str | os.PathLike) and not os.path.lexists(name):
            path = Path(os.path.abspath(name))
            is_kept = ".cache" in path.parts or path.is_relative_to(self._spared)
            if any(map(path.is_relative_to, self._folders)) and not is_kept:
                self._made.append(path)


@contextlib.contextmanager
def offline() -> Iterator[None]:
    def guarded(original: Callable[..., Any]) -> Callable[..., Any]:
        def send(own: socket.socket, *args: Any) -> Any:
            if own.family != socket.AF_UNIX:
                raise ConnectionRefusedError("opcov lets only a script's first run use the network")
            return original(own, *args)

        return send

    with contextlib.ExitStack() as stack:
        for name in ("connect", "connect_ex", "sendto"):
            guard = guarded(getattr(socket.socket, name))
            stack.enter_context(mock.patch.object(socket.socket, name, guard))
        stack.enter_context(mock.patch.dict(os.environ, HF_HUB_OFFLINE="1"))
        yield
