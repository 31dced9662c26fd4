"""Trace files: what they keep, and what a hostile or damaged one cannot do."""

import codecs
import inspect
import json

import pytest
import torch
from helpers import cases_of, cpu_backend

from opcov.calls import operations
from opcov.errors import OpcovError
from opcov.formats.tracefile import read_trace, write_trace
from opcov.records.cases import Call, Case, TensorSpec
from opcov.records.traces import Recording, Trace, Use
from opcov.tracers.target_kinds import Starter
from opcov.worker.judge.verdicts import check_case


@pytest.fixture
def stored(tmp_path):
    def model(x):
        hidden = x.t().masked_fill(x.t() > 0, -torch.inf).to(torch.float64) * 1.0
        hidden[..., :1].clamp_(0)
        return hidden * 1j

    uses = tuple(Use(case) for case in cases_of(model, torch.randn(20, 20)))
    trace, path = Trace("modèle", {"eager": Recording(uses)}), tmp_path / "trace.json"
    write_trace(trace, path)
    return trace, path


def ids(trace):
    return [use.case.id for use in trace.modes["eager"].uses]


def test_a_trace_reads_back_whole(stored):
    trace, path = stored
    assert read_trace(path) == trace
    assert ids(read_trace(path)) == ids(trace)


def test_a_trace_saved_by_an_editor_reads_the_same(stored):
    trace, path = stored
    text = json.dumps(json.loads(path.read_bytes()), indent=2, sort_keys=True)
    path.write_bytes(codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode())
    assert ids(read_trace(path)) == ids(trace)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[: len(text) // 2], "damaged"),
        (lambda text: b"", "damaged"),
        (lambda text: b"[" * 100_000, "damaged"),
        (lambda text: text.replace(b'"shape":[20', b'"shape":["20"'), "damaged"),
        (lambda text: text.replace(b'"format":2', b'"format":99'), "Upgrade opcov"),
        (lambda text: text.replace(b'"shape":[20', b'"shape":[9999999999'), "limit"),
    ],
)
def test_a_bad_trace_is_refused(stored, damage, message):
    _, path = stored
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(OpcovError, match=message):
        read_trace(path)


@pytest.mark.parametrize(
    "op",
    [
        "os.mkdir",
        "builtins.open",
        "torch.save",
        "torch.load",
        "torch.from_file",
        "torch.os.mkdir",
        "torch.Tensor.__setstate__",
        "torch.Tensor.apply_",
        "torch.random",
        "aten.from_file.default",
        "aten.save.default",
        "aten.add.__class__",
        "image.write_file.default",
        "torchvision._cuda_version.default",
    ],
)
def test_a_trace_can_name_only_tensor_operations(op, tmp_path):
    case = Case(Call(op, [str(tmp_path / "touched")], {"shared": True, "size": 1}))
    verdict = check_case(cpu_backend(), case)
    assert verdict.outcome == "unchecked"
    assert op in verdict.detail
    assert not list(tmp_path.iterdir())


def test_every_listed_name_is_torchs_own_and_takes_no_path():
    for function, name in operations._names_by_function().items():
        if inspect.isfunction(function):
            assert function.__module__.startswith("torch"), name
    schemas = (s for s in torch._C._jit_get_all_schemas() if s.name.startswith("aten::"))
    for schema in schemas:
        if schema.name.removeprefix("aten::") in operations._NAMES:
            assert not {"filename", "path", "f"} & {
                a.name for a in schema.arguments if str(a.type) == "str"
            }


@pytest.mark.parametrize(
    "case",
    [
        Case(Call("torch.sin", [{"dtype": "load"}])),
        Case(Call("torch.sin", [{"eval": "1"}])),
        Case(Call("torch.sin", [{"tensor": 3}])),
        Case(Call("torch.sin", [{"tensor": 0}]), (TensorSpec((2,), "float32", data="!"),)),
        Case(Call("torch.ones", [2], outputs=(None,))),
    ],
)
def test_a_malformed_case_is_unchecked(case):
    assert check_case(cpu_backend(), case).outcome == "unchecked"


def test_bundled_traces_are_portable_and_complete():
    assert len(Starter().bundled()) >= 10
    for name, path in Starter().bundled().items():
        trace = read_trace(path)
        eager = trace.modes["eager"]
        assert (trace.model, eager.error, eager.gaps) == (name, None, ())
        uses = [use for recording in trace.modes.values() for use in recording.uses]
        assert not any(site.source.startswith("/") for use in uses for site in use.sites)
        assert not any(use.case.unchecked for use in eager.uses)
        # When it is exported, Mixtral calls a custom op of its library's.
        assert all(u.case.call.op.startswith("transformers.") for u in uses if u.case.unchecked)
