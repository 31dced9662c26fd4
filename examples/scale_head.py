"""The tutorial's model. A target file's `build` returns a module and its inputs."""

import torch
from torch import nn


class ScaleHead(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.log_scale = nn.Linear(8, 4)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.log_scale(x).exp_()


def build() -> tuple[nn.Module, tuple[torch.Tensor]]:
    return ScaleHead(), (torch.randn(2, 8),)
