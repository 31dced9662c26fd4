"""Where a script meets the limits of the sandbox that `opcov run` puts it in.

Nothing here protects a file. It works around one limit, and keeps the script from being blamed for
the others.
"""

import contextlib
import errno
import functools
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

# The variable that tells a process which kind of sandbox it is in.
VARIABLE, OVERLAY, LANDLOCK = "OPCOV_SANDBOX", "overlay", "landlock"
_SYMPTOMS = {
    OVERLAY: (*map(os.strerror, (errno.EROFS, errno.EOVERFLOW, errno.EBUSY, errno.EXDEV)),),
    LANDLOCK: (
        *map(os.strerror, (errno.EACCES, errno.EXDEV)),
        # SQLite's words, and those of `shutil` for a folder that was too large to copy.
        *("readonly database", "rmtree on a symbolic link"),
    ),
}
_WAYS_OUT = {
    OVERLAY: "have it write to a new folder",
    LANDLOCK: "have it write new files in the working folder, or allow user namespaces",
}
_TAIL_BYTES = 500


def refusal(error: BaseException, said: str) -> str | None:
    """Why the script ended, if the sandbox is the cause. `said` is its last line of errors.

    Native code and other programs give no error number, so this goes by the system's wording.
    """
    kind = os.environ.get(VARIABLE, "")
    for text in (*_messages(error), said):
        if any(symptom in text for symptom in _SYMPTOMS.get(kind, ())):
            return f"opcov refused a write to keep your files safe; {_WAYS_OUT[kind]}"
    return None


def _messages(error: BaseException | None) -> Iterator[str]:
    while error is not None:
        if isinstance(error, subprocess.CalledProcessError):
            yield str(error.stderr or error.output or _end_of_log())
        elif not _is_denied_anyway(error):
            yield str(error)
        error = error.__context__


def _is_denied_anyway(error: BaseException) -> bool:
    """Landlock has no say in `access`, which therefore tells what the user may do outside it."""
    if not (isinstance(error, PermissionError) and isinstance(error.filename, str)):
        return False
    path = Path(error.filename).absolute()
    nearest = next(filter(os.path.exists, (path, *path.parents)))
    return not os.access(nearest, os.R_OK | os.W_OK)


def last_words() -> str:
    """The last line that the script wrote to standard error."""
    sys.stderr.flush()
    return _end_of_log().decode(errors="replace").strip().rpartition("\n")[2]


def _end_of_log() -> bytes:
    """A worker's standard error is a file, which the programs that it starts write to."""
    log = Path("/proc/self/fd/2")
    return log.read_bytes()[-_TAIL_BYTES:] if log.is_file() else b""


@contextlib.contextmanager
def renaming_by_copy() -> Iterator[None]:
    """Without privileges, overlayfs renames no folder that was there, and nothing across mounts."""
    with mock.patch.multiple(os, rename=_or_copying(os.rename), replace=_or_copying(os.replace)):
        yield


def _or_copying(rename: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(rename)
    def renaming(src: Any, dst: Any, **descriptors: Any) -> None:
        try:
            rename(src, dst, **descriptors)
        except OSError as error:
            if error.errno != errno.EXDEV or descriptors:
                raise
            _move(Path(os.fsdecode(src)), Path(os.fsdecode(dst)), rename)

    return renaming


def _move(source: Path, destination: Path, rename: Callable[..., None]) -> None:
    """The last step is a rename, so that it refuses and replaces what a rename would."""
    is_folder = source.is_dir() and not source.is_symlink()
    with tempfile.TemporaryDirectory(dir=destination.parent) as beside:
        copy = Path(beside, "copy")
        if is_folder:
            shutil.copytree(source, copy, symlinks=True)
        else:
            shutil.copy2(source, copy, follow_symlinks=False)
        rename(copy, destination)
    if is_folder:
        shutil.rmtree(source)
    else:
        source.unlink()
