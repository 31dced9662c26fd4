"""With `--import`, torchax's tanh goes wrong, but only in a process that has a script running."""

import sys

import torch
from torchax.ops import jaten, ops_registry  # noqa: F401

_entry = ops_registry.all_aten_ops[torch.ops.aten.tanh]
_right = _entry.func


def _tanh(x):
    is_late = getattr(sys.modules["__main__"], "step", 0) >= 3
    return -_right(x) if is_late else _right(x)


_entry.func = _tanh
