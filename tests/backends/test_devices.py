"""What opcov assumes of devices that it has never met."""

import os

import pytest
import torch

from opcov.backends import device_messages
from opcov.backends.base import Adapter
from opcov.records.backends import Settings

LACKS = "operator 'aten::mode.values' is not implemented for TPU."


def started(precision=None):
    adapter = Adapter("device:cpu", Settings(matmul_precision=precision))
    adapter.start()
    return adapter


@pytest.mark.parametrize("kind", [RuntimeError, NotImplementedError])
def test_a_refusal_in_torch_tpus_words_is_a_missing_op(kind):
    assert started().missing_op(kind(f"{LACKS} Please file a request")) == "aten.mode.values"
    assert started().missing_op(kind("the shapes differ")) is None


def test_a_logged_fallback_is_noted(capfd):
    ops = []
    with device_messages.noting_fallbacks(ops):
        os.write(2, f"W0101 {LACKS} Falling back to CPU\n".encode() * 2)
    assert ops == ["aten.mode"]


@pytest.mark.parametrize(("precision", "allowed"), [(None, False), ("high", True)])
def test_tf32_follows_the_precision(precision, allowed):
    with started(precision).running():
        assert torch.backends.cudnn.allow_tf32 == torch.backends.cuda.matmul.allow_tf32 == allowed


def test_a_precision_that_the_device_chose_is_left_alone():
    torch.set_float32_matmul_precision("medium")
    try:
        assert started().effective_settings()["matmul_precision"] == "default"
    finally:
        torch.set_float32_matmul_precision("highest")
