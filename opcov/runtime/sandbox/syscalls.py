"""The Linux system calls that `os` lacks. Each raises OSError."""

import ctypes
import os

CLONE_NEWNS, CLONE_NEWUSER = 0x20000, 0x10000000
MS_RDONLY, MS_REMOUNT, MS_BIND, MS_REC, MS_PRIVATE = 1, 32, 4096, 16384, 1 << 18
MNT_DETACH = 2

_LIBC = ctypes.CDLL(None, use_errno=True)


def call(name: str, *arguments: int | str | bytes | os.PathLike[str] | None) -> int:
    """Call a function of the C library."""
    result: int = getattr(_LIBC, name)(*map(_for_c, arguments))
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{name}: {os.strerror(number)}")
    return result


def _for_c(value: int | str | bytes | os.PathLike[str] | None) -> object:
    if value is None:
        return None
    return ctypes.c_long(value) if isinstance(value, int) else os.fsencode(value)
