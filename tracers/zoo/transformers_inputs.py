"""Inputs for a transformers model, from what its `forward` takes. Each is a guess to be tried."""

import contextlib
import itertools
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
import transformers

from opcov.calls.nested_tensors import reachable_tensors
from opcov.records.modes import Mode
from opcov.tracers.loading.loaders import Model, fresh_inputs
from opcov.tracers.zoo.search import Inputs, parameters_of
from opcov.tracers.zoo.shrinking import FIRST_WORD, SIDE, VOCABULARY

ROWS, TOKENS, PADDING = 2, 12, 3
_SAMPLES, _FRAMES = 3840, 64
# For each medium, its inputs, what turns them into tokens, and the names of its placeholder.
_TOWER = re.compile(
    r"(\w+\.)?(visual|vqmodel|(vision|audio|image)_(tower|model|encoder|tokenizer))"
)
_MEDIA = {
    "image": (("pixel_values", "flattened_patches", "image_patches"), "get_image_features"),
    "audio": (("input_features", "input_values"), "get_audio_features"),
}


def candidates(module: Any) -> Iterator[Inputs]:
    """The fullest first: a model that takes text and images gets both if it can."""
    takes = parameters_of(module.forward)
    has_text = "input_ids" in takes
    media = itertools.chain(
        (("image", each) for each in _images(module, takes)),
        (("audio", each) for each in _sounds(module, takes)),
        (("other", each) for each in _others(module, takes)),
        [("none", {})] * has_text,
    )
    for medium, given in media:
        given = {name: value for name, value in given.items() if name in takes}
        rest: Inputs = {"use_cache": False} if "use_cache" in takes else {}
        if "decoder_input_ids" in takes:
            rest["decoder_input_ids"] = _words(module.config, TOKENS // 2)
        if not has_text or (medium == "audio" and "decoder_input_ids" in takes):
            yield given | rest
            continue
        for count in _placeholder_counts(module, medium, given):
            yield given | _text(module.config, takes, medium, count) | rest


def unfed(module: Any, inputs: Inputs) -> tuple[str, ...]:
    """The towers for images or sound that these inputs do not reach."""
    towers = {path: part for path, part in module.named_modules() if _TOWER.fullmatch(path)}
    idle = set(towers)
    with contextlib.ExitStack() as hooks, torch.no_grad():
        for path, tower in towers.items():
            for layer in tower.modules():
                hooks.enter_context(layer.register_forward_hook(lambda *_, p=path: idle.discard(p)))
        if towers:
            module(**fresh_inputs(inputs, None))
    return tuple(f"`{path}`, for which opcov made up no input" for path in sorted(idle))


def with_labels(model: Model, mode: Mode) -> Model:
    """A language model trains on its own loss."""
    inputs = model.kwargs
    words = inputs.get("decoder_input_ids", inputs.get("input_ids"))
    if (
        not mode.differentiates
        or words is None
        or "labels" not in parameters_of(model.module.forward)
    ):
        return model
    labels = words.clone()
    labels[-1, -PADDING:] = -100
    try:
        with torch.no_grad():
            model.module(**inputs, labels=labels.clone())
    except Exception:
        return model
    return replace(model, kwargs=inputs | {"labels": labels})


def _value(config: Any, *names: str) -> Any:
    """The first of these that the config or one of its parts has."""
    parts = [
        part for part in vars(config).values() if isinstance(part, transformers.PretrainedConfig)
    ]
    found = (getattr(each, name, None) for name in names for each in (config, *parts))
    return next((value for value in found if value is not None), None)


def _words(config: Any, length: int) -> torch.Tensor:
    size = min(_value(config, "vocab_size") or VOCABULARY, VOCABULARY)
    generator = torch.Generator().manual_seed(0)
    return torch.randint(min(FIRST_WORD, size // 2), size, (ROWS, length), generator=generator)


def _mask(length: int, padding: int) -> torch.Tensor:
    mask = torch.ones(ROWS, length, dtype=torch.int64)
    mask[-1, -padding:] = 0
    return mask


def _text(config: Any, takes: dict[str, Any], medium: str, placeholders: int) -> Inputs:
    words = _words(config, TOKENS)
    if isinstance(pad := _value(config, "pad_token_id"), int) and pad >= 0:
        words[-1, -PADDING:] = pad
    marks = torch.zeros(ROWS, TOKENS + placeholders, dtype=torch.int64)
    if placeholders:
        token = _value(config, f"{medium}_token_id", f"{medium}_token_index")
        words = torch.cat([words[:, :2], torch.full((ROWS, placeholders), token), words[:, 2:]], 1)
        marks[:, 2 : 2 + placeholders] = medium == "image"
    inputs = {"input_ids": words, "attention_mask": _mask(words.shape[1], PADDING)}
    if "qformer_input_ids" in takes:
        inputs["qformer_input_ids"] = _words(config, TOKENS)
    if placeholders:
        inputs |= {"mm_token_type_ids": marks, "token_type_ids": marks.clone()}
    if "bbox" in takes:
        inputs["bbox"] = torch.randint(100, (*words.shape, 4)).sort().values
    return {name: value for name, value in inputs.items() if name in takes}


def _placeholder_counts(module: Any, medium: str, given: Inputs) -> Iterator[int]:
    """How many tokens of a row stand for its image or sound: as many as the model makes of it."""
    config = module.config
    if _value(config, f"{medium}_token_id", f"{medium}_token_index") is None:
        yield 0
        return
    owners = (owner for owner in (module, module.base_model) if hasattr(owner, _MEDIA[medium][1]))
    counts = []
    with contextlib.suppress(Exception), torch.no_grad():
        encode = getattr(next(owners), _MEDIA[medium][1])
        found = encode(**{k: v for k, v in given.items() if k in parameters_of(encode)})
        features = getattr(found, "pooler_output", found)
        counts.append(sum(t.numel() // t.shape[-1] for t in reachable_tensors(features)) // ROWS)
    yield from counts or [_value(config, "num_query_tokens", "image_seq_length") or 4]


def _images(module: Any, takes: dict[str, Any]) -> Iterator[Inputs]:
    if not takes.keys() & {*_MEDIA["image"][0], "pixel_values_videos", "grid_thw"}:
        return
    config = module.config
    vision = getattr(config, "vision_config", None) or config
    size, patch = _value(vision, "image_size", "img_size"), _value(vision, "patch_size")
    side = 4 * patch if isinstance(patch, int) and patch > 7 else SIDE
    sides = (size, size) if isinstance(size, int) else tuple(size or (side, side))[-2:]
    channels = _value(vision, "num_channels") or 3
    pixels = torch.randn(ROWS, channels, *sides)
    grid = next((name for name in takes if "grid" in name and "video" not in name), None)
    if grid and isinstance(patch, int):
        frames = _value(vision, "temporal_patch_size") or 1
        patches, thw = torch.randn(ROWS * 16, 3 * frames, patch, patch), [[1, 4, 4]] * ROWS
        for shaped in (patches.flatten(1), patches):
            yield {"pixel_values": shaped, "hidden_states": shaped, grid: torch.tensor(thw)}
    extras = {"image_sizes": torch.tensor([sides] * ROWS)}
    if "pixel_mask" in takes:
        extras["pixel_mask"] = torch.ones(ROWS, *sides, dtype=torch.int64)
        extras["pixel_mask"][-1, :, -sides[1] // 4 :] = 0
    if "pixel_values" in takes:
        yield {"pixel_values": pixels} | extras
    yield from _processed(config, sides, patch)
    name = "pixel_values" if "pixel_values" in takes else "pixel_values_videos"
    for frames in dict.fromkeys((_value(vision, "num_frames", "frames_per_clip") or 1, 2)):
        yield {name: torch.randn(ROWS, frames, channels, *sides)} | extras


def _processed(config: Any, sides: tuple[int, ...], patch: Any) -> Iterator[Inputs]:
    """What the model's own image processor makes of small pictures."""
    height, width = sides
    box = {"height": height, "width": width}
    with contextlib.suppress(Exception):
        kinds = transformers.IMAGE_PROCESSOR_MAPPING[type(config)]
        kind = (kinds.get("torchvision") or kinds["pil"]) if isinstance(kinds, dict) else kinds[-1]
        processor = kind()
        edges = (
            key for key, value in dict(getattr(processor, "size", None) or {}).items() if value
        )
        small: Inputs = {"size": {key: box.get(key, height) for key in edges}, "crop_size": box}
        small |= {"max_image_size": {"longest_edge": height}, "max_soft_tokens": 70}
        small |= dict.fromkeys(("max_num_patches", "max_patches"), 16)
        small |= {"image_grid_pinpoints": _value(config, "image_grid_pinpoints")}
        small |= (
            {"patch_size": patch} if isinstance(getattr(processor, "patch_size", 0), int) else {}
        )
        processor = kind(**{k: v for k, v in small.items() if v and getattr(processor, k, None)})
        pictures = list(torch.randint(256, (ROWS, 3, height, width), dtype=torch.uint8))
        found = dict(processor(pictures, return_tensors="pt"))
        yield {
            name: torch.tensor(value) if isinstance(value, list) else value
            for name, value in found.items()
        }


def _sounds(module: Any, takes: dict[str, Any]) -> Iterator[Inputs]:
    config = module.config
    masks = [name for name in takes if name.endswith("mask") and ("feat" in name or "pad" in name)]
    masks += ["attention_mask"] * ("input_ids" not in takes)

    def masked(name: str, tensor: torch.Tensor, length: int) -> Iterator[Inputs]:
        for mask in masks[:1]:
            yield {name: tensor, mask: _mask(length, length // 4)}
        yield {name: tensor}

    if "input_values" in takes:
        for shape in ((ROWS, _SAMPLES), (ROWS, 1, _SAMPLES)):
            yield from masked("input_values", torch.randn(shape), _SAMPLES)
    audio = getattr(config, "audio_config", None) or config
    sizes = ("num_mel_bins", "feature_projection_input_dim", "input_feat_size", "input_dim")
    bins = _value(audio, *sizes, "input_feat_per_channel", "feature_size", "input_size") or 80
    frames = 2 * (_value(audio, "max_source_positions") or _FRAMES // 2)
    for name in sorted(takes.keys() & _MEDIA["audio"][0]):
        for shape in ((ROWS, bins, frames), (ROWS, frames, bins)):
            yield from masked(name, torch.randn(shape), frames)


def _others(module: Any, takes: dict[str, Any]) -> Iterator[Inputs]:
    config = module.config
    if "past_values" in takes:
        length = _value(config, "context_length") or _FRAMES
        channels = _value(config, "num_input_channels") or 1
        for shape in ((ROWS, length, channels), (ROWS, length)):
            yield {"past_values": torch.randn(shape)}
    if "input_ids" not in takes and (width := _value(config, "hidden_size")):
        for name in sorted(takes.keys() & {"inputs_embeds", "hidden_states"}):
            yield {name: torch.randn(ROWS, TOKENS, width), "attention_mask": _mask(TOKENS, PADDING)}
