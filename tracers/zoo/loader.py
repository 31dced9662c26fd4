"""Building a model of the zoo from its installed library."""

import importlib
from dataclasses import replace
from unittest import mock

from opcov.errors import OpcovError
from opcov.records.modes import GENERATE, Mode
from opcov.tracers.cases.case_maker import Detail
from opcov.tracers.loading import generation
from opcov.tracers.loading.loaders import Model
from opcov.tracers.loading.weights import make_revealing
from opcov.tracers.messages import Job
from opcov.tracers.zoo import suite

NOTE = "shrunk to a few narrow layers"
# Small models differ in their lengths by accident, and there are many of them.
_DETAIL = Detail(family=3)


def load_zoo_model(job: Job) -> Model:
    return zoo_model(job.target.location, job.target.function == GENERATE)


def zoo_model(location: str, generates: bool = False) -> Model:
    """`location` is `LIBRARY.NAME`."""
    library, _, name = location.partition(".")
    builder = importlib.import_module(suite.builder_of(library))
    # Some default configs name a checkpoint.
    with mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True):
        model: Model = builder.build(name)
    model = make_revealing(replace(model, notes=(*model.notes, NOTE), detail=_DETAIL))
    if generates and not generation.can_generate(model.module):
        raise OpcovError(f"{location} does not generate.")
    return generation.generating(model) if generates else replace(model, variant=_for_mode)


def _for_mode(model: Model, mode: Mode) -> Model:
    """A cache object among the outputs would stop torch.export, so users turn that off."""
    for layer in model.module.modules() if mode.exports else ():
        if getattr(config := getattr(layer, "config", None), "use_cache", False):
            config.use_cache = False  # type: ignore[union-attr]
    return model
