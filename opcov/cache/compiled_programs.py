"""The folder in which a backend's compiler keeps its programs from one run to the next."""

import contextlib
import os
import platform
from pathlib import Path

from opcov.formats.files import cache_folder, short_hash

# About 500 MiB of the small programs that single calls compile to.
_MOST_FILES = 60_000


def programs_folder() -> Path:
    """Machine code is for this machine alone. A folder that has grown too large loses half."""
    parent = cache_folder().absolute() / "programs"
    folder = parent / short_hash(platform.node())
    if sum(len(files) for _, _, files in os.walk(parent)) > _MOST_FILES:
        _drop_older_half(parent)
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return folder


def _drop_older_half(parent: Path) -> None:
    """Folders stay, since another run may be writing there. It compiles what it does not find."""
    ages = {}
    for path in (Path(folder, name) for folder, _, names in os.walk(parent) for name in names):
        with contextlib.suppress(OSError):
            ages[path] = path.stat().st_mtime_ns
    for path in sorted(ages, key=ages.__getitem__)[: len(ages) // 2]:
        with contextlib.suppress(OSError):
            path.unlink()
