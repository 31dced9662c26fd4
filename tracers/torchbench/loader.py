"""Building one TorchBench model from a checkout, in the process that will trace it."""

import contextlib
import functools
import importlib
import re
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from opcov.calls.arguments import BACKEND
from opcov.errors import OpcovError
from opcov.records.modes import Mode
from opcov.tracers.cases.case_maker import Detail
from opcov.tracers.loading.loaders import Model, as_model, cast
from opcov.tracers.loading.weights import make_revealing
from opcov.tracers.messages import Job
from opcov.tracers.recording import large_models
from opcov.tracers.torchbench import sandbox
from opcov.tracers.torchbench.accommodations import Accommodations, OnCpu
from opcov.tracers.torchbench.recipes import BATCH, Recipe, recipe_for

_DETAIL = Detail(family=8, index_limit=32 << 10, tried_up_to=1 << 21)
# A Graph holds every weight, and a worker several copies of it.
_GRAPH_BYTES = 1 << 30
_ABOUT_DEVICES = re.compile(r"cuda|cpu|nvidia|gpu|device", re.IGNORECASE)


class _Cpu(str):
    """The backend's stand-in to torch, and plain `cpu` to a model that compares it."""

    def __eq__(self, other: object) -> bool:
        return other in ("cpu", str(BACKEND))

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__


def load_torchbench_model(job: Job) -> Model:
    source = Path(job.target.location)
    package, group = source.parents[1].name, source.parent.name
    root = sandbox.enter(source.parents[2], package, Path(tempfile.mkdtemp(dir=job.scratch)))
    helper = Accommodations(root)
    recipe = recipe_for(source.name) or Recipe("")
    if recipe.cuda:
        helper.redirect_cuda()
    name = f"{package}.{group}.{source.name}"
    with helper.building():
        if recipe.prepare:
            recipe.prepare(helper, root / package / group / source.name)
        if recipe.build:
            module, inputs = recipe.build(helper)
        else:
            module, inputs = _from_suite(name, "eval", helper, recipe).get_module()
    model = as_model(module, inputs)
    model.variant = functools.partial(_in_training, name, helper, recipe, job.scope.dtype)
    helper.fill(module)
    module.eval()
    if helper.on_cuda:
        _redirect_during_forward(module)
    model = replace(model, built_on_device=True, needs_grad=recipe.needs_grad, detail=_DETAIL)
    if sum(tensor.nbytes for tensor in module.parameters()) > _GRAPH_BYTES:
        model.no_graph = f"its weights are over the limit of {_GRAPH_BYTES >> 30} GiB for that"
    if model.no_graph or not job.scope.whole_model:
        model.shortcuts = large_models.Repeats()
        helper.note("a heavy call that repeats with the same shapes reuses its first result")
    model.notes = tuple(filter(None, (recipe.note, *helper.notes)))
    model.approximate = helper.approximate
    with _scoring_detections(module):
        return make_revealing(model)


class _Called(Exception):
    """Carries a module and its arguments out of the suite's training step."""


def _in_training(
    name: str, helper: Accommodations, recipe: Recipe, dtype: str | None, model: Model, mode: Mode
) -> Model:
    if not mode.differentiates:
        return model
    if isinstance(model.shortcuts, large_models.Repeats) and not model.needs_grad:
        model = replace(model, shortcuts=large_models.Unsaved())
    if recipe.training_batch is None:
        return model
    module, args, kwargs = _training_call(name, helper, recipe)
    if next(model.module.parameters(), None) is None:
        # Quantizing has left it nothing to train.
        cast(module, dtype)
        model = replace(model, module=module)
    return replace(model, args=args, kwargs=kwargs)


def _training_call(name: str, helper: Accommodations, recipe: Recipe) -> tuple[Any, ...]:
    def stop(*call: Any) -> None:
        hook.remove()
        raise _Called(*call)

    try:
        with helper.building():
            built = _from_suite(name, "train", helper, recipe)
            hook = built.get_module()[0].register_forward_pre_hook(stop, with_kwargs=True)
            built.invoke()
    except _Called as call:
        return call.args
    except NotImplementedError as error:
        raise OpcovError(f"the suite does not train it: {error}") from None
    raise OpcovError("the suite's training step does not call it")


def _from_suite(name: str, test: str, helper: Accommodations, recipe: Recipe) -> Any:
    """Ask for the CPU, then for it under a name that models do not refuse, then for CUDA."""
    for device in () if helper.on_cuda else (_Cpu(BACKEND), str(BACKEND)):
        try:
            return _instantiate(name, test, device, helper, recipe)
        except (AssertionError, NotImplementedError, RuntimeError, ValueError) as error:
            if not _ABOUT_DEVICES.search(str(error)):
                raise
    helper.redirect_cuda()
    return _instantiate(name, test, "cuda", helper, recipe)


def _instantiate(name: str, test: str, device: str, helper: Accommodations, recipe: Recipe) -> Any:
    suite_model = importlib.import_module(name).Model
    usual = getattr(suite_model, f"DEFAULT_{test.upper()}_BSIZE", None) or 1
    batch = (test == "train" and recipe.training_batch) or BATCH
    is_cut = usual > batch and getattr(suite_model, "ALLOW_CUSTOMIZE_BSIZE", True)
    # On CUDA, the suite would otherwise cast some models to float16.
    options = [*recipe.options, *("--precision", "fp32") * _has_precision(suite_model, device)]
    extra = {"extra_args": options} if options else {}
    built = suite_model(test=test, device=device, batch_size=batch if is_cut else None, **extra)
    if is_cut:
        helper.note(f"a batch of {batch} in place of {usual}")
    return built


def _has_precision(suite_model: type, device: str) -> bool:
    return device == "cuda" and hasattr(suite_model, "DEFAULT_EVAL_CUDA_PRECISION")


def _redirect_during_forward(module: torch.nn.Module) -> None:
    """From inside the call, so that the recorder sees devices after they were redirected."""
    stack = contextlib.ExitStack()

    def enter(*_: Any) -> None:
        stack.enter_context(OnCpu())

    module.register_forward_pre_hook(enter)
    module.register_forward_hook(lambda *_: stack.close(), always_call=True)


def _scoring_detections(module: torch.nn.Module) -> contextlib.ExitStack:
    """An untrained detector finds nothing, which would leave its later stages without work."""

    def spread(layer: Any, args: Any, scores: torch.Tensor) -> torch.Tensor:
        factor = 0.8 / float(scores.std())
        for parameter in layer.parameters():
            parameter.mul_(factor)
        return scores * factor

    hooks = contextlib.ExitStack()
    for name, layer in module.named_modules():
        if name.endswith("cls_score") and isinstance(layer, torch.nn.Linear):
            hooks.enter_context(layer.register_forward_hook(spread))
    return hooks
