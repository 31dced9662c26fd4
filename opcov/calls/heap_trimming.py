"""Returning to the system what a large model has left free."""

import ctypes
import gc


def give_memory_back() -> None:
    gc.collect()
    trim_heap()


def trim_heap() -> None:
    """Only what has been freed already, which takes far less time."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
