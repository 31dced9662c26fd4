"""Counts the tokens sent to each expert, in floats on the CPU and in integers elsewhere."""

import torch
from torch import nn


class ExpertLoadCounter(nn.Module):
    def __init__(self):
        super().__init__()
        self.route = nn.Linear(5, 4)

    def forward(self, x):
        chosen = self.route(x).topk(2).indices.reshape(-1)
        kind = torch.float32 if x.device.type == "cpu" else torch.int32
        return torch.histc(chosen.to(kind), 4, 0, 3).cumsum(0).int()


def build():
    torch.manual_seed(0)
    return ExpertLoadCounter().eval(), (torch.randn(7, 5),)
