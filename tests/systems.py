"""Making a child process find this machine as restricted as others are, and comparing folders."""

import ctypes
import errno
import os
import platform
import signal
import struct

_LIBC = ctypes.CDLL(None, use_errno=True)
_UNSHARE = {"x86_64": 272, "aarch64": 97}
_LANDLOCK_CREATE_RULESET = 444


def _prctl(*arguments):
    words = [ctypes.c_long(each) if isinstance(each, int) else each for each in arguments]
    assert _LIBC.prctl(*words, *[ctypes.c_long(0)] * (5 - len(words))) == 0


def _unprivileged():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if os.geteuid() == 0:
        drop_capability, system_administration = 24, 21
        _prctl(drop_capability, system_administration)


def _refuse(*calls):
    """With a seccomp filter, as Docker does."""
    load, jump_if_equal, give, refusal, leave = 0x20, 0x15, 0x06, 0x50000, 0x7FFF0000
    steps = [(load, 0, 0, 0)]
    for number in (_UNSHARE[platform.machine()], *calls):
        steps += [(jump_if_equal, 0, 1, number), (give, 0, 0, refusal | errno.EPERM)]
    steps.append((give, 0, 0, leave))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    no_new_privileges, set_seccomp, filtering = 38, 22, 2
    _prctl(no_new_privileges, 1)
    _prctl(set_seccomp, filtering, struct.pack("HP", len(steps), ctypes.addressof(code)))


# Each is a `preexec_fn`.
SYSTEMS = {
    "as it is": None,
    "unprivileged": _unprivileged,
    "no namespaces": _refuse,
    "nothing": lambda: _refuse(_LANDLOCK_CREATE_RULESET),
}


def snapshot(folder, but):
    """Every path beneath a folder with its content and times, apart from folders named `but`."""

    def state(path):
        if path.is_symlink():
            return path.readlink()
        return path.is_file() and (path.read_bytes(), path.stat().st_mtime_ns, path.stat().st_mode)

    paths = (path for path in folder.rglob("*") if but not in path.relative_to(folder).parts)
    return {path: state(path) for path in paths}
