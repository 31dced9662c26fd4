"""Runs a layer in a worker thread."""

from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn


class ThreadWorker(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(8, 8)

    def forward(self, x):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(
                lambda: self.fc(x).detach() + torch.ones(8, device=x.device)
            ).result()


def build():
    torch.manual_seed(0)
    model = ThreadWorker().eval()
    return model, (torch.randn(4, 8),)
