"""Models by name from torchvision, timm and transformers."""

import importlib
from typing import Any

import torch

from opcov.errors import OpcovError, suggestion
from opcov.records.modes import GENERATE
from opcov.tracers.loading import generation, hugging_face
from opcov.tracers.loading.hugging_face import WHOLE, Fit
from opcov.tracers.loading.loaders import Model
from opcov.tracers.loading.weights import make_revealing
from opcov.tracers.messages import Job


def load_library_model(job: Job) -> Model:
    target, pretrained = job.target, job.scope.pretrained
    fit = Fit(job.memory, job.scope.own_dtype)
    if target.function == GENERATE:
        return library_generation(target.location, pretrained, fit)
    return library_model(target.kind, target.location, pretrained, fit)


def library_model(library: str, name: str, pretrained: bool = False, fit: Fit = WHOLE) -> Model:
    if library == "hf":
        model = hugging_face.build(_library("transformers"), name, pretrained, fit)
    else:
        model = (_timm if library == "timm" else _torchvision)(name, pretrained)
    return _ready(model, pretrained)


def library_generation(name: str, pretrained: bool = False, fit: Fit = WHOLE) -> Model:
    transformers = _library("transformers")
    head = hugging_face.generating_head(transformers, name, pretrained)
    model = hugging_face.build(transformers, name, pretrained, fit, head)
    return generation.generating(_ready(model, pretrained))


def _ready(model: Model, pretrained: bool) -> Model:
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
