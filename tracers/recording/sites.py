"""Naming the line of a model that makes a call."""

import functools
import sys
from collections.abc import Iterable
from pathlib import Path

import torch

from opcov import calls

_TORCH = Path(torch.__file__).parent
_OWN = (Path(__file__).parents[1], Path(calls.__file__).parents[1])


@functools.cache
def _describe(filename: str) -> tuple[str, bool] | None:
    """A portable name for a file, and whether it is part of torch."""
    path = Path(filename)
    if filename.startswith("<") or any(map(path.is_relative_to, _OWN)):
        return None
    roots = [Path(entry) for entry in sys.path if path.is_relative_to(entry or ".")]
    short = path.relative_to(max(roots, key=lambda root: len(root.parts))) if roots else path.name
    return str(short), path.is_relative_to(_TORCH)


def source_line(frames: Iterable[tuple[str, int]]) -> str:
    """`file:line` of the innermost frame in the model's own code, else in a torch layer."""
    in_layer = ""
    for filename, line in frames:
        described = _describe(filename)
        if described is None:
            continue
        short, in_torch = described
        if not in_torch:
            return f"{short}:{line}"
        if not in_layer and "nn/modules" in short:
            in_layer = f"{short}:{line}"
    return in_layer
