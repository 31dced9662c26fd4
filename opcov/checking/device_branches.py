"""Calls that a library makes otherwise on an accelerator than on the CPU, where it was traced.

A live run takes the library's own branch. A stored trace has only this table to go by.
"""

from dataclasses import replace

from opcov.records.traces import Recording, Use

# By the calling file and the op, the dtype that takes the place of float32 there.
_OFF_CPU = {("transformers/integrations/moe.py", "torch.histc"): "int32"}
_OPS = {op for _, op in _OFF_CPU}


def on_any_device(recording: Recording) -> Recording:
    return replace(recording, uses=tuple(map(_on_any_device, recording.uses)))


def _on_any_device(use: Use) -> Use:
    call = use.case.call
    for site in use.sites if call.op in _OPS else ():
        if dtype := _OFF_CPU.get((site.source.rpartition(":")[0], call.op)):
            return replace(use, case=replace(use.case, call=replace(call, off_cpu=dtype)))
    return use
