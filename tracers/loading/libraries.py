"""Models by name from torchvision, timm and transformers."""

import importlib
import inspect
import os
from collections.abc import Callable
from typing import Any

import torch

from opcov.errors import OpcovError, one_line, suggestion
from opcov.records.modes import GENERATE
from opcov.tracers.loading import generation
from opcov.tracers.loading.loaders import Model
from opcov.tracers.loading.weights import make_revealing
from opcov.tracers.messages import Job, NoSuchModel

_TOKENS = 16


def load_library_model(job: Job) -> Model:
    if job.target.function == GENERATE:
        return library_generation(job.target.location, job.scope.pretrained)
    return library_model(job.target.kind, job.target.location, job.scope.pretrained)


def library_model(library: str, name: str, pretrained: bool = False) -> Model:
    model = LOADERS[library](name, pretrained)
    model.module.eval()
    return model if pretrained else make_revealing(model)


def _library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name != name:
            raise
        raise OpcovError(f"{name} is not installed. Run `pip install {name}`.") from error


def _torchvision(name: str, pretrained: bool) -> Model:
    models = _library("torchvision").models
    name = name.lower()
    if name not in models.list_models():
        raise OpcovError(
            f"torchvision has no model {name!r}.{suggestion(name, models.list_models())}"
        )
    family = models.get_model_builder(name).__module__.split(".")[2]
    options: dict[str, Any] = {"weights": "DEFAULT" if pretrained else None}
    if family in ("detection", "segmentation"):
        options["weights_backbone"] = None
    module = models.get_model(name, **options)
    if family == "detection":
        return Model(module, ([torch.rand(3, 320, 320)],))
    if family == "optical_flow":
        return Model(module, (torch.randn(1, 3, 128, 128), torch.randn(1, 3, 128, 128)))
    crop = getattr(models.get_model_weights(name).DEFAULT.transforms(), "crop_size", [224])[0]
    frames = (16,) if family == "video" else ()
    return Model(module, (torch.randn(1, 3, *frames, crop, crop),))


def _timm(name: str, pretrained: bool) -> Model:
    timm = _library("timm")
    if not timm.is_model(name):
        raise OpcovError(f"timm has no model {name!r}.{suggestion(name, timm.list_models())}")
    module = timm.create_model(name, pretrained=pretrained)
    return Model(module, (torch.randn(1, *module.pretrained_cfg["input_size"]),))


def library_generation(name: str, pretrained: bool = False) -> Model:
    transformers = _library("transformers")
    try:
        config = _config(transformers, name, pretrained)
    except OpcovError as error:
        raise NoSuchModel(str(error)) from None
    heads = config.architectures or [generation.head_of(config.model_type)[0]]
    if not generation.can_generate(getattr(transformers, heads[0], None)):
        raise NoSuchModel(f"hf:{name} does not generate. Leave out `.{GENERATE}`.")
    model = _transformers(name, pretrained, heads[0])
    model.module.eval()
    return generation.generating(model if pretrained else make_revealing(model))


def _transformers(name: str, pretrained: bool, head: str | None = None) -> Model:
    transformers = _library("transformers")
    config = _config(transformers, name, pretrained)
    # A cache object among the outputs would stop torch.export.
    config.use_cache = False
    architecture = getattr(transformers, head or (config.architectures or ["AutoModel"])[0], None)
    architecture = architecture or transformers.AutoModel
    if pretrained:
        module = architecture.from_pretrained(name, config=config)
    elif architecture is transformers.AutoModel:
        module = architecture.from_config(config, dtype=torch.float32)
    else:
        module = architecture._from_config(config, dtype=torch.float32)
    return Model(module, (), transformers_inputs(module))


def _config(transformers: Any, name: str, pretrained: bool) -> Any:
    is_folder = os.path.isfile(os.path.join(name, transformers.CONFIG_NAME))
    if name in transformers.CONFIG_MAPPING and not (pretrained or is_folder):
        return transformers.AutoConfig.for_model(name)
    try:
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        hint = suggestion(name, transformers.CONFIG_MAPPING.keys())
        raise OpcovError(
            f"No transformers config for {name!r}.{hint} "
            f"Give a hub ID, a folder or a model type. ({one_line(error, 160)})"
        ) from None


def transformers_inputs(module: Any) -> dict[str, torch.Tensor]:
    """Synthetic inputs for a transformers model. Text comes as a padded batch of two."""
    config = module.config
    vision = getattr(config, "vision_config", None)
    wanted = {module.main_input_name}
    if vision is not None and hasattr(config, "text_config"):
        wanted |= {"input_ids", "pixel_values"}
    inputs = {}
    rows = 2 if "input_ids" in wanted else 1
    if "input_ids" in wanted:
        inputs["input_ids"] = torch.randint(config.get_text_config().vocab_size, (rows, _TOKENS))
        inputs["attention_mask"] = torch.ones(rows, _TOKENS, dtype=torch.int64)
        inputs["attention_mask"][1, -4:] = 0
        if isinstance(end := getattr(config, "eos_token_id", None), int):
            # Classification heads pool at this token.
            inputs["input_ids"][:, -5] = min(end, config.get_text_config().vocab_size - 1)
    if "pixel_values" in wanted:
        size = getattr(vision or config, "image_size", 224)
        sides = (size, size) if isinstance(size, int) else size
        inputs["pixel_values"] = torch.randn(rows, getattr(config, "num_channels", 3), *sides)
    if "input_values" in wanted:
        inputs["input_values"] = torch.randn(rows, 16000)
    if "input_features" in wanted and hasattr(config, "num_mel_bins"):
        frames = 2 * config.max_source_positions
        inputs["input_features"] = torch.randn(rows, config.num_mel_bins, frames)
    if not inputs:
        raise OpcovError(
            f"opcov cannot make up {module.main_input_name} for {type(module).__name__}. "
            "Write a file whose build() returns the model and its inputs."
        )
    if (
        config.is_encoder_decoder
        and "decoder_input_ids" in inspect.signature(module.forward).parameters
    ):
        vocabulary = config.get_text_config(decoder=True).vocab_size
        inputs["decoder_input_ids"] = torch.randint(vocabulary, (rows, _TOKENS // 2))
    return {name: t.to(module.dtype) if t.is_floating_point() else t for name, t in inputs.items()}


LOADERS: dict[str, Callable[[str, bool], Model]] = {
    "torchvision": _torchvision,
    "timm": _timm,
    "hf": _transformers,
}
