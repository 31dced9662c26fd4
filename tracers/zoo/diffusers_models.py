"""The model classes that diffusers exports, on inputs guessed from what `forward` takes."""

import inspect
import itertools
import re
from collections.abc import Iterator
from typing import Any

import diffusers
import torch

from opcov.tracers.loading.loaders import Model
from opcov.tracers.zoo import search, shrinking
from opcov.tracers.zoo.model_overrides import VALUES
from opcov.tracers.zoo.shrinking import HEAD, WIDTH, Plan

_ROWS, _TOKENS, _SIDE, _FRAMES = 2, 6, 8, 2
_AXES = re.compile(r"axes_dims?(_rope)?|rope_axes_dim|rope_dim_list")
_CONDITIONS = ("encoder_hidden_states", "timestep", "pooled_projections", "img_ids", "txt_ids")
_MASKS = ("encoder_attention_mask", "encoder_hidden_states_mask")


def names() -> list[str]:
    exported = ((name, getattr(diffusers.models, name)) for name in diffusers.models.__all__)
    return sorted(
        name
        for name, kind in exported
        if inspect.isclass(kind) and diffusers.ModelMixin in kind.__mro__[1:]
    )


def build(name: str) -> Model:
    diffusers.logging.set_verbosity_error()
    kind = getattr(diffusers.models, name)
    given = search.parameters_of(kind).items()
    defaults = {key: each.default for key, each in given if each.default is not each.empty}

    def small(plan: Plan) -> torch.nn.Module:
        values = shrinking.shrunk(defaults, plan, {})
        for key in (key for key in values if plan.narrow and _AXES.fullmatch(key) and values[key]):
            values[key] = tuple(2 * size for size in shrinking.split(HEAD // 2, len(values[key])))
        return kind(**values | VALUES.get(name, {}))

    return search.smallest(small, _candidates)


def _candidates(module: Any) -> Iterator[search.Inputs]:
    takes = search.parameters_of(module.forward)
    first, *others = takes
    needed = [n for n in others if takes[n].default is takes[n].empty and "kwargs" not in n]
    for sample, with_conditions in itertools.product(_samples(module), (True, False)):
        known = _conditions(module.config, sample)
        wanted = (
            *needed,
            *(_CONDITIONS + _MASKS + ("img_shapes", "class_labels")) * with_conditions,
        )
        given = {name: known.get(name) for name in wanted if name in takes}
        if getattr(module, "class_embedding", True) is None:
            given.pop("class_labels", None)
        if module.config.get("guidance_embeds") and "guidance" in takes:
            given["guidance"] = torch.full((_ROWS,), 3500.0)
        yield {first: sample} | given


def _samples(module: Any) -> Iterator[torch.Tensor]:
    """Pictures, videos, tokens and sounds. An autoencoder takes pixels, and the others latents."""
    config, encodes = module.config, hasattr(module, "encode")
    channels = config.get("in_channels") or config.get("audio_channels") or 3
    side, frames = (4 * _SIDE, 2 * _FRAMES + 1) if encodes else (_SIDE, _FRAMES)
    for shape in (
        (channels, side, side),
        (channels, frames, side, side),
        (frames, channels, side, side),
        (2 * _SIDE, channels),
        (channels, 4096 if encodes else 4 * _SIDE),
        *[(channels, 2 * frames - 1, side, side)] * encodes,
    ):
        yield torch.randn(_ROWS, *shape)


def _conditions(config: Any, sample: torch.Tensor) -> dict[str, Any]:
    axes = next((len(v) for k, v in config.items() if _AXES.fullmatch(k) and v), 3)
    mask = torch.ones(_ROWS, _TOKENS, dtype=torch.int64)
    mask[-1, -2:] = 0
    places = torch.arange(2.0 * _SIDE)
    size = torch.full((_ROWS, 2), 64.0)
    return {
        **dict.fromkeys(("timestep", "timesteps", "t", "r_timestep"), torch.tensor([500, 20])),
        **dict.fromkeys((*_MASKS, "attention_mask"), mask),
        **dict.fromkeys(("original_size", "target_size", "crop_coords"), size),
        "encoder_hidden_states": torch.randn(_ROWS, _TOKENS, WIDTH),
        "pooled_projections": torch.randn(_ROWS, WIDTH),
        "img_ids": torch.stack([*[0 * places] * (axes - 2), places // 4, places % 4], 1),
        "txt_ids": torch.zeros(_TOKENS, axes),
        "img_shapes": [[(1, 4, 4)]] * _ROWS,
        "class_labels": torch.tensor([1, 3]),
        "conditioning_scale": 1.0,
        "controlnet_cond": torch.randn(_ROWS, 3, 8 * _SIDE, 8 * _SIDE)
        if "conditioning_channels" in config
        else torch.randn_like(sample),
    }
