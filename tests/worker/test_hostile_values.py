"""Hostile values and other dtypes: right answers pass, and careless formulas do not."""

import os
import signal
from dataclasses import replace
from functools import partial

import msgspec
import pytest
import torch
import torch.nn.functional as F
from helpers import cases_of, cpu_backend

from opcov.records.gate import CarefulJob, Constants, InventJob, ShrinkJob, VaryJob
from opcov.records.jobs import ProbeJob
from opcov.worker.fatal_inputs import run_carefully
from opcov.worker.gate.seeds import run_invent, run_shrink
from opcov.worker.judge import size_reduction
from opcov.worker.judge.verdicts import check_case
from opcov.worker.trial import Trial
from opcov.worker.vary import trial_edits
from opcov.worker.vary.cases import run_probes, run_vary

X = torch.randn(4, 6, generator=torch.Generator().manual_seed(0))
WHOLE = (X * 4).long().abs() + 1


def failing(function, *args, variety="values", **faults):
    """What was changed in each variation that fails, of a call that itself passes."""
    case, backend = cases_of(function, *args)[-1], cpu_backend(**faults)
    assert check_case(backend, case).outcome == "ok"
    varied = run_vary(VaryJob(case, variety)).cases
    assert varied
    return {each.probe for each in varied if check_case(backend, each).causes}


@pytest.mark.parametrize(
    "function",
    [F.gelu, torch.log1p, torch.var, lambda x: x.softmax(1), lambda x: x @ x.T, torch.sort],
)
def test_pytorch_passes_all_of_them(function):
    assert failing(function, X) == set()


@pytest.mark.parametrize(
    ("function", "args", "faults", "probe"),
    [
        (torch.relu, [X], {"relu": lambda _, x: x.where(x > 0, 0)}, "NaN"),
        (torch.round, [X], {"round": lambda _, x: (x + 0.5).floor()}, "ties and halves"),
        (torch.signbit, [X], {"signbit": lambda _, x: x < 0}, "signed zeros"),
        (
            torch.hypot,
            [X, X + 1],
            {"hypot": lambda _, x, y: (x * x + y * y).sqrt()},
            "values of size 1e25",
        ),
        (torch.expm1, [X], {"expm1": lambda _, x: x.exp() - 1}, "values of size 1e-9"),
        (
            torch.remainder,
            [WHOLE, WHOLE.flip(0)],
            {"remainder": lambda _, x, y: x.fmod(y)},
            "integers of both signs",
        ),
        (torch.neg, [WHOLE], {"neg": lambda op, x: op(x.float()).long()}, "integers above 2**24"),
    ],
)
def test_a_careless_formula_fails_on_the_values_that_it_forgot(function, args, faults, probe):
    assert probe in failing(function, *args, **faults)


def test_a_large_element_hides_no_small_one():
    def flushing(op, *args):
        return (found := op(*args)).where(found > 1e-9, 0)

    (case,) = cases_of(lambda x: x.softmax(0), torch.tensor([0.0, -30, -1]))
    backend = cpu_backend(_softmax=flushing)
    assert check_case(backend, case).outcome == "ok"
    assert check_case(backend, replace(case, hostile="mild")).outcome == "wrong"


def test_arguments_that_no_call_passes_are_tried_from_the_schema():
    case, *_ = run_invent(InventJob(("aten.tril",))).cases
    backend = cpu_backend(tril=lambda op, x, k=0: op(x, abs(k)))
    varied = run_vary(VaryJob(case, "arguments")).cases
    wrong = {each.probe for each in varied if check_case(backend, each).causes}
    assert wrong == {"diagonal=-1", "diagonal=-2"}


@pytest.mark.parametrize(
    ("function", "keywords"),
    [
        (lambda x: torch.triu(x, 1), ["input", "diagonal"]),
        (lambda x: x.triu(1), ["diagonal"]),
        (lambda x: torch.rand((2, 3), device=x.device), ["size", "device"]),
    ],
)
def test_a_torch_function_is_called_by_keyword_too(function, keywords):
    varied = run_vary(VaryJob(cases_of(function, X.view(2, -1))[-1], "arguments")).cases
    (case,) = [each for each in varied if each.probe == "its arguments by keyword"]
    assert list(case.call.kwargs) == keywords


def test_an_input_that_kills_pytorch_is_left_out_and_the_others_are_made(monkeypatch):
    job, run = VaryJob(cases_of(torch.tanh, X)[-1], "arguments"), Trial.run
    expected = [case for case in run_vary(job).cases if 0 not in case.tensors[0].shape]
    assert 0 < len(expected) < len(run_vary(job).cases)

    def dying(trial):
        return run(trial) if trial.tensors[0].numel() else os.kill(os.getpid(), signal.SIGKILL)

    monkeypatch.setattr(Trial, "run", dying)
    assert list(run_carefully(CarefulJob(job)).cases) == expected


def test_a_guess_that_kills_pytorch_is_left_out():
    """Batch norm reads its running statistics in eval mode, even where they are None."""
    made = run_carefully(CarefulJob(InventJob(("aten.native_batch_norm",))))
    assert made.error is None


def test_a_smaller_call_that_kills_pytorch_is_passed_over(monkeypatch):
    case, run = cases_of(torch.tanh, torch.zeros(400, 500))[-1], size_reduction.run_on_cpu
    (fatal,) = run_shrink(ShrinkJob((case,))).cases

    def dying(call, slots):
        is_fatal = slots[0].shape == fatal.tensors[0].shape
        return os.kill(os.getpid(), signal.SIGKILL) if is_fatal else run(call, slots)

    monkeypatch.setattr(size_reduction, "run_on_cpu", dying)
    (other,) = run_carefully(CarefulJob(ShrinkJob((case,)))).cases
    assert other.tensors[0].shape not in (fatal.tensors[0].shape, (400, 500))


def varied_arguments(function, *args):
    return run_vary(VaryJob(cases_of(function, *args)[-1], "arguments")).cases


def test_cases_near_a_huge_constant_can_be_stored():
    case = cases_of(lambda x: torch.ops.aten.leaky_relu.default(x, 0.5), X)[-1]
    made = run_vary(VaryJob(case, "constants", Constants((1 << 63, 1 << 70))))
    assert 2.0**64 in [each.call.args[1] for each in made.cases]
    assert made.error is None and msgspec.msgpack.encode(made)
    assert all(type(each.call.args[1]) is float for each in made.cases)


def test_a_list_of_sizes_may_hold_none():
    job = VaryJob(cases_of(F.adaptive_avg_pool2d, X[None], [2, None])[-1], "arguments")
    made = run_vary(job)
    assert made.cases and made.error is None


def test_an_axis_is_emptied_together_with_the_sizes_that_name_it():
    cases = varied_arguments(lambda x: x.broadcast_to(2, 4, 6), X)
    assert (0, 6) in {case.tensors[0].shape for case in cases}


def test_attention_gets_more_query_heads_than_key_heads():
    heads = X.view(1, 2, 3, 4)
    attention = partial(F.scaled_dot_product_attention, enable_gqa=True)
    cases = varied_arguments(attention, heads, heads + 1, heads + 2)
    assert [4, 2, 2] in [[spec.shape[1] for spec in c.tensors] for c in cases if c.tensors[2].shape]


@pytest.mark.parametrize(
    ("function", "shapes"),
    [(torch.Tensor.copy_, [(4, 6), ()]), (torch.add, [()]), (lambda x, y: x @ y.T, [])],
)
def test_an_operand_is_left_on_the_cpu_only_where_an_accelerator_would_take_it(function, shapes):
    cases = varied_arguments(function, X.clone(), X + 1)
    assert [spec.shape for case in cases for spec in case.tensors if spec.host] == shapes


def test_a_scalar_on_the_cpu_is_never_beside_a_tensor_without_dimensions():
    (mixed,) = [c for c in varied_arguments(torch.add, X, X + 1) if c.tensors[-1].host]
    cases = [
        *run_vary(VaryJob(mixed, "arguments")).cases,
        *varied_arguments(torch.add, X.sum(), X.max()),
    ]
    on_cpu = [case for case in cases if any(spec.host for spec in case.tensors)]
    assert on_cpu and all(case.tensors[0].shape for case in on_cpu)


def test_a_probe_takes_hostile_values_too():
    probes = run_probes(cpu_backend(), ProbeJob(cases_of(torch.tanh, X)[0]))
    assert {"NaN", "a size of 0 in x0.shape[0]"} <= {case.probe for case in probes}


def test_a_traced_call_runs_in_integers_or_bools_wherever_pytorch_takes_them():
    def outcome(function, cast, **faults):
        case = replace(cases_of(function, X)[-1], cast=cast)
        return check_case(cpu_backend(**faults), case).outcome

    keeps_its_dtype = {"sum": lambda op, x, **_: op(x).to(x.dtype)}
    assert outcome(torch.sum, "int64", **keeps_its_dtype) == "ok"
    assert outcome(torch.sum, "bool", **keeps_its_dtype) == "wrong"
    assert outcome(F.gelu, "int64") == "unchecked"


def test_indices_are_made_negative_and_offsets_are_not():
    def probes(function, *args):
        return {
            each.probe for each in run_vary(VaryJob(cases_of(function, *args)[-1], "values")).cases
        }

    ends = torch.tensor([1, 4], dtype=torch.int32)
    assert "negative indices" in probes(lambda x, at: x[:, at], X, ends)
    found = probes(torch._grouped_mm, torch.ones(4, 8), torch.ones(2, 8, 8), ends)
    assert "NaN" in found and "negative indices" not in found


def sizes_of(variety, function, *args, numbers=()):
    made = run_vary(VaryJob(cases_of(function, *args)[-1], variety, Constants(numbers)))
    return [case.tensors[0].shape for case in made.cases]


def test_a_matrix_that_grows_stays_positive_definite():
    case = cases_of(torch.linalg.cholesky, X @ X.T + torch.eye(4))[-1]
    _, long = run_vary(VaryJob(case, "lengths")).cases
    assert Trial.of(long).run().shape == (256, 256)


def test_axes_grow_together_where_one_is_the_product_of_others():
    a = torch.randn(2, 3, 6, generator=torch.Generator().manual_seed(0))
    assert (2, 120, 240) in sizes_of("lengths", torch.linalg.tensorsolve, a, a[..., 0].clone())


def test_axes_that_would_fill_the_memory_together_are_not_grown(monkeypatch):
    sizes, resized = [], trial_edits.resized

    def noting(*args):
        sizes.append((found := resized(*args)).tensors[0].numel())
        return found

    monkeypatch.setattr(trial_edits, "resized", noting)
    made = run_vary(VaryJob(cases_of(lambda x: x.view(54), torch.ones(3, 3, 3, 2))[-1], "lengths"))
    assert made.error is None and max(sizes) <= 1 << 17


def test_a_count_of_elements_is_reached_by_an_image_whose_sides_are_tied():
    found = sizes_of("sizes", F.max_pool2d, torch.ones(1, 2, 8, 8), 2, numbers=(200_000,))
    assert (1, 2, 317, 317) in found


def test_an_axis_is_not_lengthened_until_the_result_overflows():
    case = cases_of(lambda x: x.cumprod(0), torch.full([5], 3.0))[-1]
    assert {each.tensors[0].shape[0] for each in run_vary(VaryJob(case, "lengths")).cases} == {
        16,
        64,
    }
