"""Library models under one head, with the weights by which `planted_fault` finds its layers."""

import torch
from torch import nn

# As in `planted_fault`, which must not be imported where models are traced.
BRANCH, HEAD = (0.046875, -0.0234375), (-0.046875, 0.0234375)
_DEEP = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 24}
# A source and a name, the width of its features, and the layer that ends a branch in its middle.
MODELS = {
    "minilm": (
        "hub",
        "sentence-transformers/all-MiniLM-L6-v2",
        384,
        "encoder.layer.3.output.dense",
    ),
    "distilgpt2": ("hub", "distilbert/distilgpt2", 768, "h.3.mlp.c_proj"),
    "distilbert": (
        "hub",
        "distilbert/distilbert-base-uncased",
        768,
        "transformer.layer.3.ffn.lin2",
    ),
    "t5": ("hub", "google-t5/t5-small", 512, "encoder.block.3.layer.1.DenseReluDense.wo"),
    "resnet18": ("timm", "resnet18.a1_in1k", 512, "layer3.1.bn2"),
    "llama": ("config", "llama", 128, "layers.12.mlp.down_proj"),
    "roberta": ("config", "roberta", 128, "encoder.layer.12.output.dense"),
    "gpt_neox": ("config", "gpt_neox", 128, "layers.12.mlp.dense_4h_to_h"),
    "vit": ("timm", "vit_tiny_patch16_224", 192, "blocks.6.mlp.fc2"),
    "regnet": ("torchvision", "regnet_x_400mf", 400, "trunk_output.block3.block3-3.f.c.1"),
}


class Scorer(nn.Module):
    """Scores 100 classes, against a running mean of the features. It may return only a sample."""

    def __init__(self, body, width, samples):
        super().__init__()
        self.body, self.head, self.samples = body, nn.Linear(width, 100), samples
        self.register_buffer("usual", torch.zeros(width))

    def forward(self, x):
        features = self.body(x)
        if not isinstance(features, torch.Tensor):
            features = features[0].mean(1)
        scores = self.head(features - self.usual)
        self.usual.copy_(0.5 * features.mean(0))
        if not self.samples:
            return scores
        # The Gumbel trick, since torchax's multinomial draws alike for every row.
        noise = torch.rand(scores.shape, device=scores.device).clamp(min=1e-9)
        return (scores - (-noise.log()).log()).argmax(-1)


def _body(source, name):
    if source == "torchvision":
        import torchvision

        model = torchvision.models.get_model(name)
        model.fc = nn.Identity()
        # Random weights need statistics that fit them.
        for _ in range(30):
            model(torch.randn(4, 3, 64, 64))
        return model
    if source == "timm":
        import timm

        size = {"img_size": 64} if name.startswith("vit") else {}
        return timm.create_model(name, pretrained="." in name, num_classes=0, **size)
    import transformers

    if source == "config":
        sizes = {"vocab_size": 2000, "num_attention_heads": 4, "use_cache": False, **_DEEP}
        return transformers.AutoModel.from_config(transformers.AutoConfig.for_model(name, **sizes))
    kind = transformers.T5EncoderModel if "t5" in name else transformers.AutoModel
    model = kind.from_pretrained(name)
    model.config.use_cache = False
    return model


def build(model, dtype, samples):
    source, name, width, branch = MODELS[model]
    torch.manual_seed(0)
    with torch.no_grad():
        scorer = Scorer(_body(source, name), width, samples).eval()
        for layer, mark in ((scorer.body.get_submodule(branch), BRANCH), (scorer.head, HEAD)):
            layer.weight.view(-1)[:2] = torch.tensor(mark)
    is_text = source in ("hub", "config")
    x = torch.randint(1000, 2000, (2, 16)) if is_text else torch.randn(2, 3, 64, 64).to(dtype)
    return scorer.to(dtype), (x,)
