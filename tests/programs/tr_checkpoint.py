"""Gradient checkpointing."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


class TrCheckpoint(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(8, 8)

    def forward(self, x):
        return (
            checkpoint(lambda h: self.fc(h).tanh(), self.fc(x), use_reentrant=False).pow(2).mean()
        )


def build():
    torch.manual_seed(0)
    model = TrCheckpoint().eval()
    return model, (torch.randn(4, 8),)
