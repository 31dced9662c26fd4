"""Keeping a model's code off the network and out of the user's checkout.

Models write beside their own files, so they run from a private copy. The guards stop accidents,
not hostile code.
"""

import errno
import os
import shutil
import socket
import sys
from pathlib import Path
from typing import Any

# Larger files are linked, not copied.
_COPY_BYTES = 1 << 20
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_LOOKUPS = ("socket.getaddrinfo", "socket.gethostbyname")
_PROGRAMS = ("subprocess.Popen", "os.system", "os.exec", "os.posix_spawn")
_CHANGES = ("os.mkdir", "os.remove", "os.rmdir", "os.rename")


def enter(checkout: Path, package: str, folder: Path) -> Path:
    """Make a copy of the checkout in the folder, go there for good, and return its root."""
    root = folder / "checkout"
    root.mkdir()
    for entry in checkout.iterdir():
        if entry.name == package:
            ignore = shutil.ignore_patterns("__pycache__")
            shutil.copytree(entry, root / package, True, ignore, _copy_or_link)
        elif not entry.name.startswith("."):
            (root / entry.name).symlink_to(entry)
    os.chdir(root)
    sys.path.insert(0, str(root))
    _guard(checkout.resolve(), folder.resolve())
    return root


def _copy_or_link(source: str, target: str) -> None:
    if os.path.getsize(source) > _COPY_BYTES:
        os.symlink(source, target)
    else:
        shutil.copyfile(source, target)


def _guard(checkout: Path, own: Path) -> None:
    def refuse_if_inside(path: Path) -> None:
        if path.is_relative_to(checkout) and not path.is_relative_to(own):
            raise PermissionError(errno.EACCES, "opcov does not write into the checkout", str(path))

    def audit(event: str, args: tuple[Any, ...]) -> None:
        is_remote = (
            event in ("socket.connect", "socket.sendto") and args[0].family != socket.AF_UNIX
        )
        if is_remote or event in _LOOKUPS:
            raise OSError(errno.ENETUNREACH, "there is no network while a model is traced")
        if event in _PROGRAMS:
            # A program could do both, and would be out of sight.
            raise FileNotFoundError(errno.ENOENT, "no program runs while a model is traced")
        if event == "open" and args[2] & _WRITING and not isinstance(args[0], int):
            refuse_if_inside(Path(os.fsdecode(args[0])).resolve())
        elif event in _CHANGES:
            for name in args[: 1 + (event == "os.rename")]:
                path = Path(os.fsdecode(name))
                refuse_if_inside(path.parent.resolve() / path.name)

    sys.addaudithook(audit)
