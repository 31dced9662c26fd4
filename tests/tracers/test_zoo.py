"""The zoo's bundle, its shrinking rules, and generation."""

import dataclasses
import json
import shutil

import pytest
import torch
from helpers import check, opcov

from opcov.errors import OpcovError
from opcov.formats import tracefile
from opcov.formats.bundle import write_bundle
from opcov.records.modes import MODES
from opcov.results.families import family_of, shares
from opcov.tracers.target_kinds import bundled_files
from opcov.tracers.zoo import shrinking, suite
from opcov.tracers.zoo.loader import zoo_model


def bundled(name):
    return tracefile.read_trace(bundled_files()[f"zoo:{name}"])


def test_the_bundle_has_todays_architectures_and_stays_small():
    heads = [tracefile.read_trace(p, with_shared=False) for p in suite.bundled_files().values()]
    traced = [trace.model for trace in heads if not trace.obstacle]
    loops = sum(name.endswith(".generate") for name in traced)
    assert len(traced) - loops >= 600 and loops >= 150
    assert all(trace.obstacle.error for trace in heads if trace.obstacle)
    files = {*bundled_files().values(), *suite.BUNDLE.rglob("*.xz")}
    assert sum(file.stat().st_size for file in files) < 20e6


def test_a_bundle_gives_back_its_traces_and_refuses_a_lost_part(tmp_path):
    traces = {f"{n}.json.xz": bundled(f"transformers.{n}") for n in ("llama", "mistral")}
    write_bundle(traces, tmp_path)
    assert {name: tracefile.read_trace(tmp_path / name) for name in traces} == traces
    shutil.rmtree(tmp_path / "cases")
    with pytest.raises(OpcovError, match="Cannot read"):
        tracefile.read_trace(tmp_path / "llama.json.xz")


def test_shrinking_keeps_each_kind_of_layer_and_grouped_heads():
    config = {
        "num_hidden_layers": 30,
        "layer_types": (["sliding_attention"] * 5 + ["full_attention"]) * 5,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "num_local_experts": 128,
        "sliding_window": 4096,
    }
    assert shrinking.shrunk(config, shrinking.Plan(), {}) == {
        "num_hidden_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"],
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "num_local_experts": 8,
        "sliding_window": 4,
    }


def test_the_static_cache_decodes_what_the_loop_does():
    model = zoo_model("transformers.llama", generates=True)
    assert model.kwargs["attention_mask"][:, 0].tolist() == [1, 0]
    with torch.no_grad():
        static = model.in_mode(MODES["jit"]).module(**model.kwargs)
        torch.testing.assert_close(static[0], model.module(**model.kwargs)["logits"][0])


def test_a_family_weighs_one_across_suites():
    models = ["zoo:timm.resnet50", "torchbench:resnet152", "zoo:transformers.qwen2_moe", "resnet"]
    assert list(shares(models).values()) == [0.5, 0.5, 1, 1]
    assert family_of("torchbench:hf_T5_base") == family_of("zoo:transformers.t5.generate")
    assert family_of("torchbench:hf_T5") != family_of("torchbench:hf_Bert")


def test_another_version_of_a_library_is_said():
    trace = dataclasses.replace(bundled("timm.resnet50"), versions={"timm": "0.1"})
    (line,) = suite.other_versions([trace])
    assert f"timm 0.1, and {suite.installed_version('timm')} is installed" in line


def test_names_are_listed_and_suggested():
    assert "zoo:transformers.mixtral.generate" in opcov("models", "mixtral*").stdout.split()
    assert "Did you mean 'mixtral'" in opcov("models", "mixtrall").stderr


@pytest.mark.long
def test_a_named_model_runs_live_and_a_hub_model_generates(tmp_path):
    sizes = {"n_layer": 1, "n_embd": 16, "n_head": 2, "vocab_size": 64, "eos_token_id": 2}
    (folder := tmp_path / "gpt").mkdir()
    (folder / "config.json").write_text(json.dumps({"model_type": "gpt2", **sizes}))
    targets = ("zoo:transformers.mixtral", "hf:gpt", "--mode", "eager,jit")
    run = check(tmp_path, *targets, "--backend", "device:cpu", "--no-whole-model", cwd=tmp_path)
    assert {(row["model"], row["mode"]) for row in run["models"] if row["status"] == "ready"} >= {
        (model, "eager") for model in ("zoo:transformers.mixtral", "hf:gpt", "hf:gpt.generate")
    }
    assert "torch.Tensor.index_copy_" in {v["op"] for v in run["verdicts"] if v["mode"] == "jit"}
