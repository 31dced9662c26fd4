"""Gradient reversal."""

import torch
from torch import nn


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, g):
        return -g


class TrFunction(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(8, 8)

    def forward(self, x):
        return Reverse.apply(self.fc(x)).pow(2).mean()


def build():
    torch.manual_seed(0)
    model = TrFunction().eval()
    return model, (torch.randn(4, 8),)
