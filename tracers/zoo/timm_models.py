"""timm's architectures: one model for each name that a module of its registry has sizes of."""

import contextlib
import re
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import timm
import torch

from opcov.tracers.loading.loaders import Model
from opcov.tracers.zoo import search, shrinking
from opcov.tracers.zoo.model_overrides import BEST_KNOWN
from opcov.tracers.zoo.shrinking import SIDE, Plan

_CLASSES = 10


def names() -> list[str]:
    """Of each architecture the best known size, or else the first that its module defines."""

    def precedence(name: str) -> tuple[bool, int]:
        return name not in BEST_KNOWN, timm.model_entrypoint(name).__code__.co_firstlineno

    found: dict[tuple[str, str], str] = {}
    for name in sorted(timm.list_models(exclude_filters=["test_*", "tf_*"]), key=precedence):
        stem = re.match("[a-z]*", name)
        found.setdefault((timm.model_entrypoint(name).__module__, stem[0] if stem else ""), name)
    return sorted(found.values())


def build(name: str) -> Model:
    source = sys.modules[timm.model_entrypoint(name).__module__]
    original = source.build_model_with_cfg

    def small(plan: Plan) -> torch.nn.Module:
        # Each model's function hands its sizes to this one.
        def shrinking_build(*args: Any, **values: Any) -> Any:
            return original(*args, **shrinking.shrunk(values, plan, {}))

        options: dict[str, Any] = {"num_classes": _CLASSES}
        with mock.patch.object(source, "build_model_with_cfg", shrinking_build):
            if plan.small_media and timm.get_pretrained_cfg_value(name, "fixed_input_size"):
                with contextlib.suppress(TypeError):
                    return timm.create_model(name, img_size=SIDE, **options)
            return timm.create_model(name, **options)

    return search.smallest(small, _images)


def _images(module: Any) -> Iterator[search.Inputs]:
    channels, height, _ = module.pretrained_cfg["input_size"]
    name = next(iter(search.parameters_of(module.forward)))
    patch = getattr(getattr(module, "patch_embed", None), "img_size", None) or (SIDE,)
    for side in dict.fromkeys((SIDE, patch[0], 2 * SIDE, height)):
        yield {name: torch.randn(2, channels, side, side)}
