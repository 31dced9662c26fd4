"""Letting models share their cases, as the layers of one model do.

Calls count as one if they differ only in values of one kind. Masks must be equal to the last
element, and so must indices, until a few sets of them have been kept.
"""

import base64
import functools
import math
import zlib
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace

import numpy as np

from opcov.records.cases import Case, TensorSpec
from opcov.records.traces import Trace, Use

_INDEX_VARIANTS = 3
# Values from this size up are told apart by their magnitude, and those from `_MASK` up are masks.
_LARGE, _MASK = 64, 1e9


class SharedCases:
    def __init__(self) -> None:
        self._known: dict[Hashable, dict[Hashable, Case]] = defaultdict(dict)

    def share(self, trace: Trace) -> Trace:
        """The trace, with an earlier model's case wherever one can stand for its own."""
        modes = {}
        for mode, recording in trace.modes.items():
            uses: dict[str, Use] = {}
            for use in recording.uses:
                case = self._stand_in(use.case)
                first = uses.get(case.id, replace(use, case=case, count=0))
                uses[case.id] = replace(first, count=first.count + use.count)
            modes[mode] = replace(recording, uses=tuple(uses.values()))
        return replace(trace, modes=modes)

    def _stand_in(self, case: Case) -> Case:
        layouts = [(t.shape, t.dtype, t.strides, t.host, t.requires_grad) for t in case.tensors]
        summaries = list(map(_summary, case.tensors))
        calls = repr((case.call, case.views, case.later_views, case.reader, case.unchecked))
        variants = self._known[calls, tuple(layouts), tuple(kind for kind, _ in summaries)]
        indices = tuple(exact for _, exact in summaries)
        if indices not in variants and len(variants) >= _INDEX_VARIANTS:
            return next(iter(variants.values()))
        return variants.setdefault(indices, case)


@functools.lru_cache(1 << 14)
def _summary(spec: TensorSpec) -> tuple[Hashable, str | None]:
    """What must be equal, and the indices that should be."""
    is_wide = spec.dtype in ("float64", "int64", "int32")
    stored = spec.dtype if spec.sketch is None else "float64" if is_wide else "float32"
    if not stored.startswith(("float16", "float32", "float64", "int", "uint")):
        return (spec.data, spec.data_shape, spec.sketch), None
    values = np.frombuffer(
        zlib.decompress(base64.b64decode(spec.sketch or spec.data or "")), stored
    )
    if not values.size:
        return (), None
    low, high = float(values.min()), float(values.max())
    if values.dtype.kind != "f":
        is_mask = low >= 0 and high <= 1
        return (spec.data, spec.data_shape) if is_mask else (low < 0, low == high), spec.data
    largest = max(-low, high)
    size = math.frexp(largest)[1] // 3 if largest >= _LARGE else 0
    special = ~(np.abs(values.astype(np.float64)) < _MASK)
    masked = (
        spec.data if spec.sketch else np.where(special, values, 0).tobytes() * special.any().item()
    )
    return (low < 0, low == 0, low == high, size, masked or None), None
