"""The starter set's architectures, built from their libraries with random weights.

Each public function is a target for `opcov trace`, and its docstring is the trace's description.
"""

import diffusers
import torch
import torchaudio
import transformers

from opcov.tracers.loading.hugging_face import transformers_inputs
from opcov.tracers.loading.libraries import library_model
from opcov.tracers.loading.loaders import Model
from opcov.tracers.loading.weights import make_revealing

Built = tuple[torch.nn.Module, tuple[object, ...], dict[str, object]]


def _built(model: Model) -> Built:
    return model.module, model.args, model.kwargs


def _named(library: str, name: str) -> Built:
    return _built(library_model(library, name))


def _text_model(module: torch.nn.Module) -> Built:
    return _built(make_revealing(Model(module.eval(), (), transformers_inputs(module))))


def resnet18() -> Built:
    """torchvision's ResNet-18 on one 224x224 image"""
    return _named("torchvision", "resnet18")


def mobilenet_v3() -> Built:
    """torchvision's MobileNetV3-Small on one 224x224 image"""
    return _named("torchvision", "mobilenet_v3_small")


def vit() -> Built:
    """timm's ViT-Small/16 on one 224x224 image"""
    return _named("timm", "vit_small_patch16_224")


def bert() -> Built:
    """BERT-base from transformers, on a padded batch"""
    return _named("hf", "bert")


def gpt2() -> Built:
    """GPT-2 small from transformers, on a padded batch"""
    return _text_model(transformers.GPT2LMHeadModel(transformers.GPT2Config(use_cache=False)))


def llama() -> Built:
    """a reduced Llama (4 layers of width 512, grouped-query attention), on a padded batch"""
    config = transformers.LlamaConfig(
        hidden_size=512,
        intermediate_size=1376,
        num_hidden_layers=4,
        num_attention_heads=8,
        num_key_value_heads=2,
        use_cache=False,
    )
    return _text_model(transformers.LlamaForCausalLM(config))


def t5() -> Built:
    """T5-small from transformers, on a padded batch"""
    config = transformers.T5Config(use_cache=False)
    return _text_model(transformers.T5ForConditionalGeneration(config))


def diffusion_unet() -> Built:
    """a reduced UNet2DConditionModel from diffusers (2 levels, 32x32 latents)"""
    module = diffusers.UNet2DConditionModel(
        block_out_channels=(64, 128),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        cross_attention_dim=96,
    )
    args = (torch.randn(1, 4, 32, 32), torch.tensor([500]), torch.randn(1, 12, 96))
    return _built(make_revealing(Model(module.eval(), args, {"return_dict": False})))


def faster_rcnn() -> Built:
    """torchvision's Faster R-CNN with a MobileNetV3 FPN, on one 320x320 image"""
    module, args, kwargs = _named("torchvision", "fasterrcnn_mobilenet_v3_large_320_fpn")
    # Untrained scores lie under the usual threshold, which would leave no box to process.
    module.roi_heads.score_thresh = 0.0125
    return module, args, kwargs


def tacotron2() -> Built:
    """torchaudio's Tacotron 2, teacher-forced for 6 frames on a padded batch"""
    tokens, frames = torch.randint(148, (2, 14)), torch.randn(2, 80, 6)
    args = (tokens, torch.tensor([14, 9]), frames, torch.tensor([6, 4]))
    return _built(make_revealing(Model(torchaudio.models.Tacotron2().eval(), args)))
