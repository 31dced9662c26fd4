"""Making the file tree read-only for a process and its children, which takes no privilege."""

import os
import struct
from collections.abc import Iterable
from pathlib import Path

from opcov.runtime.sandbox.syscalls import call

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_NO_NEW_PRIVILEGES = 38
_WRITE_FILE, _TRUNCATE = 1 << 1, 1 << 14
# Bits 4 to 13 stand for removing, making and moving each kind of file.
_CHANGE = _WRITE_FILE | _TRUNCATE | sum(1 << bit for bit in range(4, 14))
# Before this version, in Linux 6.2, any file could still be truncated.
_VERSION = 3


def is_available() -> bool:
    try:
        return call("syscall", _CREATE_RULESET, None, 0, 1) >= _VERSION
    except OSError:
        return False


def restrict(writable: Iterable[Path]) -> None:
    """From now on only these folders, shared memory and devices can be written to."""
    rules = dict.fromkeys((Path("/dev"), Path("/proc")), _WRITE_FILE)
    rules |= dict.fromkeys((Path("/dev/shm"), *writable), _CHANGE)
    ruleset = call("syscall", _CREATE_RULESET, struct.pack("=Q", _CHANGE), 8, 0)
    for folder in filter(Path.is_dir, rules):
        descriptor = os.open(folder, os.O_PATH)
        call("syscall", _ADD_RULE, ruleset, 1, struct.pack("=Qi", rules[folder], descriptor), 0)
        os.close(descriptor)
    call("prctl", _NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    call("syscall", _RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)
