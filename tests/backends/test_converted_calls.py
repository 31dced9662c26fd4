"""Many calls in one conversion, with a converter that runs the decomposed graph on the CPU."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from helpers import cases_of

from opcov.backends.converted_calls import ConvertedCalls, Snippet
from opcov.worker.trial import Trial

X = torch.linspace(-1, 1, 6)


def snippet_of(function, x=X):
    trial = Trial.of(cases_of(function, x)[-1])
    return Snippet(trial.tensors, trial.views, trial.call)


def converter(refused=None):
    sizes = []

    def convert(program):
        sizes.append(len(program.example_inputs[0]))
        module = program.run_decompositions().module()
        if any(node.target is refused for node in module.graph.nodes):
            raise NotImplementedError(str(refused))
        return module

    return ConvertedCalls(convert, lambda: "highest", reruns=True), sizes


def test_a_batch_goes_on_without_the_op_that_is_refused():
    calls, sizes = converter(torch.ops.aten.sigmoid.default)
    gated, *others = map(snippet_of, (F.silu, torch.sin, torch.cos, torch.tanh))
    calls.convert_ahead([gated, *others], lambda: None)
    assert [str(op) for each in others for op in calls.run(each).ops] == [
        f"aten.{name}.default" for name in ("sin", "cos", "tanh")
    ]
    assert sizes == [4, 3]
    found = calls.run(gated)
    assert isinstance(found.results, NotImplementedError) and not found.in_batch
    assert torch.ops.aten.sigmoid.default in found.ops


def test_other_values_need_no_conversion_until_the_call_leaves_its_batch():
    calls, sizes = converter()
    calls.convert_ahead([snippet_of(torch.sin), snippet_of(torch.cos)], lambda: None)
    other = snippet_of(torch.sin, 2 * X)
    torch.testing.assert_close(calls.run(other).results, [other.tensors[0].sin()])
    assert sizes == [2]
    calls.leave_batch(other.form)
    assert not calls.run(other).in_batch and sizes == [2, 1]


def test_a_baseline_knows_an_exported_call_by_the_id_that_it_always_had():
    (case,) = cases_of(torch.sin, X)
    exported = replace(case, call=replace(case.call, exported=True))
    assert exported.id != case.id == exported.baseline_id


def test_a_converter_need_not_take_a_weight_as_an_input():
    def convert(program):
        if len(program.graph_signature.user_inputs) > 1:
            raise NotImplementedError("only constant weights")
        return program.module()

    calls, weight = ConvertedCalls(convert, lambda: "highest", reruns=True), torch.randn(2, 6)
    trial = Trial.of(cases_of(F.linear, X, weight)[-1])
    computed, constant = (Snippet(trial.tensors, (), trial.call, (), each) for each in ((), {1}))
    assert isinstance(calls.run(computed).results, NotImplementedError)
    torch.testing.assert_close(constant.outcome(calls.run(constant).results)[0], trial.run())
