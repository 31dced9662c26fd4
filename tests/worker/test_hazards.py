"""Reads on the host, as a model's recorded calls show them."""

import pytest
import torch
from helpers import Function

from opcov.tracers.recording.eager import record_eager
from opcov.worker.replay.hazards import hazards_of


@pytest.mark.parametrize(
    ("forward", "reads"),
    [
        (lambda x: x * x.max().item(), 1),
        (lambda x: x * float(x.sin().cpu().numpy().std()), 1),
        (lambda x: x * sum(x[0].tolist()), 1),
        (lambda x: x[x > 0] * 2, 1),
        (lambda x: x.nonzero() * torch.equal(x, x), 2),
        (lambda x: x[x.argmax(0)] * x.shape[0], 0),
        (lambda x: x.sin().cpu(), 0),
    ],
)
def test_each_read_in_mid_run_counts_once(forward, reads):
    graph = record_eager(Function(forward), (torch.arange(16.0).sin().reshape(4, 4),), {})
    assert sum(each.count for each in hazards_of(graph) if each.kind == "host_read") == reads
