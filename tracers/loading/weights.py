"""Making an untrained model's values fit to reveal a fault. Never used on a user's own module."""

import contextlib
import copy
from dataclasses import replace
from typing import Any

import torch

from opcov.tracers.loading.loaders import Model
from opcov.tracers.recording import large_models

NOTE = "random weights, with constant parameters perturbed and batch norms calibrated"
# Below this many values a channel, its own variance is too noisy to normalise by.
_FEW = 8


@torch.no_grad()
def make_revealing(model: Model) -> Model:
    # A bias of zeros or a scale of ones would hide a lowering that ignores it.
    for parameter in model.module.parameters():
        if (
            parameter.is_floating_point()
            and parameter.numel()
            and not large_models.is_mapped(parameter)
            and parameter.min() == parameter.max()
        ):
            parameter.add_(0.1 * torch.randn_like(parameter))
    # With their initial statistics, deep stacks of batch norms shrink activations towards zero.
    norms = [m for m in model.module.modules() if getattr(m, "running_var", None) is not None]
    if norms:
        with contextlib.ExitStack() as hooks, model.shortcuts:
            for norm in norms:
                hooks.enter_context(norm.register_forward_pre_hook(_calibrate))
            args, kwargs = copy.deepcopy((model.args, model.kwargs))
            model.module(*args, **kwargs)
    return replace(model, notes=(*model.notes, NOTE))


def _calibrate(norm: Any, args: tuple[torch.Tensor, ...]) -> None:
    channels = args[0].transpose(0, 1).flatten(1)
    if channels.shape[1] < _FEW:
        channels = channels.reshape(1, -1)
    if channels.shape[1] > 1:
        norm.running_mean.copy_(channels.mean(1))
        norm.running_var.copy_(channels.var(1))
