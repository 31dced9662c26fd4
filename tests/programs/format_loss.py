"""Formats a scalar tensor for a log."""

import torch
from torch import nn


class FormatLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(8, 8)

    def forward(self, x):
        h = self.fc(x)
        self.log = f"{h.mean():.4f}"
        return h


def build():
    torch.manual_seed(0)
    model = FormatLoss().eval()
    return model, (torch.randn(4, 8),)
