"""The sandbox of one command. While it lasts, every fork server starts inside it."""

import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from opcov.cache.compiled_programs import programs_folder
from opcov.errors import OpcovError
from opcov.formats.files import scratch_folder
from opcov.runtime.sandbox import landlock, launcher, working_copy
from opcov.tracers.programs.sandbox_limits import LANDLOCK, OVERLAY, VARIABLE

_WAY_OUT = "Record the steps with `opcov.record()`, or give `opcov check` the model."


@dataclass(frozen=True)
class Overlay:
    """Any file can be written to, and only those inside see the change."""

    folder: Path
    # Of the namespaces, in the order in which to join them.
    descriptors: tuple[int, ...]
    name = OVERLAY
    note = "whatever it wrote was discarded"

    def launcher(self, temporary: str | None) -> list[str]:
        return _launcher("join", self.folder, self.descriptors)

    def inside(self, argument: str) -> str:
        return argument


@dataclass(frozen=True)
class ReadOnly:
    """Only a copy of the working folder can be written to."""

    folder: Path
    copy: Path
    shared: tuple[Path, ...]
    descriptors = ()
    name = LANDLOCK
    note = "it could write only to a copy of the working folder, which was discarded"

    def launcher(self, temporary: str | None) -> list[str]:
        return _launcher("restrict", self.copy, [*self.shared, *filter(None, [temporary])])

    def inside(self, argument: str) -> str:
        """With a path in the working folder, alone or after `=`, leading to the copy."""
        path = rf"(?<![^=]){re.escape(str(self.folder))}(?![^/])"
        return re.sub(path, lambda _: str(self.copy), argument)


Sandbox = Overlay | ReadOnly
_active: list[Sandbox] = []


def confined(command: Sequence[str], temporary: str | None) -> tuple[list[str], tuple[int, ...]]:
    """The command as it starts inside any sandbox, and the descriptors that it must inherit.

    `temporary` is a folder that was made for it alone.
    """
    if not _active:
        return [*command], ()
    return [*_active[0].launcher(temporary), *command], _active[0].descriptors


@contextlib.contextmanager
def sandbox(mentioned: Iterable[str]) -> Iterator[Sandbox]:
    """`mentioned` are words that may be paths near which the script will write."""
    if sys.platform != "linux":
        raise OpcovError(f"Only on Linux can opcov keep a script from changing files. {_WAY_OUT}")
    with scratch_folder() as scratch, contextlib.ExitStack() as stack:
        scratch, folder = scratch.resolve(), Path.cwd()
        stack.callback(_make_removable, scratch)
        # Not all of the cache folder, since a user may have named one that holds other things.
        shared = tuple(filter(Path.is_dir, (scratch.parent, programs_folder().resolve())))
        box: Sandbox
        try:
            box = Overlay(folder, _namespaces(scratch / "layers", shared, _places(mentioned)))
        except ChildProcessError as refusal:
            box = _read_only(folder, scratch / "copy", shared, str(refusal))
        for descriptor in box.descriptors:
            stack.callback(os.close, descriptor)
        _active.append(box)
        stack.callback(_active.clear)
        os.environ[VARIABLE] = box.name
        stack.callback(os.environ.pop, VARIABLE)
        yield box


def _launcher(*step: object) -> list[str]:
    return [sys.executable, "-I", "-S", launcher.__file__, json.dumps(step, default=str)]


def _places(mentioned: Iterable[str]) -> list[Path]:
    words = (".", "~", tempfile.gettempdir(), "/var/tmp", *mentioned)
    paths = (Path(os.path.realpath(os.path.expanduser(w.rpartition("=")[2]))) for w in words)
    return [next(filter(os.path.isdir, (path, *path.parents))) for path in paths]


def _namespaces(store: Path, shared: Sequence[Path], places: Sequence[Path]) -> tuple[int, ...]:
    """They last for as long as a descriptor is open or a process is in them."""
    store.mkdir()
    pipe, command = subprocess.PIPE, _launcher("build", store, shared, places)
    # In a session of its own, Ctrl-C does not reach it.
    with subprocess.Popen(
        command, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT, start_new_session=True
    ) as builder:
        assert builder.stdout is not None
        said = builder.stdout.readline().decode(errors="replace").strip()
        if said != launcher.BUILT:
            raise ChildProcessError(said or "it was killed")
        paths = {f"/proc/{builder.pid}/ns/{n}": f"/proc/self/ns/{n}" for n in ("user", "mnt")}
        new = (p for p, own in paths.items() if os.path.exists(p) and not os.path.samefile(p, own))
        descriptors = tuple(os.open(path, os.O_RDONLY) for path in new)
    if not descriptors:
        raise ChildProcessError("its namespace cannot be opened")
    return descriptors


def _read_only(folder: Path, root: Path, shared: tuple[Path, ...], refusal: str) -> ReadOnly:
    if not landlock.is_available():
        raise OpcovError(
            "opcov cannot keep the script from changing your files: this system allows neither a "
            f"mount namespace ({refusal}) nor Landlock (Linux 6.2). {_WAY_OUT}"
        )
    try:
        working_copy.make(folder, root, shared)
    except OSError as error:
        raise OpcovError(
            f"Cannot copy the working folder for the script: {error}. "
            "Run it from a smaller folder, or set OPCOV_CACHE_DIR to one with room."
        ) from None
    return ReadOnly(folder, working_copy.within(root, folder), shared)


def _make_removable(scratch: Path) -> None:
    """A script may have made folders that their owner cannot empty."""
    for parent, folders, _ in os.walk(scratch):
        for path in (Path(parent, name) for name in folders):
            if not path.is_symlink():
                with contextlib.suppress(OSError):
                    path.chmod(0o700)
