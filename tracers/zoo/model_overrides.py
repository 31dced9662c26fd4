"""Settings for single models, where the general rules do not give the model that people run."""

from typing import Any

_TWO = {"num_hidden_layers": 2}
_HYBRID = ["linear_attention", "full_attention"]
_TWO_WINDOWS = ["sliding_attention", "full_attention"] * 2
# By the `model_type` of a config or of one of its parts, or by a diffusers class.
VALUES: dict[str, dict[str, Any]] = {
    "bamba": _TWO | {"attn_layer_indices": [1]},
    "blt": {"encoder_hash_byte_group_vocab": 128},
    "dots1": {"n_routed_experts": 8, "n_shared_experts": 1},
    "esm": {"vocab_size": 128, "pad_token_id": 1},
    "falcon_h1": {"mamba_d_ssm": 64},
    "gemma3n_text": {
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "layer_types": _TWO_WINDOWS,
        "intermediate_size": [96] * 4,
        "activation_sparsity_pattern": [0.95, 0.0] * 2,
    },
    "granitemoehybrid": _TWO | {"layer_types": _HYBRID},
    "hrm_text": {"num_hidden_layers": 8, "num_layers_per_stack": 1},
    "inkling2_loop_text": {
        "num_hidden_layers": 3,
        "layer_types": ["hybrid_sliding", "hybrid", "hybrid_sliding"],
        "n_layers_per_attn_res_block": 1,
        "loop_layer_index_start": 1,
        "loop_layer_index_end": 2,
    },
    "lfm2_moe": _TWO | {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 8},
    "xmod": {"default_language": "en_XX"},
}
# Of timm's sizes of one architecture, those that stand for it.
BEST_KNOWN = (
    *("resnet50", "vit_base_patch16_224", "efficientnet_b0", "convnext_tiny"),
    *("mobilenetv3_large_100", "swin_tiny_patch4_window7_224"),
)
_BEAMS = {
    "num_beams": 2,
    "no_repeat_ngram_size": 2,
    "forced_eos_token_id": 2,
    "early_stopping": True,
}
# What the best-known checkpoints of a model type set in their generation_config.json, and what a
# plain `generate` therefore does. The token ids are made up.
GENERATION: dict[str, dict[str, Any]] = {
    **dict.fromkeys(("bart", "blenderbot", "m2m_100", "mbart", "pegasus"), _BEAMS),
    "marian": _BEAMS | {"bad_words_ids": [[5]], "renormalize_logits": True},
    "whisper": {
        "is_multilingual": True,
        "lang_to_id": {"<|en|>": 20, "<|fr|>": 21},
        "task_to_id": {"transcribe": 22, "translate": 23},
        "no_timestamps_token_id": 24,
        "suppress_tokens": [7, 8],
        "begin_suppress_tokens": [9],
    },
}
