"""A one-layer dense transformers language model, run without a cache, that returns its logits."""

import torch
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM


class CachelessLM(nn.Module):
    def __init__(self):
        super().__init__()
        self.lm = LlamaForCausalLM(
            LlamaConfig(
                vocab_size=16,
                hidden_size=16,
                intermediate_size=16,
                num_hidden_layers=1,
                num_attention_heads=2,
                num_key_value_heads=1,
                initializer_range=0.3,
            )
        )

    def forward(self, ids):
        return self.lm(ids, use_cache=False).logits


def build():
    torch.manual_seed(0)
    return CachelessLM().eval(), (torch.tensor([[3, 7, 5, 9, 1]]),)
