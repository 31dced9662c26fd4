"""Rules that make a config small by the names of its values, and keep its structure.

Every model gets the same few sizes, so that models share their calls.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

WIDTH, INNER, HEADS, HEAD, VOCABULARY, EXPERTS, WINDOW = 64, 96, 4, 16, 128, 8, 4
# Special tokens lie below this id, and those of a text from it up.
FIRST_WORD = 64
SIDE = 64

Values = Mapping[str, Any]
_DEPTH = re.compile(
    r"(?!.*(max_window|kv_shared|nextn|mtp|dense|extract|moe|_per_|_of_))"
    r"(.*(num|n)_(\w+_)?layers?|(\w*coder_)?layers|(\w+_)?depth|num_(\w+_)?blocks)"
)
_LAYER_INDEXES = re.compile(r".*(_layers|_layer_ids|_layer_indices|_indexes|_idxs)")
# Some configs leave these to their checkpoints.
_UNSET = {"head_dim": HEAD, "num_key_value_heads": HEADS, "num_experts_per_tok": 2}
_LEADING_LAYERS = re.compile(r"first_k_dense_replace|(num|n)_dense_layers|moe_layer_start_index")
_TOKEN = re.compile(r".*(token_(id|index|ids)|_patch_id)")
_USUAL_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_ALL_HEADS = re.compile(r"num_attention_heads|num_heads|n_heads?")
_EXPERTS = r"(moe_)?(num|n)_(local_|routed_)?experts|moe_num_\w*experts|zero_expert_num"


@dataclass(frozen=True)
class Plan:
    """How far to go. A model that a plan breaks, or robs of a kind of layer, gets a milder one."""

    # The layers to keep beside the first of each kind. None keeps all.
    depth: int | None = 2
    narrow: bool = True
    small_media: bool = True


def _shared_heads(value: int, values: Values) -> int:
    heads = next((v for k, v in values.items() if _ALL_HEADS.fullmatch(k)), None)
    return HEADS if value == heads else HEADS // 2


def _image_side(value: int, values: Values) -> int:
    patch = values.get("patch_size")
    patch = patch[-1] if isinstance(patch, list | tuple) else patch
    return 4 * patch if isinstance(patch, int) and patch > 7 else SIDE


Rules = tuple[tuple[str, int | Callable[[int, Values], int] | None], ...]
# The first row that matches a name gives the most that its value may be. None leaves it alone.
_COUNTS: Rules = (
    (r"type_vocab_size|.*(divisible_by|additional_vocab_size)", None),
    (r".*vocab_size.*", VOCABULARY),
    (_EXPERTS, EXPERTS),
    (r"num_experts_per_tok(en)?|moe_(k|top_?k)|top_k_experts|num_selected_experts", 2),
    (r"n_groups?|.*mamba_n_?groups|num_expert_groups?", 2),
    (r"topk_group", 1),
    (r".*sliding_window(_size)?|attention_(chunk_size|window(_size)?)|local_attention", WINDOW),
    (r"(mamba_)?chunk_size|index(er)?_(topk|budget)", 2 * WINDOW),
    (r"(original_)?max_position_embeddings|n_positions|max_seq_len|max_target_positions", 512),
    (r"num_(queries|query_tokens|denoising)|max_text_length", 10),
    (r"depths|layers|layers_per_block|stage_numb_of_layers|num_block_repeats|num_res_blocks", 2),
)
_WIDTHS: Rules = (
    (r".*(kernel|patch_size|image|mel|rank_|_ratio).*|(in|num|input|out|latent)_chan.*", None),
    (r".*(key_value|kv)_heads?|num_query_groups", _shared_heads),
    (r".*mamba_(n_|num_)?heads", 2 * HEADS),
    (r".*heads|n_head", lambda value, _: HEADS if value != 3 else 2),
    (r"qk_(rope|nope)_head_dim|rotary_dim", HEAD // 2),
    (r".*(head_?dim|dim_head|d_head|d_kv|kv_channels|head_size|state_size|d_state)", HEAD),
    (r".*(rank|per_layer_input)|query_pre_attn_scalar", HEAD),
    (r".*(intermediate|ffn|mlp_dim|feed_?forward|d_ff|d_inner|n_inner|linear_units|dff).*", INNER),
    (r".*(hidden_size|_dims?|dimension|channels|embed(ding)?_size|proj(ection)?_size).*", WIDTH),
    (r"d_model|d_embed|n_embd|dim|.*width|hidden_features|upsample_groups|dims", WIDTH),
)
_MEDIA: Rules = (
    (r"(image|img|sample)_size", _image_side),
    (r"mm_tokens_per_image|image_seq_length|num_image_tokens", 16),
    (r"max_source_positions", 32),
)


def shrunk(values: Values, plan: Plan, tokens: dict[int, int]) -> dict[str, Any]:
    """`tokens` holds the new id of each special token, for all the parts of one model."""
    rules = _COUNTS + _MEDIA * plan.small_media + _WIDTHS * plan.narrow
    new: dict[str, Any] = {}
    for name, value in values.items():
        limit = next((to for pattern, to in rules if re.fullmatch(pattern, str(name))), None)
        if isinstance(value, dict):
            new[name] = shrunk(value, plan, tokens)
        elif _TOKEN.fullmatch(str(name)):
            new[name] = _each(value, lambda old, n=name: _token(n, old, tokens))
        elif value is None and plan.narrow and name in _UNSET:
            new[name] = _UNSET[name]
        elif "layerdrop" in str(name) and value:
            # Which layers a trace holds must not be left to chance.
            new[name] = 0.0
        else:
            new[name] = _each(value, lambda old, to=limit: _at_most(old, to, values))
    return new | shallower(new, plan.depth)


def _each(value: Any, change: Callable[..., int]) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(_each(item, change) for item in value)
    return change(value) if type(value) is int else value


def _at_most(value: int, limit: Any, values: Values) -> int:
    return (
        value if limit is None else min(value, limit(value, values) if callable(limit) else limit)
    )


def _token(name: str, old: int, tokens: dict[int, int]) -> int:
    if old < len(_USUAL_TOKENS) + 1:
        return old
    return _USUAL_TOKENS.get(name, tokens.setdefault(old, min(8 + len(tokens), FIRST_WORD - 1)))


def shallower(values: Values, depth: int | None) -> dict[str, Any]:
    """Keep the first layer of each kind that the config tells apart, and the first `depth`."""
    if depth is None:
        return {}
    counts = {k: v for k, v in values.items() if _DEPTH.fullmatch(str(k)) and type(v) is int}
    new: dict[str, Any] = {name: min(count, depth) for name, count in counts.items()}
    lists = {k: v for k, v in values.items() if isinstance(v, list | tuple) and v}
    total = counts.get("num_hidden_layers") or max(counts.values(), default=0)
    total = total or max((len(v) for k, v in lists.items() if "layer" in str(k)), default=0)
    if total <= max(depth, WINDOW):
        return {} if any(len(v) == total for v in lists.values()) else new
    per_layer = {k: v for k, v in lists.items() if len(v) == total}
    indexes = {k: v for k, v in lists.items() if _LAYER_INDEXES.fullmatch(str(k))}
    indexes = {k: v for k, v in indexes.items() if len(set(map(str, v))) == len(v)}
    per_layer = {k: v for k, v in per_layer.items() if k not in indexes}
    leading = {k: v for k, v in values.items() if _LEADING_LAYERS.fullmatch(str(k)) and v}
    own = {int(layer): v for layer, v in (values.get("per_layer_config") or {}).items()}
    first: dict[str, int] = {}
    for layer in range(total):
        kind = (
            [v[layer] for v in per_layer.values() if len(set(map(str, v))) <= WINDOW],
            [layer in v for v in indexes.values()],
            [layer < v for v in leading.values()],
            own.get(layer),
        )
        first.setdefault(repr(kind), layer)
    kept = sorted({*first.values(), *range(depth if depth > 2 or len(first) < 2 else 0)})
    new |= {name: len(kept) for name, count in counts.items() if count == total}
    new |= {k: type(v)(v[layer] for layer in kept) for k, v in per_layer.items()}
    new |= {k: type(v)(kept.index(i) for i in v if i in kept) for k, v in indexes.items()}
    new |= {k: sum(layer < v for layer in kept) for k, v in leading.items()}
    if own:
        new["per_layer_config"] = {kept.index(i): v for i, v in own.items() if i in kept}
    return new


def split(total: int, parts: int) -> list[int]:
    """Sections that add up to a head's rotary size, the larger ones first."""
    return [total // parts + (part < total % parts) for part in range(parts)]
