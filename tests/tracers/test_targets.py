"""What targets are named, and which model a name means."""

import pytest
import transformers

from opcov.tracers import targets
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


def test_a_folder_with_a_config_wins_over_the_model_type(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 8, "vocab_size": 32}
    transformers.BertConfig(num_hidden_layers=1, **sizes).save_pretrained("bert")
    assert library_model("hf", "bert").module.config.hidden_size == 8
