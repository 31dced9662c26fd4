"""How torch devices say that they lack an op, or that they ran it on the CPU."""

import contextlib
import os
import re
import stat
import sys
from collections.abc import Iterator
from pathlib import Path

from opcov.records.op_names import without_overload

_OP = r"'(\w+::[\w.]+)'"
# The dispatcher's and MPS's words, and then torch_tpu's, whose error has had several classes.
_NO_KERNEL = re.compile(rf"(?:Could not run|The operator) {_OP}")
_REFUSED = re.compile(rf"operator {_OP} is not implemented for")
_FELL_BACK = re.compile(rf"operator {_OP} is not implemented for \w+\. Falling back to CPU")
_STDERR = 2


def missing_op(error: BaseException) -> str | None:
    found = _NO_KERNEL.search(str(error)) if isinstance(error, NotImplementedError) else None
    found = found or _REFUSED.search(str(error))
    return found[1].replace("::", ".") if found else None


def falls_back() -> bool:
    """Whether a device's catch-all kernel runs an op. torch_tpu's raises, unless told otherwise."""
    return "torch_tpu" not in sys.modules


@contextlib.contextmanager
def noting_fallbacks(ops: list[str]) -> Iterator[None]:
    """C++ logs a fallback to standard error, which in a worker is a file."""
    before = os.fstat(_STDERR)
    try:
        yield
    finally:
        if stat.S_ISREG(before.st_mode) and os.fstat(_STDERR).st_size > before.st_size:
            with contextlib.suppress(OSError), Path(f"/proc/self/fd/{_STDERR}").open("rb") as log:
                log.seek(before.st_size)
                found = _FELL_BACK.findall(log.read().decode(errors="replace"))
                ops += dict.fromkeys(map(without_overload, found))
