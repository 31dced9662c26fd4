"""What the names of related ops have in common."""

import functools
import re

from opcov.records.op_names import base_name

_PREFIX = re.compile(r"^(native|special|linalg|fft|unsafe)_")
_SUFFIX = re.compile(
    r"(_(backward.*|forward.*|legit.*|with_indices|functional|ex|(?<!index_)copy))+$"
)


@functools.cache
def stem(op: str) -> str:
    """`softmax` for `aten._softmax.default`, `torch.softmax` and `aten._softmax_backward_data`."""
    name = (base_name(op) if "." in op else op).strip("_")
    return _SUFFIX.sub("", _PREFIX.sub("", name))
