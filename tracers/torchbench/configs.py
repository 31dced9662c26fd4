"""Sizes for models whose config is not in the Hugging Face cache. They count as approximate."""

from typing import Any


def _t5(width: int, heads: int, layers: int) -> dict[str, Any]:
    sizes = {"d_model": width, "d_ff": 4 * width, "num_heads": heads, "num_layers": layers}
    return {"model_type": "t5", "decoder_start_token_id": 0, **sizes}


def _both_stacks(**sizes: int) -> dict[str, int]:
    return {f"{stack}_{k}": v for stack in ("encoder", "decoder") for k, v in sizes.items()}


def _llama(width: int, inner: int, layers: int, **rest: Any) -> dict[str, Any]:
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers}
    return {"model_type": "llama", "num_attention_heads": width // 128, **sizes, **rest}


CONFIGS: dict[str, dict[str, Any]] = {
    "gpt2": {"model_type": "gpt2"},
    "gpt2-large": {"model_type": "gpt2", "n_embd": 1280, "n_head": 20, "n_layer": 36},
    "t5-small": _t5(512, 8, 6),
    "t5-base": _t5(768, 12, 12),
    "t5-large": _t5(1024, 16, 24),
    "facebook/bart-base": {
        "model_type": "bart",
        "d_model": 768,
        **_both_stacks(layers=6, attention_heads=12, ffn_dim=3072),
    },
    "albert-base-v2": {
        "model_type": "albert",
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_attention_heads": 12,
    },
    "distilbert-base-uncased": {"model_type": "distilbert"},
    "allenai/longformer-base-4096": {
        "model_type": "longformer",
        "vocab_size": 50265,
        "max_position_embeddings": 4098,
        "type_vocab_size": 1,
    },
    "xlm-roberta-base": {
        "model_type": "xlm-roberta",
        "vocab_size": 250002,
        "max_position_embeddings": 514,
        "type_vocab_size": 1,
    },
    "distil-whisper/distil-medium.en": {
        "model_type": "whisper",
        "d_model": 1024,
        **_both_stacks(layers=24, attention_heads=16, ffn_dim=4096),
        "decoder_layers": 2,
    },
    "vikhyatk/moondream1": {"model_type": "phi"},
    "liuhaotian/llava-v1.5-13b": {
        "model_type": "llava",
        "vocab_size": 32000,
        "text_config": _llama(5120, 13824, 40, use_cache=False),
    },
    "meta-llama/Llama-2-7b-hf": _llama(4096, 11008, 32),
    "mistralai/Mistral-7B-Instruct-v0.1": {"model_type": "mistral"},
}
