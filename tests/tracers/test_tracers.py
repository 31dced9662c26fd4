import pytest
import torch
import torch.nn.functional as F
from helpers import Function, cases_of, cpu_backend, graph_of
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from opcov.calls import input_values
from opcov.calls.exporting import export
from opcov.tracers.cases.dedupe import dedupe
from opcov.tracers.loading.loaders import Model
from opcov.tracers.loading.weights import make_revealing
from opcov.tracers.recording.eager import record_eager
from opcov.tracers.recording.export import record_export
from opcov.worker.judge.verdicts import check_case

torch.manual_seed(0)
X = torch.randn(4, 6)


def ops(cases):
    return [case.call.op for case in cases]


def exported_cases(module, *args):
    graph = record_export(export(module, args, {}), args, {})
    return [use.case for use in dedupe(graph).uses]


def rebuilt(tensor):
    spec = input_values.layout_of(tensor, host=False, requires_grad=False)
    spec = input_values.with_values(spec, tensor)
    return spec, input_values.build(spec)


def test_strides_that_a_model_computes_fit_a_backend_with_dense_views():
    def windows(x):
        view = x.t()
        return view.as_strided((2, 2), view.stride())

    last = cases_of(windows, torch.randn(3, 4))[-1]
    assert (last.call.args[2], last.views, last.tensors[0].strides) == ({"tuple": [3, 1]}, (), None)


def test_equal_calls_merge_and_keep_their_sites():
    module = nn.Sequential(nn.Tanh(), nn.Tanh(), nn.Tanh())
    uses = dedupe(record_eager(module, (X.tanh(),), {})).uses
    assert [(use.case.call.op, use.count) for use in uses] == [("torch.tanh", 3)]
    assert [site.module for site in uses[0].sites] == ["0", "1", "2"]


def test_calls_of_one_shape_on_very_different_values_stay_apart():
    assert ops(cases_of(lambda x: (x.exp(), (x * 20).exp()), X)).count("torch.Tensor.exp") == 2


def test_a_case_id_depends_on_the_call_and_its_values_alone():
    alone, among_others = cases_of(torch.sin, X), cases_of(lambda x: (x.cos(), torch.sin(x)), X)
    assert alone[0].id == among_others[1].id != cases_of(torch.sin, X + 1e-3)[0].id


def test_host_calls_are_no_cases_and_host_arguments_are_marked():
    (case,) = cases_of(lambda x: x + torch.arange(6).float(), X)
    assert [spec.host for spec in case.tensors] == [False, True]


@pytest.mark.parametrize(
    "make",
    [
        lambda x: torch.ones(6, device=x.device),
        lambda x: torch.ones(6, device=str(x.device)),
        lambda x: torch.ones(6).to(x),
        lambda x: nn.Parameter(x * 2),
    ],
)
def test_tensors_follow_the_device_that_the_model_gives_them(make):
    assert not any(spec.host for spec in cases_of(lambda x: x + make(x), X)[-1].tensors)


def test_scripted_functions_do_not_hide_their_calls():
    scripted = torch.jit.CompilationUnit("def double(x):\n    return torch.sin(x) * 2\n").double
    assert ops(cases_of(scripted, X)) == ["aten.sin.default", "aten.mul.Scalar"]


def test_what_cannot_be_seen_is_said():
    assert graph_of(torch.func.grad(lambda x: x.sin().sum()), X).gaps
    assert "unknown origin" in graph_of(lambda x: x + torch.Tensor(6).zero_(), X).gaps[0]
    first, second = cases_of(lambda x: x.clone().apply_(abs).sin(), X)[1:]
    assert "not among the tensor operations" in first.unchecked
    assert second.unchecked is None


def test_reading_a_result_by_name_is_noted():
    assert cases_of(lambda x: x.max(0).values, X)[0].call.named
    assert not cases_of(lambda x: x.max(0)[0], X)[0].call.named


def test_export_restores_positional_defaults_and_keeps_in_place_ops():
    module = nn.Sequential(nn.Conv2d(1, 2, 3), nn.ReLU(inplace=True))
    convolution, relu = exported_cases(module, X[None, None])
    assert (len(convolution.call.args), relu.call.op) == (7, "aten.relu_.default")


def test_export_enters_both_branches_and_grad_regions():
    def model(x):
        with torch.enable_grad():
            x = x.tan()
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))

    found = ops(exported_cases(Function(model), X))
    assert {"aten.tan.default", "aten.sin.default", "aten.cos.default"} <= set(found)


def test_structured_inputs_survive_tracing():
    def model(x, index):
        mask = torch.full((40, 40), -torch.inf, device=x.device).triu(1)
        factor = torch.linalg.cholesky(x @ x.t() + torch.eye(40, device=x.device))
        mean, variance = torch.cat([x, x.exp()], 1).chunk(2, 1)
        return (factor + mask).softmax(-1), F.embedding(index, mean), variance.sqrt()

    cases = cases_of(model, torch.randn(40, 40), torch.randint(40, (500,)))
    assert {check_case(cpu_backend(), case).outcome for case in cases} == {"ok"}


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    shape=st.lists(st.integers(0, 14), max_size=3),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float64, torch.int64, torch.bool]),
    scale=st.sampled_from([1e-20, 1, 1e6]),
    transposed=st.booleans(),
)
def test_recipes_keep_layout_and_range(shape, dtype, scale, transposed):
    tensor = (torch.randn(shape, generator=torch.Generator().manual_seed(0)) * scale).to(dtype)
    tensor = tensor.mT if transposed and len(shape) > 1 else tensor
    spec, copy = rebuilt(tensor)
    assert (copy.shape, copy.dtype) == (tensor.shape, dtype)
    assert copy.is_contiguous() == tensor.is_contiguous()
    assert torch.equal(copy, input_values.build(spec))
    if spec.sketch is None:
        assert torch.equal(copy, tensor)
    else:
        assert dtype.is_floating_point
        assert tensor.min() <= copy.min() <= copy.max() <= tensor.max()


def test_a_sketch_is_small_and_keeps_mask_positions():
    scores = torch.randn(8, 64, 64) + torch.full((64, 64), -torch.inf).triu(1)
    spec, copy = rebuilt(scores)
    assert torch.equal(copy.isinf(), scores.isinf())
    assert len(spec.data + spec.sketch) < 1000


def test_made_up_weights_can_reveal_a_fault():
    layers = [
        layer for _ in range(12) for layer in (nn.Linear(8, 8, bias=False), nn.BatchNorm1d(8))
    ]
    module, inputs = nn.Sequential(*layers).eval(), torch.randn(32, 8)
    assert module(inputs).std() < 0.01
    make_revealing(Model(module, (inputs,)))
    assert module(inputs).std() > 0.5
    assert {bool(parameter.std() > 0) for parameter in module.parameters()} == {True}
    assert not module.training


def test_a_write_to_a_moved_counter_leaves_the_graph_as_it_was():
    graph = graph_of(lambda x: x[torch.tensor([0]).to(x.device).add_(1)], torch.ones(2))
    assert dedupe(graph) == dedupe(graph)
    assert [graph.constants[slot].tolist() for slot in graph.host] == [[0]]


def test_an_observer_may_resize_its_integer_buffers():
    quantization = torch.ao.quantization
    fake = quantization.default_fused_per_channel_wt_fake_quant()
    assert "torch.fused_moving_avg_obs_fake_quant" in ops(cases_of(fake, X))
