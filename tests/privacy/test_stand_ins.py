"""Stand-ins keep what decides a verdict, and nothing that gives the values away."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import graph_of
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from opcov.calls import input_values
from opcov.calls.synthetic_values import matrix_stand_in, stand_in
from opcov.records.redaction import redacted_text
from opcov.tracers.cases.anonymous import with_stand_ins
from opcov.tracers.cases.case_maker import health
from opcov.tracers.cases.dedupe import dedupe

SEEDED = settings(derandomize=True, deadline=None, max_examples=150, database=None)
SHAPES = arrays.array_shapes(min_dims=0, max_dims=3, max_side=6)
torch.manual_seed(0)


def made_for(tensor, make=stand_in):
    return make(tensor, np.random.default_rng(0))


@SEEDED
@given(arrays.arrays(st.sampled_from(["int64", "int8", "uint8", "bool"]), SHAPES))
def test_indices_stay_in_range(values):
    tensor = torch.from_numpy(values)
    made = made_for(tensor)
    assert (made.shape, made.dtype) == (tensor.shape, tensor.dtype)
    assert min(int(tensor.min()), 0) <= int(made.min()) <= int(made.max())
    assert int(made.max()) <= max(int(tensor.max()), 0)


@SEEDED
@given(arrays.arrays("float32", SHAPES))
def test_floats_keep_their_domain_and_their_special_values(values):
    tensor = torch.from_numpy(values)
    made = made_for(tensor)
    for special in (torch.isnan, torch.isposinf, torch.isneginf):
        assert special(made).sum() == special(tensor).sum()
    finite, new = tensor.nan_to_num(0, 0, 0), made.nan_to_num(0, 0, 0)
    assert finite.min().clamp(max=0) <= new.min() <= new.max() <= finite.max().clamp(min=0)


def test_tensors_that_are_roughly_alike_get_the_same_stand_in():
    first, second = torch.rand(2, 5, 9) * 0.4 + 0.3
    for tensor, low, high in ((first, 0.251, 0.76), (second, 0.262, 0.81)):
        tensor[0, :2] = torch.tensor([low, high])
    assert torch.equal(made_for(first), made_for(second))
    ids = torch.tensor([[31337, 4242, 777, 4242], [790, 29000, 5000, 5000]])
    assert torch.equal(made_for(ids[0]), made_for(ids[1]))
    mask = torch.rand(6, 9) > 0.5
    assert torch.equal(made_for(mask), made_for(mask[torch.randperm(6)][:, torch.randperm(9)]))


def test_a_row_that_a_mask_hides_stays_hidden():
    mask = torch.rand(6, 9) > 0.3
    mask[2] = False
    assert sorted(made_for(mask).sum(1)) == sorted(mask.sum(1))


@pytest.mark.parametrize("seed", range(20))
def test_a_matrix_keeps_its_form_and_rank(seed):
    factor = torch.randn(3, 6, 4, generator=torch.Generator().manual_seed(seed)).double()
    made = made_for(factor @ factor.mT, matrix_stand_in)
    assert torch.equal(made, made.mT)
    assert torch.linalg.matrix_rank(made).tolist() == [4] * 3
    assert not made_for(torch.randn(5, 5).tril(), matrix_stand_in).triu(1).any()


def packed(x):
    lengths = torch.tensor([40, 33, 21, 7])
    sequence = torch.nn.utils.rnn.pack_padded_sequence(x.expand(40, 4, 8), lengths)
    return torch.nn.GRU(8, 3)(sequence)[1]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.linalg.cholesky(x @ x.T + torch.eye(4).to(x.device)),
        lambda x: torch.zeros_like(x).scatter(1, x.argsort(1), x),
        lambda x: F.binary_cross_entropy(x.sigmoid(), (x > 0).float()),
        lambda x: x.clone().masked_scatter(x > 0, x[x > 0].log()),
        lambda x: torch.searchsorted(x.sort().values, x),
        packed,
    ],
)
def test_the_cpu_takes_the_stand_ins(function):
    graph = graph_of(function, torch.randn(4, 8))
    own = dedupe(graph)
    shared = with_stand_ins(own, graph, "model")
    assert {step.case for step in graph.steps} == {use.case.id for use in shared.uses}
    assert shared.uses != own.uses
    for use in shared.uses:
        assert use.case.unchecked is None
        assert health(use.case, map(input_values.build, use.case.tensors))[:2] == (True, True)


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("expected 0.25, observed -3e-05 at [4, 1]", "expected …, observed … at [4, 1]"),
        (
            "index 31337 is over size 512 (at a.py:31337)",
            "index … is over size 512 (at a.py:31337)",
        ),
        ("got Array([[1, 2]], dtype=int32)", "got Array(…, dtype=int32)"),
        ("loss is 0.693147, off by 0.31", "loss is …, off by 0.31"),
        ("torch 2.9.0: expected float32, observed int32", None),
        ("31337 of 40000 elements differ", None),
    ],
)
def test_a_message_loses_its_values_alone(text, shown):
    assert redacted_text(text, {31337}) == (shown or text)
