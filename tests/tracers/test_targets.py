"""What targets are named, and which model a name means."""

import json

import pytest
import torch
import transformers

from opcov.tracers import targets
from opcov.tracers.loading.hugging_face import Fit
from opcov.tracers.loading.libraries import library_model


@pytest.mark.parametrize(
    ("texts", "names"),
    [
        ("f.py:a g.py", "f g"),
        ("f.py ./f.py", "f"),
        ("f.py:a f.py:b f.py", "f:a f:b f"),
        ("pkg.mod:a pkg.mod:b", "mod:a mod:b"),
        ("one.mod two.mod", "one/mod two/mod"),
        ("a/f.py b/f.py:x g.py", "a/f b/f g"),
        ("a/f.py:x a/f.py:y b/f.py", "a/f:x a/f:y b/f"),
        ("f.py f.pt2", "f.py f.pt2"),
    ],
)
def test_only_targets_that_share_a_name_get_longer_ones(tmp_path, monkeypatch, texts, names):
    monkeypatch.chdir(tmp_path)
    for path in map(tmp_path.joinpath, ("f.py", "g.py", "a/f.py", "b/f.py", "f.pt2")):
        path.parent.mkdir(exist_ok=True)
        path.touch()
    assert [model.name for model in targets.resolve(texts.split())] == names.split()


def qwen(folder, **values):
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
    values = {"architectures": ["Qwen2ForCausalLM"], "num_hidden_layers": 2} | values
    config = {"model_type": "qwen2", "intermediate_size": 8, "vocab_size": 32, **sizes, **values}
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def test_a_model_is_built_in_its_own_dtype(tmp_path):
    model = library_model("hf", qwen(tmp_path, torch_dtype="bfloat16"))
    assert (model.module.dtype, model.gaps) == (torch.bfloat16, ())
    asked = library_model("hf", str(tmp_path), fit=Fit(own_dtype=False))
    assert asked.module.dtype == torch.float32


@pytest.mark.parametrize(
    ("values", "gap"),
    [
        ({"quantization_config": {"quant_method": "gptq", "bits": 4}}, "its gptq quantization"),
        ({"architectures": ["RewardModel"]}, "its class RewardModel"),
    ],
)
def test_what_cannot_be_built_is_a_gap(tmp_path, values, gap):
    (found,) = library_model("hf", qwen(tmp_path, **values)).gaps
    assert found.startswith(gap)


def test_a_model_that_is_too_large_keeps_its_widths_and_a_layer_of_each_kind(tmp_path):
    kinds = ["full_attention"] * 30 + ["sliding_attention"] * 10
    window = {"use_sliding_window": True, "sliding_window": 4, "layer_types": kinds}
    model = library_model("hf", qwen(tmp_path, num_hidden_layers=40, **window), fit=Fit(100_000))
    config = model.module.config
    assert (config.layer_types, config.hidden_size) == (kinds[29:31], 16)
    assert "2 of its 40 layers" in " ".join(model.notes) and model.no_graph is None


def test_a_folder_with_a_config_wins_over_the_model_type(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 8, "vocab_size": 32}
    transformers.BertConfig(num_hidden_layers=1, **sizes).save_pretrained("bert")
    assert library_model("hf", "bert").module.config.hidden_size == 8
