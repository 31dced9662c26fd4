"""A transformers model's generation, as a module that can be recorded and run like any other."""

import re
from dataclasses import replace
from typing import Any

import torch

from opcov.errors import OpcovError
from opcov.records.modes import Mode
from opcov.tracers.loading.loaders import Model

_GREEDY_STEPS, _SAMPLED_STEPS = 3, 2
# Of a model type's heads, the first of these tells most.
_HEADS = (
    *("IMAGE_TEXT_TO_TEXT", "MULTIMODAL_LM", "SPEECH_SEQ_2_SEQ", "SEQ_TO_SEQ_CAUSAL_LM"),
    *("MASKED_LM", "CAUSAL_LM", "CTC", "OBJECT_DETECTION", "UNIVERSAL_SEGMENTATION"),
    *("SEMANTIC_SEGMENTATION", "DEPTH_ESTIMATION", "IMAGE_CLASSIFICATION"),
)
_GENERATIVE = re.compile("TEXT_TO_TEXT|MULTIMODAL_LM|SEQ_2_SEQ|CAUSAL_LM")


class Generation(torch.nn.Module):
    """The library's own loop with its cache, greedy and then sampled.

    A model whose generation config asks for beam search does that too.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, **inputs: Any) -> dict[str, torch.Tensor]:
        greedy = self._generate(inputs, _GREEDY_STEPS, do_sample=False)
        sampling = {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.9}
        sampled = self._generate(inputs, _SAMPLED_STEPS, **sampling)
        # Which token is drawn is the backend's own affair. The scores that it is drawn by are not.
        found = {
            "tokens": greedy["sequences"],
            "logits": torch.stack(greedy["logits"]),
            "odds": sampled["scores"][0].softmax(-1),
        }
        if (beams := self.model.generation_config.num_beams or 1) > 1:
            searched = self._generate(inputs, _GREEDY_STEPS, do_sample=False, num_beams=beams)
            found["beam scores"] = searched["sequences_scores"]
        return found

    def _generate(self, inputs: dict[str, Any], steps: int, **options: Any) -> Any:
        return self.model.generate(
            **inputs,
            **{"num_beams": 1} | options,
            max_new_tokens=steps,
            # An early end would leave the steps that read the cache out of the trace.
            min_new_tokens=steps,
            return_dict_in_generate=True,
            output_logits=True,
            output_scores=True,
        )


class StaticDecoding(torch.nn.Module):
    """What is compiled or exported of generation: the prompt and two steps on a static cache.

    The loop around them reads its tokens on the host, so nobody compiles that.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, **inputs: Any) -> torch.Tensor:
        from transformers import EncoderDecoderCache, StaticCache

        config, steps = self.model.config, _GREEDY_STEPS
        if config.is_encoder_decoder:
            encoded = self.model.get_encoder()(**inputs)
            rows, length = encoded[0].shape[:2]
            cache = EncoderDecoderCache(
                *(StaticCache(config=config, max_cache_len=n) for n in (steps, length))
            )
            given = {"encoder_outputs": encoded, "attention_mask": inputs.get("attention_mask")}
            tokens = encoded[0].new_zeros((rows, 1), dtype=torch.int64)
        else:
            mask = torch.nn.functional.pad(inputs["attention_mask"], (0, steps), value=1)
            cache = StaticCache(config=config, max_cache_len=mask.shape[1])
            positions, end = (mask.cumsum(-1) - 1).clamp(min=0), mask.shape[1] - steps
            given = inputs | {"attention_mask": mask, "position_ids": positions[:, :end]}
        found = []
        for step in range(steps):
            if config.is_encoder_decoder:
                given["decoder_input_ids"] = tokens
            elif step:
                at = positions[:, end + step - 1 : end + step]
                given = {"input_ids": tokens, "attention_mask": mask, "position_ids": at}
            found.append(self.model(**given, past_key_values=cache, use_cache=True).logits[:, -1])
            tokens = found[-1].argmax(-1, keepdim=True)
        return torch.stack(found)


def registries() -> dict[str, Any]:
    """For each head in transformers' auto classes, its class by model type."""
    from transformers.models.auto import modeling_auto

    every = (name for name in vars(modeling_auto) if name.endswith("_MAPPING_NAMES"))
    order = (*(f"MODEL_FOR_{head}_MAPPING_NAMES" for head in _HEADS), *every)
    return {name: getattr(modeling_auto, name, {}) for name in order if name.startswith("MODEL_")}


def head_of(model_type: str) -> tuple[str, bool]:
    """The class that stands for a model type, and whether it is made to generate."""
    for head, classes in registries().items():
        if found := classes.get(model_type):
            return found if isinstance(found, str) else found[0], bool(_GENERATIVE.search(head))
    return "", False


def can_generate(module: Any) -> bool:
    return bool(getattr(module, "can_generate", bool)())


def generating(model: Model) -> Model:
    """From a model with the inputs of one forward pass, whose padding is on the right."""
    module: Any = model.module
    inputs = {k: v for k, v in model.kwargs.items() if k not in ("decoder_input_ids", "use_cache")}
    if (
        "input_ids" in inputs
        and "attention_mask" in inputs
        and not module.config.is_encoder_decoder
    ):
        order = inputs["attention_mask"].argsort(dim=1, stable=True)
        inputs |= {
            name: value.gather(1, order)
            for name, value in inputs.items()
            if name.endswith(("input_ids", "token_type_ids")) or name == "attention_mask"
        }
    settings = module.generation_config
    settings.use_cache = True
    if module.config.is_encoder_decoder and settings.decoder_start_token_id is None:
        settings.decoder_start_token_id = settings.bos_token_id or 0
    return replace(model, module=Generation(module).eval(), kwargs=inputs, variant=_for_mode)


def _for_mode(model: Model, mode: Mode) -> Model:
    if mode.differentiates:
        raise OpcovError("generation does not train")
    if mode.compiles or mode.exports:
        return replace(model, module=StaticDecoding(model.module.model).eval())
    return model
