"""Deep-copies an activation."""

import copy

import torch
from torch import nn


class DeepcopyState(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(8, 8)

    def forward(self, x):
        h = self.fc(x)
        k = copy.deepcopy({"h": h})
        return k["h"] + h


def build():
    torch.manual_seed(0)
    model = DeepcopyState().eval()
    return model, (torch.randn(4, 8),)
