"""The model types in transformers' auto classes, each with its most telling head."""

import copy
import dataclasses
import functools
import inspect
from pathlib import Path
from typing import Any

import torch
import transformers

from opcov.records.modes import GENERATE
from opcov.tracers.loading import generation
from opcov.tracers.loading.loaders import Model
from opcov.tracers.zoo import search, shrinking, transformers_inputs
from opcov.tracers.zoo.model_overrides import GENERATION, VALUES
from opcov.tracers.zoo.shrinking import Plan

# The library's 0.02 suits wide layers. In narrow ones it would leave attention uniform.
_SPREAD = 0.1


def names() -> list[str]:
    """A type whose head generates also stands as its loop."""
    types = {name for found in generation.registries().values() for name in found}
    return sorted((*types, *(f"{n}.{GENERATE}" for n in types if generation.head_of(n)[1])))


def build(name: str) -> Model:
    transformers.logging.set_verbosity_error()
    architecture = getattr(transformers, generation.head_of(name)[0])
    kind = architecture.config_class or transformers.CONFIG_MAPPING[name]
    default = kind()

    def small(plan: Plan) -> torch.nn.Module:
        config = _shrunk(copy.deepcopy(default), plan, {})
        return architecture._from_config(config, dtype=torch.float32)

    model = search.smallest(small, transformers_inputs.candidates)
    for setting, value in GENERATION.get(name, {}).items():
        setattr(model.module.generation_config, setting, value)
    return dataclasses.replace(
        model,
        notes=(architecture.__name__,),
        gaps=transformers_inputs.unfed(model.module, model.kwargs),
        variant=transformers_inputs.with_labels,
    )


def _shrunk(config: Any, plan: Plan, tokens: dict[int, int]) -> Any:
    """Made anew where the class allows, so that what it derives follows the new sizes."""
    old = {k: v for k, v in vars(config).items() if k not in ("id2label", "label2id")}
    if old.pop("_heterogeneity_spec", None):
        old["per_layer_config"] = config.to_dict()["per_layer_config"]
    new = shrinking.shrunk(old, plan, tokens)
    parts = {k: v for k, v in old.items() if isinstance(v, transformers.PretrainedConfig)}
    new |= {name: _shrunk(part, plan, tokens) for name, part in parts.items()}
    if plan.narrow and old.get("initializer_range"):
        new["initializer_range"] = _SPREAD
    new |= VALUES.get(config.model_type, {})
    if (
        plan.narrow
        and "vocab_size" in new
        and _has_rotary_sections(Path(inspect.getfile(type(config))))
    ):
        _fit_rotary_sections(new.get("rope_parameters") or {})
    changed = {k: v for k, v in new.items() if k in parts or k not in old or v != old[k]}
    fields = {field.name for field in dataclasses.fields(config)} | {"per_layer_config"}
    try:
        config = type(config)(**{k: v for k, v in new.items() if k in fields and k[0] != "_"})
    except Exception:
        fields = set()
    for name, value in changed.items():
        if name in parts or (name not in fields and vars(config).get(name) == old.get(name)):
            setattr(config, name, value)
    return config


@functools.cache
def _has_rotary_sections(source: Path) -> bool:
    code = source.with_name(source.name.replace("configuration_", "modeling_"))
    return code.exists() and "mrope_section" in code.read_text()


def _fit_rotary_sections(rope: dict[str, Any]) -> None:
    """Models that have such sections assume their own head size where the config names none."""
    for inner in (value for value in rope.values() if isinstance(value, dict)):
        _fit_rotary_sections(inner)
    if "rope_type" in rope:
        size = int(shrinking.HEAD * rope.get("partial_rotary_factor", 1)) // 2
        rope["mrope_section"] = shrinking.split(size, len(rope.get("mrope_section", "thw")))
