"""Standard output and error that neither fail on a closed pipe nor give orders to GitHub.

GitHub's runner obeys a line that starts with `::`, and `##[` anywhere in a line. Names and errors
come from users, so the last character of each marker is written as its escape. In JSON a marker can
only stand in a string, where the escape means the same. This is done everywhere, since a container
in a job does not know that it is on GitHub.
"""

import io
import re
import select
import sys
from typing import Any, TextIO

# Any byte beyond ASCII may be a part of one of Unicode's blanks.
_BLANKS = bytes([9, 11, 12, *range(28, 33), *range(128, 256)])
_MARKER = re.compile(rb"[\r\n][" + re.escape(_BLANKS) + rb"]*::|##\[")


class _Guarded(io.FileIO):
    # As much of what was written as could be the start of a marker.
    _behind = b"\n"

    def write(self, data: Any) -> int:
        whole = self._behind + bytes(data)
        escaped = _MARKER.sub(lambda found: found[0][:-1] + b"\\u%04x" % found[0][-1], whole)
        self._send(escaped[len(self._behind) :])
        line = escaped[max(escaped.rfind(b"\n"), escaped.rfind(b"\r"), 0) :]
        is_open = line[:1] in b"\r\n" and line[1:].lstrip(_BLANKS) in (b"", b":")
        self._behind = b"\n" + line[1:].lstrip(_BLANKS) if is_open else escaped[-2:]
        return len(data)

    def _send(self, data: bytes) -> None:
        try:
            while data:
                select.select((), (self,), ())
                data = data[super().write(data) or 0 :]
        except BrokenPipeError:
            # After `| head` has left, the work still ends, writes its files and gives its status.
            return


class _Stream(io.TextIOWrapper):
    def __init__(self, unguarded: TextIO) -> None:
        raw = io.BufferedWriter(_Guarded(unguarded.fileno(), "w", closefd=False))
        super().__init__(raw, unguarded.encoding, "backslashreplace", None, True)
        # For the gate's own annotations.
        self.unguarded = unguarded


def guard_streams() -> None:
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if stream is not None and stream is getattr(sys, f"__{name}__"):
            stream.reconfigure(errors="backslashreplace")
            setattr(sys, name, _Stream(stream))
