"""opcov's own lowerings for torchax, beside the CPU."""

import ast
import importlib.util
import pkgutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import cases_of, in_a_worker

from opcov.backends import lowering_library
from opcov.backends.jax_patches.draft import LOWERINGS, Draft
from opcov.backends.jax_patches.shipped import with_shipped
from opcov.records.backends import Settings
from opcov.records.guidance import Cure

EVERY = tuple(op for each in lowering_library.definitions().values() for op in each.ops)
torch.manual_seed(0)
X, Q = torch.randn(3, 4, 5), torch.randn(2, 2, 4, 8)
LEFT_PADDED = torch.ones(2, 1, 4, 4, dtype=torch.bool).tril() & (torch.arange(4) > 0)
ROWS, MASK = torch.tensor([2, 0]), X[:, :, 0] > 0


def assigning(index, value):
    def assign(x, *parts):
        x[index(*parts)] = value(x)

    return assign


def training_batch_norm(x, mean, var):
    return F.batch_norm(x, mean, var, training=True)


# Each is wrong, missing or an error on torchax 0.0.13.
CALLS = {
    "a row that attends to nothing": (F.scaled_dot_product_attention, Q, Q, Q, LEFT_PADDED),
    "an empty group": (
        torch._grouped_mm,
        *(torch.randn(7, 8), torch.randn(3, 8, 4), torch.tensor([5, 5, 7], dtype=torch.int32)),
    ),
    "all true": (torch._is_all_true, MASK),
    "an integer before an index array": (lambda x, rows: x[0, :, rows], X, ROWS),
    "an index on the CPU": (lambda x: x[torch.tensor([2, 0])], X),
    "assigning by a list": (assigning(lambda: [0, 2], lambda _: 0), X),
    "assigning one row by a mask": (assigning(lambda m: m, lambda x: x[:1, 0] * 2), X, MASK),
    "copying a slice": (lambda x, y: x.copy_(y[0]), X, X + 1),
    "copying to the CPU": (lambda x: torch.zeros(3, 4, 5).copy_(x), X),
    "a tensor of tensors": (lambda n: torch.tensor([n[0], n[1]], device=n.device), ROWS),
    "a tensor like another": (lambda x: x.new_tensor([1, 2]), X),
    "keywords of linear": (lambda x, w: F.linear(input=x, weight=w), X, X[0]),
    "searching rows": (lambda a, b: torch.searchsorted(a, b, right=True), X.sort().values, X),
    "a sum in another dtype": (lambda m: m.sum(1, dtype=torch.float32), MASK),
    "narrowed indices": (lambda x, i: x.take_along_dim(i, 1), X, X.argsort(1)),
    "running statistics": (training_batch_norm, X, torch.zeros(4), torch.ones(4)),
    "cutting by padding": (lambda x: torch.ops.aten.pad(x, [-1, 2]), X),
    "adaptive pooling": (lambda x: F.adaptive_max_pool2d(x, (3, 2)), X),
    "antialiasing": (lambda x: F.interpolate(x, (3, 3), mode="bicubic", antialias=True), Q),
    "a negative argument": (lambda x: torch.polygamma(1, x), X * 4),
    "a polynomial": (torch.special.legendre_polynomial_p, X.tanh(), X.abs() * 6),
}
NOT_COMPILABLE = ("copying to the CPU",)


@pytest.fixture(scope="module")
def verdicts():
    """By name: on torchax as it is, and with the library in eager and compiled."""
    cases = [cases_of(f, *(t.clone() for t in args))[-1] for f, *args in CALLS.values()]
    compiled = [replace(case, call=replace(case.call, jit=True)) for case in cases]
    before = in_a_worker(cases, Settings())
    after = in_a_worker([*cases, *compiled], Settings(cures=(Cure("lowering", EVERY),)))
    return dict(zip(CALLS, zip(before, after, after[len(cases) :], strict=False), strict=True))


@pytest.mark.parametrize("name", CALLS)
def test_it_cures(verdicts, name):
    before, eager, compiled = verdicts[name]
    assert before.outcome in ("wrong", "missing", "error")
    assert eager.outcome == "ok", eager.detail
    assert compiled.outcome == "ok" or name in NOT_COMPILABLE, compiled.detail


def test_a_detour_of_copy_writes_to_tensors_and_to_slices():
    functions = (lambda x, y: x.copy_(y[0]), lambda x, y: x[1:].copy_(y[0]))
    cases = [cases_of(function, X.clone(), X + 1)[-1] for function in functions]
    found = in_a_worker(cases, Settings(cures=(Cure("detour", ("aten.copy_.default",)),)))
    assert [verdict.outcome for verdict in found] == ["ok", "ok"]


@pytest.mark.parametrize("op", EVERY)
def test_every_op_exists(op):
    assert pkgutil.resolve_name(op if op.startswith("torch.") else f"torch:ops.{op}")


def test_an_op_is_found_by_any_of_its_names_but_its_in_place_one():
    assert lowering_library.ops_like(["aten.linear"]) == ("torch.nn.functional.linear",)
    assert lowering_library.ops_like(["torch.Tensor.normal_"]) == ("aten.normal_",)
    assert lowering_library.ops_like(["aten.copy", "aten.zebra"]) == ()


def test_a_patch_leaves_a_namesake_that_serves_another_op():
    package = Path(importlib.util.find_spec("torchax").origin).parent
    draft = with_shipped(Draft(package), ["aten.copy_"])
    assert draft.registration(torch.ops.aten.copy)
    assert "non_blocking" in ast.unparse(draft.registration(torch.ops.aten.copy_).function)
    assert draft.text(LOWERINGS).count("from typing import Any") == 1
