"""Naming the line of a model that makes a call."""

import functools
import sys
import sysconfig
import traceback
from collections.abc import Collection, Iterable
from pathlib import Path
from types import FrameType

import opcov
from opcov.errors import encodable, one_line

Frames = Iterable[tuple[str, int]]
_OWN = (Path(__file__).parents[1], Path(opcov.__file__).parent)
_STANDARD = Path(sysconfig.get_path("stdlib"))


@functools.cache
def is_opcovs(filename: str) -> bool:
    return any(map(Path(filename).is_relative_to, _OWN))


@functools.cache
def _describe(filename: str) -> str | None:
    """A portable name for a file, unless it is opcov's or Python's own."""
    path = Path(filename)
    if filename.startswith("<") or is_opcovs(filename):
        return None
    if path.is_relative_to(_STANDARD) and not filename.count("-packages/"):
        return None
    roots = [Path(entry) for entry in sys.path if path.is_relative_to(entry or ".")]
    short = path.relative_to(max(roots, key=lambda root: len(root.parts))) if roots else path.name
    return encodable(str(short))


def source_line(frames: Frames, foreign: Collection[str] = ()) -> str:
    """`file:line` of the innermost frame in the model's own code, else in a torch layer.

    `foreign` are the packages, beside torch, that are no part of a model.
    """
    in_layer = ""
    for filename, line in frames:
        if (short := _describe(filename)) is None:
            continue
        if short.partition("/")[0] not in ("torch", *foreign):
            return f"{short}:{line}"
        if not in_layer and "nn/modules" in short:
            in_layer = f"{short}:{line}"
    return in_layer


def current_frames() -> Frames:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        yield frame.f_code.co_filename, frame.f_lineno
        frame = frame.f_back


def frames_of(error: BaseException) -> list[tuple[str, int]]:
    walked = traceback.walk_tb(error.__traceback__)
    return [(frame.f_code.co_filename, line) for frame, line in walked][::-1]


def explained(error: BaseException) -> str:
    where = source_line(frames_of(error))
    return one_line(error) + (f" (at {where})" if where else "")
