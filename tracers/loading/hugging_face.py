"""The transformers model that a name stands for, as far as opcov can build it and has room."""

import copy
import inspect
import os
import tempfile
from dataclasses import dataclass, replace
from typing import Any

import torch

from opcov.errors import OpcovError, one_line, suggestion
from opcov.records.modes import GENERATE
from opcov.tracers.cases.case_maker import Detail
from opcov.tracers.loading import generation
from opcov.tracers.loading.loaders import Model
from opcov.tracers.messages import NoSuchModel
from opcov.tracers.recording import large_models
from opcov.tracers.zoo.shrinking import shallower

_TOKENS = 16
# A check of the whole model holds about so many copies of its weights.
_COPIES = 5
# Drawing values for a whole weight would take more memory than all the rest.
_OF_A_LARGE_MODEL = Detail(tried_up_to=1 << 21)


@dataclass(frozen=True)
class Fit:
    # The bytes that a worker may use. With None, the model is built whole.
    memory: int | None = None
    own_dtype: bool = True


WHOLE = Fit()


def generating_head(transformers: Any, name: str, pretrained: bool) -> str:
    try:
        config = _config(transformers, name, pretrained)
    except OpcovError as error:
        raise NoSuchModel(str(error)) from None
    heads = config.architectures or [generation.head_of(config.model_type)[0]]
    if not generation.can_generate(getattr(transformers, heads[0], None)):
        raise NoSuchModel(f"hf:{name} does not generate. Leave out `.{GENERATE}`.")
    return heads[0]


def build(
    transformers: Any, name: str, pretrained: bool, fit: Fit, head: str | None = None
) -> Model:
    config, gaps = _config(transformers, name, pretrained), []
    # A cache object among the outputs would stop torch.export.
    config.use_cache = False
    head = head or (config.architectures or ["AutoModel"])[0]
    architecture = getattr(transformers, head, transformers.AutoModel)
    if not hasattr(transformers, head):
        gaps.append(f"its class {head}, which transformers lacks: the base model stood in for it")
    if quantization := getattr(config, "quantization_config", None):
        method = dict(quantization).get("quant_method", "bitsandbytes")
        gaps += [f"its {method} quantization: dense weights stood in"] * (not pretrained)
    dtype = (fit.own_dtype and config.dtype) or torch.float32

    def untrained(each: Any) -> torch.nn.Module:
        make = getattr(architecture, "_from_config", None) or architecture.from_config
        return make(copy.deepcopy(each), dtype=dtype)

    def fits(each: Any) -> bool:
        with torch.device("meta"):
            return _COPIES * sum(t.nbytes for t in untrained(each).parameters()) <= (
                fit.memory or 0
            )

    chosen, is_whole = config, fit.memory is None or fits(config)
    for depth in () if is_whole else (2, 1):
        if is_whole := fits(chosen := _with_fewer_layers(transformers, config, depth)):
            break
    if pretrained:
        # The layers that are kept need not be the checkpoint's first.
        options = {"dtype": dtype, "ignore_mismatched_sizes": chosen is not config}
        module = architecture.from_pretrained(name, config=chosen, **options)
    elif is_whole:
        module = untrained(chosen)
    else:
        files = large_models.RandomFiles(tempfile.gettempdir())

        def mapped(like: torch.Tensor, spread: float) -> torch.Tensor:
            return files.tensor(like.shape, like.dtype, spread)

        with large_models.Unfilled(mapped):
            module = untrained(chosen)
        large_models.fill(module, mapped)
    notes = [f"in its own dtype, {str(dtype).removeprefix('torch.')}"] * (dtype != torch.float32)
    notes += [_layers_note(config, chosen)] * (chosen is not config)
    model = Model(module, (), transformers_inputs(module), tuple(notes), gaps=tuple(gaps))
    too_large = "even so its weights are too large to run it whole; raise --memory"
    if is_whole:
        return model
    return replace(
        model, no_graph=too_large, shortcuts=large_models.Repeats(), detail=_OF_A_LARGE_MODEL
    )


def _with_fewer_layers(transformers: Any, config: Any, depth: int) -> Any:
    """The first of each kind that the config tells apart, or else the first `depth`."""
    smaller = copy.deepcopy(config)
    for name, value in shallower(vars(config), depth).items():
        setattr(smaller, name, value)
    for name, part in vars(config).items():
        if isinstance(part, transformers.PretrainedConfig):
            setattr(smaller, name, _with_fewer_layers(transformers, part, depth))
    return smaller


def _layers_note(whole: Any, chosen: Any) -> str:
    every, kept = (getattr(c.get_text_config(), "num_hidden_layers", 0) for c in (whole, chosen))
    layers = f"{kept} of its {every} layers" if kept < every else "fewer layers"
    return (
        f"too large for the memory, so checked at its real widths with {layers}, one of each kind"
    )


def _config(transformers: Any, name: str, pretrained: bool) -> Any:
    is_folder = os.path.isfile(os.path.join(name, transformers.CONFIG_NAME))
    if name in transformers.CONFIG_MAPPING and not (pretrained or is_folder):
        return transformers.AutoConfig.for_model(name)
    try:
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        if "trust_remote_code" in str(error):
            raise OpcovError(
                f"hf:{name} is built by code that comes with it, which opcov does not run. "
                "Write a file whose build() returns the model and its inputs."
            ) from None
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
