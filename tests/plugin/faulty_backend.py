"""A plug-in backend: the CPU, with ops that take the process down."""

import os
import time
from pathlib import Path
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from opcov.backends.base import Adapter

SHAPES_SEEN = set()


class Fatal(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        # Of two calls to atan that differ only in this, a trace keeps the first.
        if name == "neg" or (name == "atan" and args[0][0, 0] < args[0][-1, 0]):
            os.abort()
        if name == "cos":
            if marker := os.environ.get("HANG_MARKER"):
                Path(marker).touch()
            time.sleep(600)
        if name == "tan":
            hoard = [torch.ones(1 << 25) for _ in range(24)]
            time.sleep(600 * len(hoard))
        if name == "cosh" and (marker := os.environ.get("STALL_MARKER")):
            Path(marker).touch()
            time.sleep(600)
        if name == "sinh" and (once := Path(os.environ["ONCE_MARKER"])).exists():
            fault = once.read_text()
            once.unlink()
            time.sleep(600 * (fault == "hang"))
            return func(*args) + 1
        if name == "asinh" and "WEARS_OUT" in os.environ:
            SHAPES_SEEN.add(args[0].shape)
            return func(*args) + (len(SHAPES_SEEN) > 1)
        return func(*args, **(kwargs or {}))


class Faulty(Adapter):
    def __init__(self, name, settings):
        super().__init__("device:cpu", settings)
        if version := os.environ.get("FAULTY_VERSION"):
            self.package = SimpleNamespace(__file__=__file__, __version__=version)

    def running(self):
        return Fatal()
