"""A private copy of the working folder, with links in the place of what is too large to copy."""

import contextlib
import os
import shutil
from collections import deque
from collections.abc import Collection, Iterator
from pathlib import Path

SMALL_BYTES = 64 << 20
_TOTAL_BYTES = 512 << 20
_TOTAL_ENTRIES = 10_000
# A folder with more entries than this is taken for a data set.
_CROWDED = 2_000


def worth_copying(folder: Path, left_out: Collection[Path]) -> Iterator[Path]:
    """The folders and small files beneath `folder`, nearest first, for as long as there is room."""
    space, room, device = _TOTAL_BYTES, _TOTAL_ENTRIES, folder.stat().st_dev
    waiting = deque(_entries(folder))
    while waiting:
        path = waiting.popleft()
        if path in left_out or os.path.islink(path) or not os.access(path, os.R_OK):
            continue
        stat = path.stat()
        if path.is_file() and stat.st_size <= min(SMALL_BYTES, space):
            space -= stat.st_size
            yield path
        elif path.is_dir() and stat.st_dev == device and not _is_tooling(path):
            entries = _entries(path)
            if len(entries) <= min(_CROWDED, room):
                room -= len(entries)
                waiting += entries
                yield path


def make(folder: Path, root: Path, left_out: Collection[Path]) -> None:
    """Copy `folder` to its own path beneath `root`. Links make `../data` lead where it did."""
    folders = [*reversed(folder.parents), folder]
    within(root, folder).mkdir(parents=True)
    for path in worth_copying(folder, left_out):
        if path.is_dir():
            within(root, path).mkdir()
            folders.append(path)
        else:
            shutil.copy2(path, within(root, path))
    for path in (entry for each in folders for entry in _entries(each)):
        target = path.readlink() if os.path.islink(path) else path
        is_inward = target != path and target.is_relative_to(folder)
        with contextlib.suppress(FileExistsError):
            within(root, path).symlink_to(within(root, target) if is_inward else target)


def within(root: Path, path: Path) -> Path:
    return root / path.relative_to("/")


def _is_tooling(folder: Path) -> bool:
    return folder.name == ".git" or os.path.exists(folder / "pyvenv.cfg")


def _entries(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except OSError:
        return []
