"""Each rule from both sides: another right answer passes, and an injected fault does not."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from helpers import cases_of, cpu_backend, verdict_of

from opcov.calls.aten_names import _aten_names
from opcov.calls.dispatch_log import UNINITIALISED
from opcov.records.cases import Call
from opcov.worker.judge import equivalent_outputs, rules
from opcov.worker.judge.assess import conclude
from opcov.worker.judge.comparison import _is_near_the_cpu, judge
from opcov.worker.judge.reference import Reference
from opcov.worker.judge.verdicts import check_case
from opcov.worker.trial import Result, Trial

torch.manual_seed(0)
X = torch.randn(16, 32)
TIES = torch.tensor([[2.0, 1, 2, 0, 2, 1]])
MASK = torch.full((16, 32), torch.finfo(torch.float32).min).triu(1)


def scaled(op, *args, **kwargs):
    return op(*args, **kwargs) * 1.001


def test_every_name_in_the_tables_is_an_op():
    tables = (rules.MOVEMENT, rules.SUMS, rules.JUMPS, UNINITIALISED)
    names = set().union(*tables, equivalent_outputs.SELECTIONS, equivalent_outputs.FACTORISATIONS)
    assert names - _aten_names() == {"roi_pool"}


@pytest.mark.parametrize(
    ("function", "rule"),
    [
        (lambda x: x.t().reshape(-1), "movement"),
        (lambda x: x.new_empty(3), "uninitialised"),
        (lambda x: x.argsort(), "ties"),
        (lambda x: torch.linalg.qr(x), "factorisation"),
        (lambda x: F.linear(x, x), "sum"),
        (lambda x: F.gelu(x), "pointwise"),
        (lambda x: x.softmax(-1), "general"),
        (lambda x: F.dropout(x, 0.5, True), "random"),
        (lambda x: F.dropout(x, 0.5, False), "movement"),
    ],
)
def test_calls_find_their_rule_and_pass_unchanged(function, rule):
    verdict = verdict_of(function, X)
    assert (verdict.rule, verdict.outcome) == (rule, "ok")


def off_at_the_border(op, *args, **kwargs):
    result = op(*args, **kwargs)
    result[..., -1, -1] *= 1.01
    return result


def one_ulp_up(op, *args, **kwargs):
    result = op(*args, **kwargs)
    return result.nextafter(result + 1)


def ignoring_statistics(op, x, weight, bias, mean, var, *rest):
    return op(x, weight, bias, mean.clone(), var.clone(), *rest)


def scaled_where_unmasked(op, x, mask):
    return torch.where(mask == 0, (x + mask) * 1.001, x + mask)


FAULTS = {
    "tanh gelu": (F.gelu, {"gelu": lambda op, x: op(x, approximate="tanh")}),
    "scale": (lambda x: x @ x.t(), {"mm": scaled}),
    "epsilon": (
        lambda x: F.layer_norm(x, (32,)),
        {"native_layer_norm": lambda op, *args: op(*args[:-1], 1e-6)},
    ),
    "epsilon hidden by rounding": (
        lambda x: F.layer_norm(x * 100, (32,)),
        {"native_layer_norm": lambda op, *args: op(*args[:-1], 1e-6)},
    ),
    "border": (lambda x: F.avg_pool2d(x[None].exp(), 2), {"avg_pool2d": off_at_the_border}),
    "moved inexactly": (lambda x: x.flip(0), {"flip": one_ulp_up}),
    "integer": (lambda x: x.argmax(1), {"argmax": lambda op, *args: op(*args) + 1}),
    "dtype": (torch.sin, {"sin": lambda op, x: op(x).double()}),
    "narrowed where nothing narrows": (torch.argmax, {"argmax": lambda op, x: op(x).int()}),
    "shape": (torch.sin, {"sin": lambda op, x: op(x)[None]}),
    "NaN": (torch.log, {"log": lambda op, x: op(x).nan_to_num()}),
    "lost write": (lambda x: x.clone().sin_(), {"sin_": lambda op, x: op(x.clone())}),
    "changed argument": (torch.sin, {"sin": lambda op, x: x.sin_().clone()}),
    "buffers": (
        lambda x: F.batch_norm(x, x[0].clone(), x[1].abs(), training=True),
        {"native_batch_norm": ignoring_statistics},
    ),
    "beside mask values": (lambda x: x + MASK.to(x.device), {"add": scaled_where_unmasked}),
    "half away from zero": (
        lambda x: x.mul(2).floor().div(2).round(),
        {"round": lambda op, x: (x.abs() + 0.5).floor() * x.sign()},
    ),
    "hidden by values on a bin's edge": (
        lambda x: torch.histc(x.argsort().remainder(8).float(), 8, 0, 7),
        {"histc": lambda op, x, *args: op(x[x < 7], *args)},
    ),
    "hidden by bfloat16": (lambda x: x.bfloat16().exp(), {"exp": scaled}),
    "hidden by zeros": (lambda x: torch.zeros_like(x) @ x.t(), {"mm": scaled}),
    "hidden by NaN": (lambda x: (-x.abs()).sqrt(), {"sqrt": scaled}),
    "hidden by cancellation": (lambda x: torch.cat([x, -x]).sum(), {"sum": scaled}),
    "float32 inside float64": (
        lambda x: x.double().exp(),
        {"exp": lambda op, x: op(x.float()).double()},
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_fault_is_wrong_and_blamed(name):
    function, replacements = FAULTS[name]
    assert verdict_of(function, X).outcome == "ok"
    verdict = verdict_of(function, X, **replacements)
    assert verdict.outcome == "wrong"
    assert len(verdict.causes) == 1


def test_a_sum_in_another_order_passes():
    terms = torch.cat([X.flatten(), -X.flatten()]) * 1000

    def sequential(op, x):
        return torch.as_tensor(x.numpy().cumsum(dtype=x.numpy().dtype)[-1])

    assert sequential(None, terms) != terms.sum()
    assert verdict_of(torch.sum, terms, sum=sequential).outcome == "ok"


def test_a_result_that_is_all_cancellation_is_judged_on_other_values():
    first, second = torch.linalg.qr(X.t()).Q.t()[:2]

    def noisier(op, *args, **kwargs):
        return op(*args, **kwargs) + 1e-7

    def cosine(a, b):
        return F.cosine_similarity(a, b, dim=0)

    assert verdict_of(cosine, first, second, sum=noisier).outcome == "ok"
    assert verdict_of(cosine, first, second, sum=scaled).outcome == "wrong"


def test_an_unstable_formula_is_imprecise_only_under_the_cap():
    def one_pass(op, x, *args, **kwargs):
        return ((x * x).mean() - x.mean() ** 2) * x.numel() / (x.numel() - 1)

    assert verdict_of(torch.var, X + 40, var=one_pass).outcome == "imprecise"
    assert verdict_of(torch.var, X + 4000, var=one_pass).outcome == "wrong"


@pytest.mark.parametrize(
    ("indices", "outcome"),
    [([4, 0, 2], "ok"), ([0, 0, 2], "wrong"), ([0, 1, 2], "wrong"), ([0, 2, 9], "wrong")],
)
def test_tied_indices_must_be_distinct_and_point_at_the_values(indices, outcome):
    def picking(op, *args):
        return op(*args)[0], torch.tensor([indices])

    assert verdict_of(lambda x: tuple(x.topk(3)), TIES, topk=picking).outcome == outcome


def test_a_stable_sort_has_no_freedom():
    def unstable(op, x, **kwargs):
        values, indices = op(x.flip(-1), **kwargs)
        return values, x.shape[-1] - 1 - indices

    assert verdict_of(lambda x: x.argsort(stable=False), TIES, sort=unstable).outcome == "ok"
    assert verdict_of(lambda x: x.argsort(stable=True), TIES, sort=unstable).outcome == "wrong"


@pytest.mark.parametrize(("sign", "outcome"), [(-1, "ok"), (1, "wrong")])
def test_singular_vectors_may_flip_only_in_pairs(sign, outcome):
    def flipped(op, *args, **kwargs):
        u, s, vh = op(*args, **kwargs)
        return -u, s, sign * vh

    verdict = verdict_of(lambda x: tuple(torch.linalg.svd(x)), X, _linalg_svd=flipped)
    assert verdict.outcome == outcome


def test_an_output_that_the_model_never_uses_is_a_note():
    def bad_indices(op, *args):
        values, indices = op(*args)
        return values, indices[:1]

    verdict = verdict_of(lambda x: x.max(1)[0], X, max=bad_indices)
    assert verdict.outcome == "ok"
    assert "never read by the model" in verdict.notes[0]
    assert verdict_of(lambda x: x.max(1)[1], X, max=bad_indices).outcome == "wrong"


def test_empty_may_hold_anything_of_the_right_shape():
    garbage = verdict_of(torch.empty_like, X, empty_like=lambda op, x, **_: x * float("nan"))
    assert garbage.outcome == "ok"
    assert verdict_of(torch.empty_like, X, empty_like=lambda op, x, **_: x[0]).outcome == "wrong"


@pytest.mark.parametrize(
    ("draw", "outcome"),
    [
        (lambda x: -torch.randn(x.shape), "ok"),
        (lambda x: 1.1 * torch.randn(x.shape), "wrong"),
        (lambda x: torch.randn(x.shape) + 0.1, "wrong"),
        (lambda x: (torch.rand(x.shape) - 0.5) * 12**0.5, "wrong"),
        (lambda x: torch.randn(x.shape[1]).expand_as(x).clone(), "wrong"),
        (lambda x: torch.randn(x.shape, generator=torch.Generator().manual_seed(1)), "wrong"),
    ],
    ids=["another stream", "scale", "mean", "uniform", "rows repeat", "fixed key"],
)
def test_random_ops_are_judged_by_their_distribution(draw, outcome):
    verdict = verdict_of(torch.randn_like, X, randn_like=lambda op, x, **_: draw(x))
    assert verdict.outcome == outcome


@pytest.mark.parametrize(("training", "outcome"), [(False, "ok"), (True, "wrong")])
def test_batch_norm_may_save_its_running_statistics_in_eval_mode(training, outcome):
    def as_on_cuda(op, x, weight, bias, mean, variance, *rest):
        return op(x, weight, bias, mean, variance, *rest)[0], mean.clone(), variance.rsqrt()

    def normalise(x, mean, variance):
        return torch.native_batch_norm(x, None, None, mean, variance, training, 0.1, 1e-5)

    verdict = verdict_of(normalise, X, X[0].clone(), X[1].exp(), native_batch_norm=as_on_cuda)
    assert verdict.outcome == outcome


def test_dropout_must_rescale():
    verdict = verdict_of(lambda x: F.dropout(x, 0.05, True), X, div_=lambda op, x, _: x)
    assert verdict.outcome == "wrong"


@pytest.mark.parametrize(
    "function",
    [lambda x: x * float("nan"), lambda x: torch.linalg.pinv(x[:8, :2] @ x[:2, :8], rtol=1e-12)],
    ids=["all NaN", "references disagree"],
)
def test_a_check_that_could_not_fail_is_unchecked(function):
    assert verdict_of(function, X).outcome == "unchecked"


def test_a_call_under_autocast_is_judged_in_the_dtype_that_the_backend_chose():
    def under_autocast(function):
        return torch.autocast("cpu")(lambda x: function(x))

    product = under_autocast(lambda x: x @ x.t())
    assert verdict_of(product, X).outcome == "ok"
    assert verdict_of(product, X, mm=lambda op, *args: 1.2 * op(*args)).outcome == "wrong"
    keeps_float32 = cpu_backend()
    keeps_float32.adapter.autocasting = lambda dtype: torch.autocast("cpu", enabled=False)
    assert check_case(keeps_float32, cases_of(product, X)[-1]).outcome == "ok"
    assert verdict_of(under_autocast(torch.sin), X).outcome == "ok"


def test_blame_falls_on_the_inner_op_of_a_composite():
    verdict = verdict_of(lambda x: F.softmin(x, dim=1), X, neg=scaled)
    assert [cause.lowering.op for cause in verdict.causes] == ["aten.neg"]


def test_a_call_after_a_wrong_view_is_innocent():
    verdict = verdict_of(lambda x: x.t().sin(), X, t=lambda op, x: x.reshape(32, 16))
    assert verdict.outcome == "ok"


def test_a_lowering_that_mishandles_strides_is_caught():
    def as_contiguous(op, x):
        return op(x.as_strided(x.shape, (x.shape[1], 1)))

    assert verdict_of(lambda x: x.t().sin(), X, sin=as_contiguous).outcome == "wrong"


@pytest.mark.parametrize("function", [F.gelu, lambda x: x @ x.t(), lambda x: x.softmax(1)])
@pytest.mark.parametrize("scale", [1e-3, 1, 30])
def test_the_quick_pass_of_a_whole_model_accepts_nothing_that_the_judge_would_not(function, scale):
    reference = Reference(Trial.of(cases_of(function, X * scale)[-1]))
    (right,) = reference.result.outputs
    generator, answers = torch.Generator().manual_seed(0), set()
    for error in (0, *(2.0**-power for power in range(12, 30)), torch.inf, torch.nan):
        for size in (right.abs(), right.abs().max()):
            off = right + error * size * torch.randn(right.shape, generator=generator).sign()
            result = Result([off], reference.result.arguments)
            passes = judge(reference, result, narrows=False).problem is None
            answers.add((_is_near_the_cpu(reference, result), passes))
    assert (True, False) not in answers
    assert (False, False) in answers
    assert (True, True) in answers or right.abs().max() > 500


def test_indexing_by_a_scalar_tensor_is_named_for_its_view():
    case = cases_of(lambda x, at: x[at], X, torch.tensor(1))[-1]
    assert Reference(Trial.of(case)).label == "aten.select"


def test_a_miss_within_noise_is_not_ok_on_its_own():
    """The sum is 0 in float64 and noise in float32, and the backend is off by far more noise."""
    terms = torch.tensor([1e4, 1.0, -1e4, -1.0]).repeat(4)
    (case,) = cases_of(torch.sum, terms * torch.tensor(1 + 2**-20))
    reference = Reference(Trial.of(case))

    def off_by(shift):
        return lambda op, x, **kwargs: op(x, **kwargs) + shift * x.abs().sum()

    backend = cpu_backend(sum=off_by(4e-7))
    found = conclude(backend, reference, backend.attempt(reference.trial, reference.label))
    assert (found.outcome, found.judgement.margin > 1) == ("unchecked", True)
    # Other values, which do not cancel, show that this is only rounding.
    verdict = check_case(backend, case)
    assert verdict.outcome == "ok" and "judged on other values" in verdict.notes[0]
    assert verdict_of(torch.sum, terms, sum=off_by(1e-3)).outcome == "wrong"


def test_a_call_that_passes_only_without_its_defaults_says_so():
    call = Call("aten.triu.default", [{"tensor": 0}, 0], outputs=(1,))
    case, backend = replace(cases_of(torch.triu, X)[0], call=call), cpu_backend()
    assert check_case(backend, case).notes == ()

    class Picky(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten.triu.default and len(args) > 1:
                raise TypeError("takes 1 argument")
            return func(*args, **(kwargs or {}))

    backend.adapter.running = Picky
    verdict = check_case(backend, case)
    assert verdict.outcome == "ok"
    assert "without its trailing defaults, with which it raises TypeError" in verdict.notes[0]


REPEATED = torch.tensor([1, 0, 1, 1])


def _set_rows(x):
    hidden = x.clone()
    hidden[REPEATED, 1:] = x[:4, 1:] * 2
    return hidden


@pytest.mark.parametrize(
    ("function", "op", "backwards"),
    [
        (
            lambda x: x.index_copy(0, REPEATED, x[:4] * 2),
            "index_copy",
            lambda op, x, dim, index, source: op(x, dim, index.flip(0), source.flip(0)),
        ),
        (
            lambda x: x.scatter(0, REPEATED[:, None], x[:4] * 2),
            "scatter",
            lambda op, x, dim, index, source: op(x, dim, index.flip(0), source.flip(0)),
        ),
        (
            _set_rows,
            "index_put_",
            lambda op, x, indices, values, *_: op(x, [indices[0].flip(0)], values.flip(0)),
        ),
    ],
)
def test_any_value_written_to_a_repeated_index_may_win(function, op, backwards):
    def shifted(real, x, *args):
        values = [a + 1 if torch.is_tensor(a) and a.is_floating_point() else a for a in args]
        return backwards(real, x, *values)

    x = torch.arange(30.0).sin().view(6, 5)
    assert verdict_of(function, x, **{op: backwards}).outcome == "ok"
    assert verdict_of(function, x, **{op: shifted}).outcome == "wrong"


def test_rows_that_are_in_no_group_may_hold_anything():
    def filling(first):
        def grouped(op, *args):
            product = op(*args)
            product[first:] = 7
            return product

        return grouped

    given = torch.randn(6, 4), torch.randn(2, 4, 4), torch.tensor([1, 4], dtype=torch.int32)
    found = [verdict_of(torch._grouped_mm, *given, _grouped_mm=filling(n)).outcome for n in (4, 3)]
    assert found == ["ok", "wrong"]
