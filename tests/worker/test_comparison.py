"""The model check's comparison can fail, however noisy the model is."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from opcov.worker.model.comparison import Noise, Precision, compare
from opcov.worker.model.result_keys import Key

OUTPUT = Key("output", "output")
DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def grade(wanted, got, noise=0.0, key=OUTPUT):
    precision = Precision(torch.finfo(wanted.dtype).eps)
    return compare({key: wanted}, {key: got}, {key: Noise(noise)}, precision).grade


@st.composite
def outputs(draw):
    """Of any size and spread, some with a few huge activations or with mask values."""
    generator = torch.Generator().manual_seed(draw(st.integers(0, 999)))
    values = torch.randn(draw(st.sampled_from((1, 7, 500))), generator=generator)
    values = (values + values.sign() / 4) * draw(st.sampled_from((1e-3, 1, 10)))
    values[1:2] *= draw(st.sampled_from((1, 1000)))
    return values.to(draw(st.sampled_from(DTYPES)))


@settings(derandomize=True, max_examples=300, deadline=None)
@given(
    outputs(),
    st.sampled_from((0, 0.1, 0.9, 1.1, -1, float("nan"))),
    st.sampled_from((0, 1e-6, 1e-2, 1, float("inf"))),
    st.sampled_from((OUTPUT, Key("gradient", "weight"))),
)
def test_zeros_and_a_scaled_answer_are_never_right(wanted, factor, noise, key):
    assert grade(wanted, wanted * factor, noise, key) != "right"


@settings(derandomize=True, max_examples=100, deadline=None)
@given(outputs())
def test_one_rounding_step_is_right(wanted):
    assert grade(wanted, wanted.nextafter(torch.zeros_like(wanted))) == "right"


@pytest.mark.parametrize("huge", [3e3, -3e38])
def test_a_huge_element_excuses_nothing_in_the_rest(huge):
    wanted = torch.linspace(1, 2, 4000).bfloat16().index_fill(0, torch.tensor(0), huge)
    assert grade(wanted, torch.cat([wanted[:1], wanted[1:] / 2]), noise=0.005) == "wrong"


@pytest.mark.parametrize("value", [0.0, float("nan")])
def test_agreeing_on_nothing_shows_nothing(value):
    assert grade(torch.full((4,), value), torch.full((4,), value)) == "undecided"


def test_a_large_error_that_rounding_explains_is_neither_right_nor_wrong():
    wanted = torch.arange(1.0, 100).sin()
    assert grade(wanted, wanted.roll(1), noise=1) == "undecided"
    assert grade(wanted, wanted.roll(1), noise=1e-6) == "wrong"


def test_float8_state_is_compared():
    wanted = torch.linspace(-4, 4, 9).to(torch.float8_e4m3fn)
    assert grade(wanted, wanted.clone()) == "right"
    assert grade(wanted, (-wanted.float()).to(wanted.dtype)) == "wrong"
