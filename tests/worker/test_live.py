"""The live run, on programs whose fate on the real backends is known."""

import json

import pytest
from helpers import ROOT, check, write_model

from opcov import Run

PROGRAMS = ROOT / "tests" / "programs"
ENTRIES = json.loads((PROGRAMS / "truth.json").read_text())
MORE = {
    "spares_the_backend": "h = x * 1\nreturn h.exp_() if x.device.type == 'cpu' else h.exp()",
    "meets_it_alone": "h = x * 1\nreturn h.exp() if x.device.type == 'cpu' else h.exp_()",
    "wrong_but_unseen": "return x.put(x.argmax()[None].repeat(2), x[0, :2], True).isnan()",
    "behind_a_blocker": "h = (x * 1).exp_()\nself.log = f'{h.sum():.2f}'\nreturn h",
    "tied_indices": "return torch.ones_like(x).cumsum(1).clamp(max=2).topk(2).indices",
}


def on(model, backend, mode, *rest):
    """The many eager programs on torch_xla are left to the long tests."""
    marks = [pytest.mark.long] * ((backend, mode) == ("torch_xla", "eager"))
    return pytest.param(model, backend, mode, *rest, marks=marks, id=f"{model}-{backend}-{mode}")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("live")


@pytest.fixture(scope="module")
def rows(folder):
    class Rows(dict):
        def __missing__(self, key):
            _, backend, mode = key
            files = [PROGRAMS / e["file"] for e in ENTRIES if (e["backend"], e["mode"]) == key[1:]]
            if (backend, mode) == ("torchax", "eager"):
                files += [write_model(folder, *pair) for pair in MORE.items()]
                files += [PROGRAMS / "growing_decoder.py"]
            if (backend, mode) == ("torch_xla", "eager"):
                files += [PROGRAMS / "tiny_causal_lm.py"]
            out = folder / f"{backend}-{mode}"
            self.update(found := check(out, *files, "--backend", backend, "--mode", mode)["by_key"])
            return found[key]

    return Rows()


@pytest.mark.parametrize(
    ("model", "backend", "mode", "live"),
    [on(e["file"].removesuffix(".py"), e["backend"], e["mode"], e["live"]) for e in ENTRIES],
)
def test_the_main_route_decides(rows, model, backend, mode, live):
    row = rows[model, backend, mode]
    expected = ("ready", "passed") if live == "ok" else ("blocked", "failed")
    assert (row["status"], row["live"][0]["result"], row["evidence"]) == (*expected, "live")


@pytest.mark.parametrize(
    ("model", "backend", "mode", "line", "advice"),
    [
        on(
            "tied_vocabulary",
            "torch_xla",
            "train",
            "self.scores.weight =",
            "Re-tie `scores.weight`",
        ),
        on("tied_update", "torchax", "eager", "self.out.weight =", "Re-tie `out.weight`"),
        on("weight_list_attr", "torchax", "eager", "self.ws =", "Register `ws`"),
        on("format_loss", "torchax", "eager", "self.log =", ".item()"),
        on("long_dtype_assert", "torchax", "eager", "assert", "jax_enable_x64"),
        on("noisy_policy", "torchax", "jit", "randn_like", "Draw the noise outside"),
        on("tr_function", "torchax", "train", "@staticmethod", "does not run it"),
        on("tr_checkpoint", "torch_xla", "train", "checkpoint(", "own checkpoint"),
        on("expert_load_counter", "torch_xla", "eager", "histc", "only on the backend"),
    ],
)
def test_a_program_blocker_says_where_and_what_to_change(rows, model, backend, mode, line, advice):
    (blocker,) = rows[model, backend, mode]["blockers"]
    file, number = blocker["source"].split(":")
    assert blocker["kind"] == "program"
    assert line in (PROGRAMS / file).read_text().splitlines()[int(number) - 1]
    assert advice in blocker["advice"]


@pytest.mark.parametrize(
    ("model", "blockers"),
    [
        ("spares_the_backend", set()),
        ("meets_it_alone", {"aten.exp_"}),
        ("wrong_but_unseen", {"aten.put"}),
        ("behind_a_blocker", {"aten.exp_", "formatting a tensor"}),
        ("tied_indices", set()),
    ],
)
def test_calls_block_only_where_the_real_program_makes_them(rows, model, blockers):
    assert {blocker["op"] for blocker in rows[model, "torchax", "eager"]["blockers"]} == blockers


def test_another_route_is_reported_and_blocks_nothing(rows, folder):
    row = rows["tr_checkpoint", "torchax", "train"]
    routes = [(route["route"], route["result"]) for route in row["live"]]
    assert routes == [("jax_value_and_grad", "passed"), ("loss.backward()", "failed")]
    printed = " ".join(repr(Run.load(folder / "torchax-train")).split())
    assert "tr_checkpoint through jax_value_and_grad, and not through loss.backward()" in printed


@pytest.mark.long
def test_without_the_library_the_model_is_replayed_and_the_command_is_given(rows):
    row = rows["tiny_causal_lm", "torch_xla", "eager"]
    assert (row["evidence"], row["live"][0]["result"]) == ("replay", "not_run")
    assert "uv pip install --python" in row["live"][0]["reason"]
    assert "transformers==" in row["live"][0]["reason"]


def test_a_growing_loop_has_hazards_and_a_plain_model_none(rows):
    hazards = rows["growing_decoder", "torchax", "eager"]["hazards"]
    assert {(h["kind"], h["count"]) for h in hazards} == {("host_read", 8), ("recompile", 8)}
    assert rows["device_type_str", "torchax", "eager"]["hazards"] == []


@pytest.mark.long
def test_a_live_run_that_stops_midway_makes_a_model_incomplete(tmp_path):
    body = "import sys, time\ntime.sleep(600 * ('faulty_backend' in sys.modules))\nreturn x.sin()"
    options = ("--backend", "faulty", "--mode", "eager", "--trace-timeout", 8)
    env = {"PYTHONPATH": str(ROOT / "tests" / "plugin")}
    (row,) = check(tmp_path, write_model(tmp_path, "stalls", body), *options, env=env)["models"]
    assert row["status"] == "incomplete"
    assert "the check stopped" in row["reason"]
