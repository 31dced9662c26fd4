"""Reads on the host and repeated compiles, as a model's recorded calls show them."""

import pytest
import torch
from helpers import Function

from opcov.records.modes import MODES
from opcov.tracers.recording.eager import record_eager
from opcov.worker.model.hazards import hazards_of


def hazards(forward, kind, mode="eager", is_lazy=False):
    graph = record_eager(Function(forward), (torch.arange(64.0).sin().reshape(8, 8),), {})
    return [each for each in hazards_of(graph, MODES[mode], is_lazy) if each.kind == kind]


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
    assert sum(each.count for each in hazards(forward, "host_read")) == reads


def loop(step, read=lambda x: None):
    def forward(x):
        for number in range(6):
            x = step(x, number)
            read(x)
        return x + 1

    return forward


def grow(x, number):
    return torch.cat([x, x[-1:]])


def read_sum(x):
    return x.sum().item()


# The counts are for a backend that compiles each call, for a lazy one, and for `jit`.
@pytest.mark.parametrize(
    ("forward", "counts", "advice"),
    [
        (loop(grow, read_sum), [6, 6, 6], "Pad"),
        (loop(lambda x, i: x + x[:, i : i + 1], read_sum), [6, 6, 6], "Pad"),
        (loop(grow), [6, 0, 0], None),
        (loop(lambda x, i: x.tanh(), read_sum), [0, 6, 0], "sync()"),
        (loop(lambda x, i: x.tanh(), torch.Tensor.cpu), [0, 0, 0], None),
        (loop(lambda x, i: x * (i + 0.5) + i), [0, 0, 0], None),
    ],
)
def test_a_loop_compiles_again_only_where_the_backend_would(forward, counts, advice):
    ways = [("eager", False), ("eager", True), ("jit", True)]
    found = [hazards(forward, "recompile", *way) for way in ways]
    assert [sum(each.count for each in some) for some in found] == counts
    assert all(advice in each.advice for each in found[1])
