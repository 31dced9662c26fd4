"""The real converters, and those of the user's own with faults put in."""

import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from gating.repositories import commit
from helpers import blockers, check, opcov, write_model

from opcov.calls.exporting import as_returned, export_flat, other_sizes

STATEFUL = """\
import torch

class Total(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.ones(4))

    def forward(self, x):
        return self.total.add_(x.sum(0)).sin()

def build():
    return Total(), (torch.randn(3, 4),)
"""
ANY_BATCH = """\
import torch

class Scaled(torch.nn.Module):
    def forward(self, x, scale, *, shift):
        return {"y": x.cos() * scale + shift, "none": None}

def build():
    dims = {"x": {0: torch.export.Dim("batch")}, "scale": None, "shift": None}
    return Scaled(), (torch.randn(3, 4), 2.0), {"shift": torch.randn(4)}, dims
"""
FAULTY = """\
import os, torch

aten = torch.ops.aten

def convert(program):
    module = program.run_decompositions().module()
    for node in module.graph.nodes:
        if node.target is aten.sigmoid.default:
            node.target = aten.tanh.default
        if node.target is aten.exp.default and node.args[0].target is aten.neg.default:
            node.args = node.args[0].args
        if node.target is aten.cosh.default and node.args[0].target is aten.sinh.default:
            os.abort()
    module.recompile()
    rows = [len(x) for x in program.example_inputs[0] if x.dim()][:1]
    return lambda *xs: module(*([xs[0][: rows[0]], *xs[1:]] if program.range_constraints else xs))
"""


def own_models(folder):
    (folder / "stateful.py").write_text(STATEFUL)
    (folder / "any_batch.py").write_text(ANY_BATCH)
    return folder / "stateful.py", folder / "any_batch.py"


def rows_of(run):
    return {row["model"]: row for row in run["models"]}


@pytest.fixture(scope="module")
def on_onnx(tmp_path_factory):
    folder, boxes = tmp_path_factory.mktemp("onnx"), "x.abs().cumsum(1), x[:, 0]"
    targets = (
        write_model(folder, "healthy", "y = x * 2\ny[1:].add_(1)\nreturn F.gelu(y).softmax(-1)"),
        write_model(folder, "two", "return x.cummax(1)[0], torch.linalg.eigvalsh(x @ x.T)"),
        write_model(folder, "no_kernel", "return x.double().erf()"),
        write_model(folder, "boxes", f"from torchvision.ops import nms\nreturn nms({boxes}, 0.5)"),
    )
    return check(folder / "out", *targets, *own_models(folder), "--backend", "onnx", guides=True)


def test_onnx_finds_every_blocker_and_only_in_export(on_onnx):
    assert {row["mode"] for row in on_onnx["models"]} == {"export"}
    assert {name: blockers(row) for name, row in rows_of(on_onnx).items()} == {
        "healthy": set(),
        "any_batch": set(),
        "boxes": set(),
        "two": {
            ("aten.cummax", "missing", "lowering"),
            ("aten._linalg_eigh", "missing", "lowering"),
        },
        "no_kernel": {("aten.erf", "error", "lowering")},
        "stateful": {("state between calls", "wrong", "subgraph")},
    }
    for name in ("healthy", "any_batch"):
        assert (rows_of(on_onnx)[name]["status"], rows_of(on_onnx)[name]["evidence"]) == (
            "ready",
            "live",
        )


def test_a_blocker_names_the_models_call_and_the_lowerings_line(on_onnx):
    rows = rows_of(on_onnx)
    (eigh,) = (each for each in rows["two"]["blockers"] if each["op"] == "aten._linalg_eigh")
    assert [call["op"] for call in eigh["calls"]] == ["aten.linalg_eigvalsh"]
    (erf,) = rows["no_kernel"]["blockers"]
    assert erf["detail"].startswith("NoKernel")
    assert erf["source"].startswith("onnxscript/function_libs/torch_lib/ops/")


def test_a_repro_fails_without_opcov(on_onnx):
    (script,) = (on_onnx["folder"] / "repro").glob("*erf*.py")
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert done.returncode == 1 and "NOT_IMPLEMENTED" in done.stderr


def test_torchax_is_judged_by_what_its_converter_is_left_with(tmp_path):
    (tmp_path / "wrong_sigmoid.py").write_text(
        "import jax.numpy as jnp, torch\n"
        "from torchax.ops import jaten, ops_registry\n"
        "table, aten = ops_registry.all_aten_ops, torch.ops.aten\n"
        "for key in {aten.sigmoid, aten.sigmoid.default} & table.keys():\n"
        "    table[key].func = jnp.tanh\n"
    )
    # As they are, `to` and a circular `pad` fail on torchax. Decomposed, they are right.
    healthy = "y = F.pad(x[None], (1, 1), 'circular').to(x.device, torch.bool)\n"
    targets = (
        write_model(tmp_path, "healthy", healthy + "return y, torch.vmap(torch.sin)(x)"),
        # silu has a lowering of its own, and decomposes to sigmoid.
        write_model(tmp_path, "gated", "return F.silu(x)"),
        own_models(tmp_path)[0],
    )
    options = ("--mode", "export", "--import", "wrong_sigmoid")
    rows = rows_of(check(tmp_path / "out", *targets, *options, env={"PYTHONPATH": str(tmp_path)}))
    assert {name: blockers(row) for name, row in rows.items()} == {
        "healthy": set(),
        "gated": {("aten.sigmoid", "wrong", "lowering")},
        "stateful": {("state between calls", "wrong", "subgraph")},
    }
    assert rows["healthy"]["status"] == "ready"
    assert [route["route"] for route in rows["healthy"]["live"]] == ["exported_program_to_jax"]
    assert [call["op"] for call in rows["gated"]["blockers"][0]["calls"]] == ["aten.silu"]


@pytest.mark.long
def test_a_saved_program_goes_through_stablehlo_with_its_dynamic_dims(tmp_path):
    module, x = torch.nn.Conv2d(1, 2, 3), torch.randn(3, 1, 5, 5)
    for name, dims in (("fixed", None), ("any_batch", ({0: torch.export.Dim("batch")},))):
        program = torch.export.export(module, (x,), dynamic_shapes=dims)
        torch.export.save(program, tmp_path / f"{name}.pt2")
    targets = (*tmp_path.glob("*.pt2"), write_model(tmp_path, "selects", "return x[x > 0]"))
    rows = rows_of(check(tmp_path / "out", *targets, "--backend", "torch_xla", "--mode", "export"))
    assert {name: blockers(row) for name, row in rows.items()} == {
        "fixed": set(),
        "any_batch": {("dynamic shapes", "error", "subgraph")},
        "selects": {("aten.nonzero", "missing", "lowering")},
    }
    assert (rows["fixed"]["status"], rows["fixed"]["evidence"]) == ("ready", "live")


@pytest.mark.long
def test_the_gate_follows_a_diff_of_onnxscript_to_its_op(tmp_path):
    package = Path(importlib.util.find_spec("onnxscript").origin).parent
    files = (file for file in package.rglob("*.py"))
    commit(tmp_path, {str(file.relative_to(package.parent)): file.read_text() for file in files})
    core = tmp_path / "onnxscript/function_libs/torch_lib/ops/core.py"
    old = "op.Trilu(self, diagonal, upper=1)"
    line = core.read_text().partition(old)[0].count("\n") + 1
    core.write_text(core.read_text().replace(old, "op.Trilu(self, abs(diagonal), upper=1)"))
    done = opcov("gate", "--base", "main", "--json", "--no-guides", cwd=tmp_path)
    assert done.returncode == 1, done.stderr
    (found,) = json.loads(done.stdout)["regressions"]
    assert (found["op"], found["source"]) == ("aten.triu", f"{core.relative_to(tmp_path)}:{line}")


def test_a_users_converter_is_blamed_for_an_op_a_fusion_and_a_fixed_size(tmp_path):
    (tmp_path / "faulty.py").write_text(FAULTY)
    targets = (
        write_model(tmp_path, "gated", "return F.silu(x)"),
        write_model(tmp_path, "fused", "return x.sin().neg().exp().cos()"),
        write_model(tmp_path, "fatal", "return x.sinh().cosh()"),
    )
    backend = f"convert:{tmp_path / 'faulty.py'}"
    rows = rows_of(check(tmp_path / "out", *targets, *own_models(tmp_path), "--backend", backend))
    assert {name: blockers(row) for name, row in rows.items()} == {
        "gated": {("aten.sigmoid", "wrong", "lowering")},
        "fused": {("aten.neg + aten.exp", "wrong", "subgraph")},
        "fatal": {("the whole model", "crash", "subgraph")},
        "any_batch": {("dynamic shapes", "wrong", "subgraph")},
        "stateful": set(),
    }
    assert rows["stateful"]["status"] == "ready"


@pytest.mark.long
def test_a_baseline_fails_after_an_edit_to_the_converter(tmp_path):
    source = (
        "def run(program):\n    module = program.module()\n    return lambda *xs: module(*xs)\n"
    )
    (tmp_path / "mine.py").write_text(source)
    model, gate = write_model(tmp_path, "m", "return x.sin()"), ("gate", "--baseline", "known")
    done = opcov(*gate, model, "--backend", "convert:mine.py:run", "--update", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    (tmp_path / "mine.py").write_text(source.replace("module(*xs)", "module(*(-x for x in xs))"))
    done = opcov(*gate, "--no-guides", cwd=tmp_path)
    assert done.returncode == 1 and "aten.sin now gives wrong results" in done.stdout, done.stderr


@pytest.mark.parametrize(
    "source, options, cause",
    [
        (None, (), "is not a file"),
        ("def convert(program): ...", ("--mode", "eager"), "has no eager mode"),
        ("def conver(program): ...", (), "Did you mean 'conver'?"),
        ("import absent_package", (), "absent_package"),
        ("def convert(program): return 3", (), "returned int"),
    ],
)
def test_a_bad_converter_gets_a_short_error(tmp_path, source, options, cause):
    if source:
        (tmp_path / "mine.py").write_text(source)
    done = opcov("check", "starter:vit", "--backend", "convert:mine.py", *options, cwd=tmp_path)
    assert done.returncode == 2
    assert cause in done.stderr and len(done.stderr.splitlines()) == 1


class Pair(torch.nn.Module):
    def forward(self, ids, mask):
        return ids * 2, None, mask.sum()


def test_other_sizes_keep_to_ranges_and_to_derived_dims():
    length = torch.export.Dim("length", min=3, max=6)
    inputs = (torch.arange(5), torch.ones(10)), {}
    program = export_flat(Pair(), inputs, ({0: length}, {0: 2 * length}))
    sizes = [[len(tensor) for tensor in args] for args, _ in other_sizes(program, inputs)]
    assert sizes == [[6, 12], [3, 6]]


def test_results_may_be_arrays_without_the_constants_but_not_too_few():
    program = export_flat(Pair(), ((torch.arange(2), torch.ones(2)), {}))
    first, constant, last = as_returned(program, [torch.arange(2).numpy(), torch.ones(())])
    assert (first.tolist(), constant, last.item()) == ([0, 1], None, 1)
    with pytest.raises(ValueError, match="1 of the program's 2"):
        as_returned(program, torch.ones(()))
