"""Models whose fate on the real backends is known."""

import json
import subprocess
import sys

import pytest
from helpers import CASES, ROOT, blockers, check, opcov

from opcov import Run
from opcov.records.modes import DEFAULT_MODES

ENTRIES = [
    e for e in json.loads((CASES / "expected.json").read_text()) if e["mode"] in DEFAULT_MODES
]


def on(backend, *values, mode="eager", **options):
    """Parameters for a backend. All runs but the eager one on torchax are long tests."""
    is_long = (backend, mode) != ("torchax", "eager")
    return pytest.param(*values, marks=[pytest.mark.long] * is_long, **options)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    class Runs(dict):
        """By backend for `eager`, and by backend and mode for any."""

        def __missing__(self, key):
            if isinstance(key, str):
                return self[key, "eager"]
            backend, mode = key
            files = sorted({CASES / e["file"] for e in ENTRIES if (e["backend"], e["mode"]) == key})
            options = ["--backend", backend, "--mode", mode]
            options += ["--backend", "device:cpu"] * (key == ("torchax", "eager"))
            self[key] = check(tmp_path_factory.mktemp("out"), *files, *options, guides=True)
            return self[key]

    return Runs()


@pytest.mark.parametrize(
    "entry",
    [
        on(e["backend"], e, mode=e["mode"], id=f"{e['file']}-{e['backend']}-{e['mode']}")
        for e in ENTRIES
    ],
)
def test_verdict_and_blame(runs, entry):
    backend, mode = entry["backend"], entry["mode"]
    row = runs[backend, mode]["by_key"][entry["file"].removesuffix(".py"), backend, mode]
    assert row["whole_model"] == "passed"
    if entry["expect"] in ("ok", "fallback"):
        assert row["status"] == "ready"
        named = row["fallbacks"]
    else:
        assert row["status"] == "blocked"
        assert len(row["blockers"]) == len(entry["ops"])
        assert entry["expect"] in {blocker["verdict"] for blocker in row["blockers"]}
        named = row["blockers"]
    for names in entry["ops"]:
        assert {item["op"] for item in named} & set(names)


def test_the_cpu_control_passes_everything(runs):
    run = runs["torchax"]
    assert {v["verdict"] for v in run["verdicts"] if v["backend"] == "device:cpu"} == {"ok"}
    rows = [row for row in run["models"] if row["backend"] == "device:cpu"]
    assert {row["status"] for row in rows} == {"ready"}


@pytest.mark.long
def test_the_cpu_control_passes_all_that_exports_and_says_why_one_does_not(tmp_path):
    files = sorted({CASES / e["file"] for e in ENTRIES})
    rows = check(tmp_path, *files, "--backend", "device:cpu", "--mode", "export")["models"]
    (row,) = (row for row in rows if row["status"] != "ready")
    assert row["model"] == "early_exit_net"
    assert (row["status"], row["whole_model"]) == ("untraced", "not_run")
    assert "torch.export failed" in row["reason"]


def test_composites_that_fail_in_one_lowering_are_one_blocker(runs):
    ranking = [r for r in runs["torchax"]["ranking"] if r["mode"] == "eager"]
    (convolution,) = [row for row in ranking if row["op"] == "aten.convolution"]
    assert convolution["models"] == ["early_exit_net", "segmentation_neck"]


def test_a_blocker_points_at_its_source_and_its_call(runs):
    run = runs["torchax"]
    (blocker,) = run["by_key"]["inception_pool", "torchax", "eager"]["blockers"]
    file, line = blocker["source"].split(":")
    lines = (CASES / run["backends"][0]["folder"] / ".." / file).read_text().splitlines()
    assert "avg_pool" in lines[int(line) - 1]
    (call,) = blocker["calls"]
    assert call["op"] == "torch.nn.functional.avg_pool2d"
    assert call["sites"][0]["module"] == "pool"
    assert call["sites"][0]["source"].startswith("inception_pool.py:")


@pytest.mark.long
def test_torch_xla_names_its_counter(runs):
    row = runs["torch_xla"]["by_key"]["integral_image", "torch_xla", "eager"]
    assert blockers(row) == {("aten.cumsum", "wrong", "lowering")}
    assert row["blockers"][0]["source"] == "xla::cumsum"


def guidance(run, op):
    blocker = next(row["id"] for row in run["ranking"] if row["op"] == op)
    return next(row for row in run["guidance"] if row["id"] == blocker)


@pytest.mark.parametrize("backend", [on(name, name) for name in ("torchax", "torch_xla")])
def test_every_blocker_has_a_short_repro_that_opcov_ran(runs, backend):
    run = runs[backend]
    assert {row["id"] for row in run["guidance"]} == {row["id"] for row in run["ranking"]}
    for found in (found for row in run["guidance"] for found in row["explanations"]):
        assert found["obstacle"] is None
        assert len(found["repro"].splitlines()) <= 40
        assert "opcov" not in found["repro"]
        compile(found["test"], "test", "exec")


@pytest.mark.parametrize(
    ("backend", "op", "trigger"),
    [
        ("torchax", "aten.avg_pool2d", "`ceil_mode=True`: it passes with `False`"),
        ("torchax", "aten.convolution", "`groups=2`: it passes with `1`"),
        ("torchax", "aten.logcumsumexp", "`dim=-1`: it passes with `0`"),
        ("torchax", "aten.special_erfcx", "The values of `self` (`x0` in the repro)"),
        on("torch_xla", "torch_xla", "aten.index_fill", "holds a negative number"),
        on("torch_xla", "torch_xla", "aten.roll", "A size of 0 in dimension 0 of `self`"),
    ],
)
def test_the_trigger_is_found(runs, backend, op, trigger):
    for found in guidance(runs[backend], op)["explanations"]:
        assert trigger in " ".join(found["triggers"])


def test_a_missing_in_place_op_gets_its_twin_and_the_place_to_register_it(runs):
    guide = Run.load(runs["torchax"]["folder"]).guide("latent_scale_head")
    assert "aten::exp_(Tensor(a!) self)" in guide
    assert "torch.ops.aten.exp_: op_base.InplaceOp(torch.ops.aten.exp)," in guide
    assert "has not been through the gate: run the out-of-place twin" in guide
    assert "Verified" not in guide
    assert "**On `device:cpu`** these calls are: ok" in guide


@pytest.mark.long
def test_a_repro_and_its_test_turn_green_with_the_fix(runs, torchax_checkout, monkeypatch):
    run = runs["torchax"]
    repro = next((run["folder"] / "repro").glob("torchax_aten_exp_*.py"))
    test = torchax_checkout / "test_it.py"
    header = "import unittest\nimport torch\nimport torchax\n"
    test.write_text(header + guidance(run, "aten.exp_")["explanations"][0]["test"])
    monkeypatch.setenv("PYTHONPATH", str(torchax_checkout))
    assert subprocess.run([sys.executable, repro]).returncode == 1

    lowerings, table = torchax_checkout / "torchax/ops/jaten.py", "mutation_ops_to_functional = {\n"
    entry = guidance(run, "aten.exp_")["registration"].splitlines()[-2]
    lowerings.write_text(lowerings.read_text().replace(table, f"{table}{entry}\n"))
    assert subprocess.run([sys.executable, repro]).returncode == 0
    assert subprocess.run([sys.executable, "-m", "unittest", "test_it"]).returncode == 0


@pytest.mark.long
def test_the_workaround_cures_all_that_it_does_not_own_up_to(runs):
    run = runs["torchax"]
    blocked = [r for r in run["models"] if r["blockers"] and r["mode"] == "eager"]
    files = [CASES / f"{row['model']}.py" for row in blocked]
    command = [
        sys.executable,
        ROOT / "tests/run_with_workaround.py",
        run["folder"] / "workaround.py",
    ]
    done = subprocess.run([*command, *files], capture_output=True, text=True, check=True)
    assert {row["model"] for row in blocked} - set(done.stdout.split()) == {"box_decoder"}
    assert "does not cure aten.narrow" in done.stderr


@pytest.mark.long
def test_fallbacks_have_their_own_ranking(runs):
    table = Run.load(runs["torch_xla"]["folder"]).fallbacks.query("mode == 'eager'")
    assert list(table["rank"]) == list(range(1, len(table) + 1))
    assert table.set_index("op").models["aten._adaptive_avg_pool2d"] == ["pyramid_pool"]


@pytest.mark.long
def test_a_checkout_gives_torch_xlas_lines(runs, tmp_path):
    source = tmp_path / "torch_xla" / "csrc"
    (source / "ops").mkdir(parents=True)
    (source / "aten_xla_type.cpp").write_text(
        "  XLANativeFunctions::roll(a);\nT XLANativeFunctions::roll("
    )
    (source / "ops" / "ops_lower_fn.cpp").write_text("V Baddbmm::Lower(Context* context) {")
    Run.load(runs["torch_xla"]["folder"]).save(tmp_path)
    assert opcov("report", "--run", tmp_path, "--xla-source", tmp_path).returncode == 0
    sources = dict(Run.load(tmp_path).ops[["op", "source"]].values)
    assert sources["aten.roll"] == "torch_xla/csrc/aten_xla_type.cpp:2"
    assert sources["aten.baddbmm"] == "torch_xla/csrc/ops/ops_lower_fn.cpp:1"
