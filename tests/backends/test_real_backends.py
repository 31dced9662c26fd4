"""Further kinds of fault, and of look-alike, on the real backends.

Every expectation was confirmed by running the model on the backend.
"""

import re

import pytest
from helpers import CASES, blockers, check, write_model

READY = set()


def lost(view):
    return {(view, "wrong", "aliasing")}


# A model's body, and its eager blockers on torchax.
MODELS = {
    "write_through_view": ("h = x * 2; h.view(-1).mul_(3); return h + 1", lost("aten.view")),
    "write_to_base": ("h = x * 2; v = h.t(); h.add_(1); return v * 2", lost("aten.t")),
    "write_never_read_back": ("h = (x * 2).view(-1); h.mul_(3); return h + 1", READY),
    "write_beside_the_reader": ("a, b = (x * 2).chunk(2, 1); a.sigmoid_(); return a + b", READY),
    "write_through_slice": ("h = x * 2; h[:, :2].mul_(3); return h", READY),
    "augmented_assignment": ("h = x * 2; h[:, 1] += 3; return h", READY),
    "lost_write_behind_missing_op": (
        "h = x * 2; h.view(-1).exp_(); return h",
        lost("aten.view") | {("aten.exp_", "missing", "lowering")},
    ),
    "copy_that_is_not_made": (
        "h = x * 2; c = h.to(torch.float32, copy=True); c.add_(1); return h, c",
        lost("aten.to"),
    ),
    "stale_shape": (
        "h = x * 2; h.unsqueeze_(0); return h.reshape(h.size(0), -1)",
        {("aten.unsqueeze_", "wrong", "lowering")},
    ),
    "weakly_typed_result": (
        "return torch.full((4,), 2.0, device=x.device) * x.bfloat16()",
        {("aten.full + aten.mul", "wrong", "subgraph")},
    ),
    "slice_as_argument": (
        "return torch.zeros_like(x[0]).copy_(x[1])",
        {("aten.copy_", "error", "lowering")},
    ),
    "host_factory": ("return x + torch.arange(4)", {("aten.add", "error", "placement")}),
    "device_factory": ("return x + torch.arange(4, device=x.device)", READY),
    "host_then_moved": ("return x + torch.arange(4).mul(2).to(x.device)", READY),
    "round_trip": ("return torch.from_numpy(x.cpu().numpy() * 2).to(x.device) + x", READY),
    "result_off_the_backend": (
        "return x + x.new_tensor([1.0, 2, 3, 4])",
        {("torch.Tensor.new_tensor", "wrong", "placement")},
    ),
    "changed_argument_never_read": ("return (x > 0).type_as(x) * 2", READY),
    "timestamps": ("return x.double() * 10 + 1.7e9 - 1.7e9", {("aten.sub", "wrong", "lowering")}),
    "harmless_double": ("return (x.double() @ x.double().t()).softmax(-1)", READY),
    "undefined_cast": ("return torch.where(x > 0, (x.relu().log() * 3).long(), 0)", READY),
    "mask_values": ("return (x + (x < 0) * torch.finfo(x.dtype).min).log_softmax(-1)", READY),
    "full_svd": ("u, s, v = torch.linalg.svd(x); return (u * s) @ v[:3]", READY),
    "bfloat16": ("h = x.bfloat16(); return F.gelu(F.layer_norm(h @ h.t(), (3,)))", READY),
    "dropout": ("return x + F.dropout(x, 0.3, True)", READY),
    "fixed_random_key": (
        "return torch.empty_like(x).exponential_()",
        {("aten.exponential_", "wrong", "lowering")},
    ),
    "under_vmap": ("return torch.vmap(lambda row: (row * row).sum())(x)", READY),
    "missing_under_vmap": (
        "return torch.vmap(lambda row: row.mul(2).exp_())(x)",
        {("aten.exp_", "missing", "lowering")},
    ),
    "inference_mode": (
        "h = x.view(1, 1, 3, 4)\nwith torch.inference_mode():\n    return F.conv2d(h, h)",
        {("aten.conv2d", "error", "lowering")},
    ),
    "inner_lowering_at_fault": (
        "grid = x.tanh().reshape(1, 1, 2, 2, 3)\n"
        "return F.grid_sample(x.reshape(1, 1, 3, 2, 2), grid * 9, padding_mode='reflection')",
        {("aten.__and__", "wrong", "lowering")},
    ),
}
# The older release has no lazy slices.
ON_TORCH_XLA2 = {
    "write_through_slice": lost("aten.slice"),
    "augmented_assignment": READY,
    "round_trip": READY,
    "host_then_moved": READY,
    "under_vmap": READY,
    "host_factory": {("aten.add", "error", "placement")},
}
ON_TORCH_XLA = ("write_through_view", "write_to_base", "timestamps", "dropout", "under_vmap")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return {name: write_model(folder, name, body) for name, (body, _) in MODELS.items()}


@pytest.fixture(scope="module")
def run(files, tmp_path_factory):
    backends = ("--backend", "torchax", "--backend", "device:cpu")
    return check(tmp_path_factory.mktemp("out"), *files.values(), *backends, "--mode", "eager")


@pytest.mark.parametrize("name", MODELS)
def test_torchax(run, name):
    row, expected = run["by_key"][name, "torchax", "eager"], MODELS[name][1]
    assert blockers(row) == expected
    assert row["status"] == ("blocked" if expected else "ready")
    control = run["by_key"][name, "device:cpu", "eager"]
    assert (control["status"], control["whole_model"]) == ("ready", "passed")


def test_faults_between_calls_fail_the_whole_model_check(run):
    failed = {row["model"] for row in run["models"] if row["whole_model"] != "passed"}
    assert failed == {"copy_that_is_not_made", "stale_shape", "weakly_typed_result"}


@pytest.mark.long
def test_narrowing_names_its_cure_and_the_cure_works(run, files, tmp_path):
    (blocker,) = run["by_key"]["timestamps", "torchax", "eager"]["blockers"]
    assert "--x64" in blocker["detail"]
    notes = [n for v in run["verdicts"] if "harmless_double" in v["models"] for n in v["notes"]]
    assert "float64 comes back as float32" in notes

    cured = check(tmp_path, files["timestamps"], "--x64", "--matmul-precision", "highest")
    assert {row["status"] for row in cured["models"]} == {"ready"}
    assert cured["backends"][0]["settings"] == {"x64": True, "matmul_precision": "highest"}


def test_torch_xla2_replays_traces_of_a_newer_torch(files, tmp_path):
    chosen = [files[name] for name in ON_TORCH_XLA2]
    newer = write_model(tmp_path, "newer_op", "return torch.hash_tensor(x).view(torch.int64)")
    run = check(tmp_path, *chosen, newer, "--backend", "torch_xla2", "--mode", "eager")
    for name, expected in ON_TORCH_XLA2.items():
        assert blockers(run["by_key"][name, "torch_xla2", "eager"]) == expected, name
    assert run["backends"][0]["libraries"]["torch"].startswith("2.5.1")
    assert "has no torch.hash_tensor" in run["by_key"]["newer_op", "torch_xla2", "eager"]["reason"]


@pytest.mark.long
def test_torch_xla_shares_memory_and_keeps_64_bits(files, tmp_path):
    unstable = write_model(tmp_path, "unstable", "return F.layer_norm(x + 30, (4,))")
    run = check(tmp_path, *(files[n] for n in ON_TORCH_XLA), unstable, "--backend", "torch_xla")
    assert {(row["status"], row["whole_model"]) for row in run["models"]} == {("ready", "passed")}
    assert run["by_key"]["unstable", "torch_xla", "eager"]["verdicts"]["imprecise"] == 1


@pytest.mark.long
def test_one_missing_op_does_not_hide_the_next_inside_a_composite(torchax_checkout, tmp_path):
    lowerings = torchax_checkout / "torchax" / "ops" / "jaten.py"
    source = re.sub(r"  torch.ops.aten.(sigmoid|tanh)_: .*\n", "", lowerings.read_text())
    lowerings.write_text(source)
    env = {"PYTHONPATH": str(torchax_checkout)}
    run = check(tmp_path / "out", CASES / "sequence_tagger.py", "--mode", "eager", env=env)
    missing = {("aten.sigmoid_", "missing", "lowering"), ("aten.tanh_", "missing", "lowering")}
    assert blockers(run["models"][0]) == missing


@pytest.mark.long
def test_a_lossy_transfer_is_one_blocker_and_not_one_for_each_call(tmp_path):
    body = "z = torch.complex(x.double(), x.double().cos())\nreturn (z.repeat(2, 1) * z[0]).imag"
    options = ("--backend", "torch_xla", "--mode", "eager", "--no-whole-model")
    (row,) = check(tmp_path, write_model(tmp_path, "rotates", body), *options)["models"]
    ops = {blocker["op"] for blocker in row["blockers"]}
    assert "aten._to_copy" in ops and not ops & {"aten.repeat", "aten.mul"}


@pytest.mark.long
def test_a_verdict_on_torch_xla_does_not_depend_on_other_models(tmp_path):
    bodies = {f"draws{n}": f"return x.new_empty({n}, 5).exponential_()" for n in (2, 3)}
    bodies["far_tail"] = "return torch.special.ndtr(x * 0.01 - 9)"
    files = [write_model(tmp_path, name, body) for name, body in bodies.items()]
    run = check(tmp_path, *files, "--backend", "torch_xla", "--mode", "eager", "--workers", 1)
    assert [row["blockers"] for row in run["models"]] == [[], [], []]


def test_a_cpu_tensor_and_an_argument_that_the_lowering_lacks_are_two_blockers(tmp_path):
    model = write_model(
        tmp_path, "bins", "return torch.searchsorted(torch.arange(4.), x, right=True)"
    )
    (row,) = check(tmp_path / "out", model, "--mode", "eager", "--no-whole-model")["models"]
    assert blockers(row) == {
        ("aten.searchsorted", "error", "placement"),
        ("aten.searchsorted", "error", "lowering"),
    }
