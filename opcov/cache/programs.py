"""The folder in which a backend's compiler keeps its programs from one run to the next."""

import contextlib
import os
import platform
import shutil
from pathlib import Path

from opcov.formats.files import cache_folder, short_hash

# About 500 MiB of the small programs that single calls compile to.
_MOST_FILES = 60_000


def programs_folder() -> Path:
    """Machine code is for this machine alone. A folder that has grown too large starts afresh."""
    parent = cache_folder().absolute() / "programs"
    folder = parent / short_hash(platform.node())
    if sum(len(files) for _, _, files in os.walk(parent)) > _MOST_FILES:
        shutil.rmtree(parent, ignore_errors=True)
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return folder
