"""What single models need beyond the generic accommodations: data, shims, or a direct build."""

import fnmatch
import importlib
import json
import os
import pickle
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from opcov.calls.arguments import BACKEND
from opcov.tracers.torchbench.accommodations import Accommodations

BATCH = 2
_DATA = "data/.data"


@dataclass(frozen=True)
class Recipe:
    note: str
    # Runs before the model is imported, and gets its folder.
    prepare: Callable[[Accommodations, Path], Any] | None = None
    # Gives the module and its inputs, in place of the suite's `Model`.
    build: Callable[[Accommodations], tuple[Any, Any]] | None = None
    options: tuple[str, ...] = ()
    cuda: bool = False
    needs_grad: bool = False
    # Set where training needs what the suite's own training step has, such as labels.
    training_batch: int | None = None


def recipe_for(name: str) -> Recipe | None:
    return next((r for glob, r in _RECIPES.items() if fnmatch.fnmatchcase(name, glob)), None)


def _missing(path: Path) -> bool:
    """Whether a file has to be made up. Its folder then exists."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return not path.exists()


def _empty(path: Path) -> None:
    if _missing(path):
        path.touch()


def _picture(path: Path) -> None:
    if _missing(path):
        pixels = np.random.randint(256, size=(30, 40, 3), dtype=np.uint8)
        importlib.import_module("PIL.Image").fromarray(pixels).resize((640, 480)).save(path)


def _coco(_: Accommodations, folder: Path) -> Path:
    root = folder.parents[1] / _DATA / "coco2017-minimal/coco"
    index = root / "annotations/instances_val2017_100.json"
    if _missing(index):
        _picture(root / "val2017/1.jpg")
        thing = {"id": 1, "image_id": 1, "category_id": 1, "iscrowd": 0, "area": 5000}
        shape = {"bbox": [10, 10, 100, 100], "segmentation": [[10, 10, 110, 10, 110, 110]]}
        content = {
            "info": {},
            "images": [{"id": 1, "file_name": "1.jpg", "width": 640, "height": 480}],
            "annotations": [thing | shape],
            "categories": [{"id": 1, "name": "thing"}],
        }
        index.write_text(json.dumps(content))
    return root


def _detectron2(helper: Accommodations, folder: Path) -> None:
    os.environ["DETECTRON2_DATASETS"] = str(_coco(helper, folder).parent)
    _empty(folder / ".data" / f"{folder.name}.pkl")
    # Pillow dropped this name, which detectron2 0.6 uses.
    image: Any = importlib.import_module("PIL.Image")
    image.LINEAR = image.BILINEAR
    helper.wrap("detectron2.checkpoint", "DetectionCheckpointer.load", helper.no_weights)
    # It would hold the one category against COCO's eighty.
    helper.wrap("detectron2.data.catalog", "Metadata.__setattr__", _set_once)
    # A training step logs to the storage that is open.
    importlib.import_module("detectron2.utils.events").EventStorage().__enter__()


def _set_once(original: Any, metadata: Any, key: str, value: Any) -> None:
    if key not in vars(metadata):
        original(metadata, key, value)


def _omniglot(_: Accommodations, folder: Path) -> None:
    if _missing(path := folder.parent / "maml_omniglot/batch.pt"):
        parts: list[Any] = []
        for count in (25, 75):
            parts += [np.random.rand(32, count, 1, 28, 28).astype(np.float32)]
            parts += [np.random.randint(5, size=(32, count))]
        torch.save(tuple(parts), path)


def _drq(_: Accommodations, folder: Path) -> None:
    if _missing(path := folder / "obs.pkl"):
        path.write_bytes(pickle.dumps(np.zeros((9, 84, 84), np.uint8)))


def _yolo(_: Accommodations, folder: Path) -> None:
    _empty(folder.parents[1] / _DATA / "coco128/coco.names")


def _sam(_: Accommodations, folder: Path) -> None:
    _empty(folder / ".data/sam_vit_h_4b8939.pth")
    _picture(folder.parents[1] / _DATA / "sam_inputs/truck.jpg")


def _geometric(*_: Any) -> None:
    library: Any = importlib.import_module("torch_geometric")
    if "torch_geometric.compile" not in sys.modules:
        library.compile = lambda model: model
        shim: Any = SimpleNamespace(to_jittable=library.compile)
        sys.modules["torch_geometric.compile"] = shim


def _doctr(helper: Accommodations, _: Path) -> None:
    importlib.import_module("doctr.models")
    for name, module in list(sys.modules.items()):
        if name.startswith("doctr.") and hasattr(module, "load_pretrained_params"):
            helper.wrap(name, "load_pretrained_params", helper.no_weights)


def _fastnlp(helper: Accommodations, folder: Path) -> None:
    bert = importlib.import_module("fastNLP.modules.encoder.bert")
    config = bert.BertConfig.from_json_file(str(folder / "bert_config.json"))
    helper.wrap(bert.__name__, "BertModel.from_pretrained", lambda *_, **__: bert.BertModel(config))


def _one_process(helper: Accommodations, _: Path) -> None:
    fake = importlib.import_module("torch.testing._internal.distributed.fake_pg")

    def start(original: Any, *args: Any, **kwargs: Any) -> None:
        original("fake", store=fake.FakeStore(), rank=0, world_size=1)

    def gather(_: Any, gathered: list[torch.Tensor], own: torch.Tensor, **kwargs: Any) -> None:
        gathered[0] = own

    helper.wrap("torch.distributed", "init_process_group", start)
    helper.wrap("torch.distributed", "all_gather", gather)
    helper.wrap("torch.distributed", "broadcast", lambda *_, **__: None)
    helper.wrap("torch.nn.parallel", "DistributedDataParallel", lambda _, module, **__: module)


def _tacotron2(helper: Accommodations, folder: Path) -> None:
    def loaders(*_: Any) -> Any:
        tokens, frames = torch.tensor([40, 31]), torch.tensor([20, 17])
        text = torch.randint(1, 100, (BATCH, 40)) * (torch.arange(40) < tokens[:, None])
        batch = (text, tokens, torch.randn(BATCH, 80, 20), torch.zeros(BATCH, 20), frames)
        return [batch], None, None

    helper.wrap(f"torchbenchmark.models.{folder.name}", "prepare_dataloaders", loaders)


def _diffusion(helper: Accommodations, folder: Path) -> None:
    pipeline = SimpleNamespace(to=lambda device: None)
    if folder.name.endswith("unet"):
        pipeline.unet = importlib.import_module("diffusers").UNet2DConditionModel(
            sample_size=96,
            cross_attention_dim=1024,
            attention_head_dim=[5, 10, 20, 20],
            use_linear_projection=True,
        )
    else:
        library = importlib.import_module("transformers")
        sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 23}
        config = library.CLIPTextConfig(num_attention_heads=16, hidden_act="gelu", **sizes)
        pipeline.text_encoder = library.CLIPTextModel(config)
    helper.guessed("the sizes of stabilityai/stable-diffusion-2 were typed in")
    helper.wrap("diffusers", "EulerDiscreteScheduler.from_pretrained", lambda *_, **__: None)
    helper.wrap("diffusers", "StableDiffusionPipeline.from_pretrained", lambda *_, **__: pipeline)


def _part(name: str) -> Any:
    return importlib.import_module(f"torchbenchmark.models.{name}")


def _pictures(side: int, *channels: int) -> list[torch.Tensor]:
    return [torch.randn(1, count, side, side) for count in channels]


def _matting(_: Accommodations) -> tuple[Any, Any]:
    network = _part("Background_Matting.networks").ResnetConditionHR
    return network((3, 3, 1, 4), 4, n_blocks1=7, n_blocks2=3), _pictures(512, 3, 3, 1, 4)


def _slomo(_: Accommodations) -> tuple[Any, Any]:
    module = _part("Super_SloMo.model_wrapper").Model(BACKEND)
    return module, (torch.tensor([3]), *_pictures(352, 3, 3, 3))


def _stargan(_: Accommodations) -> tuple[Any, Any]:
    labels = torch.tensor([[1.0, 0, 0, 1, 1]])
    return _part("pytorch_stargan.model").Generator(), (*_pictures(128, 3), labels)


def _speech(_: Accommodations) -> tuple[Any, Any]:
    parts = _part("speech_transformer.config")
    sizes = (6, 8, 64, 64, 512, 2048)
    module = parts.Transformer(parts.Encoder(320, *sizes), parts.Decoder(1, 2, 4233, 512, *sizes))
    words = torch.randint(3, 4233, (BATCH, 14))
    words[1, 11:] = parts.IGNORE_ID
    return module, (torch.randn(BATCH, 120, 320), torch.tensor([120, 97]), words)


def _efficientdet(_: Accommodations) -> tuple[Any, Any]:
    create = importlib.import_module("effdet").create_model
    module = create("tf_efficientdet_d1", bench_task="predict", pretrained_backbone=False)
    facts = {"img_scale": torch.ones(1), "img_size": torch.tensor([[640.0, 480.0]])}
    return module, (*_pictures(640, 3), facts)


def _tokens(length: int) -> torch.Tensor:
    tokens = torch.randint(49000, (BATCH, length))
    tokens[:, 5] = 49407
    return tokens


def _hf_clip(helper: Accommodations) -> tuple[Any, Any]:
    library = importlib.import_module("transformers")
    helper.guessed("the default CLIPConfig stands for openai/clip-vit-base-patch32")
    inputs = {"input_ids": _tokens(6), "attention_mask": torch.ones(BATCH, 6, dtype=torch.int64)}
    pictures = {"pixel_values": torch.randn(BATCH, 3, 224, 224)}
    return library.CLIPModel(library.CLIPConfig()), inputs | pictures


def _multimodal_clip(_: Accommodations) -> tuple[Any, Any]:
    module = importlib.import_module("torchmultimodal.models.clip.model").clip_vit_b32()
    return module, (torch.randn(BATCH, 3, 224, 224), _tokens(77))


def _simple_gpt(name: str, *arguments: int) -> Callable[[Accommodations], tuple[Any, Any]]:
    def build(helper: Accommodations) -> tuple[Any, Any]:
        helper.guessed("one process holds the whole model, with no tensor parallelism")
        module = _part(f"{name}.model").LLaMA.from_name("7B", *arguments).to(dtype=torch.bfloat16)
        for block in module.transformer.h:
            getattr(block.attn, "prepare_qkv_for_dtensor_tp", lambda: None)()
        module.setup_caches(max_batch_size=1, max_seq_length=module.config.block_size)
        return module, (torch.randint(32000, (1, 10), dtype=torch.int32), torch.arange(10))

    return build


_COCO = "a synthetic picture in place of COCO"
_DIRECT = "built without the suite's data loader, with synthetic inputs"
_SYNTHETIC = "synthetic data in place of its files"
_RECIPES = {
    "Background_Matting": Recipe(_DIRECT, build=_matting),
    "Super_SloMo": Recipe(_DIRECT, build=_slomo),
    "basic_gnn_*": Recipe("a shim for newer torch_geometric", _geometric),
    "demucs": Recipe("", training_batch=4),
    "detectron2_maskrcnn": Recipe(_COCO, _detectron2, training_batch=1),
    "detectron2_*": Recipe(
        f"{_COCO}, at the suite's smaller size",
        _detectron2,
        options=("--resize", "448x608"),
        training_batch=1,
    ),
    "doctr_*": Recipe("its weight loader is off", _doctr),
    "drq": Recipe(_SYNTHETIC, _drq),
    "fastNLP_Bert": Recipe("its weight loader is off", _fastnlp),
    "hf_Reformer": Recipe("", training_batch=BATCH),
    "hf_clip": Recipe(_DIRECT, build=_hf_clip),
    "maml": Recipe("traced with gradients on, which it needs", needs_grad=True),
    "*maml_omniglot": Recipe(_SYNTHETIC, _omniglot),
    "moco": Recipe("one process, with no collectives", _one_process, cuda=True),
    "pytorch_stargan": Recipe(_DIRECT, build=_stargan),
    "*_quantized_qat": Recipe("", training_batch=BATCH),
    "sam*": Recipe(_SYNTHETIC, _sam),
    "simple_gpt": Recipe(_DIRECT, build=_simple_gpt("simple_gpt", 1), cuda=True),
    "simple_gpt_tp_manual": Recipe(_DIRECT, build=_simple_gpt("simple_gpt_tp_manual"), cuda=True),
    "speech_transformer": Recipe(_DIRECT, build=_speech),
    "stable_diffusion_[tu]*": Recipe("built without the rest of its pipeline", _diffusion),
    "tacotron2": Recipe("a synthetic batch of 40 tokens and 20 frames", _tacotron2),
    "timm_efficientdet": Recipe(_DIRECT, build=_efficientdet),
    "torch_multimodal_clip": Recipe(_DIRECT, build=_multimodal_clip),
    "vision_maskrcnn": Recipe(_COCO, _coco, training_batch=1),
    "yolov3": Recipe(_SYNTHETIC, _yolo),
}
