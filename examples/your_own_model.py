"""Check a model of your own:

    opcov check examples/your_own_model.py

A target file has a `build` function that returns the model and its inputs.
"""

import torch
from torch import nn


class Encoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(3, 8, 3, padding=1),
            nn.GELU(),
            nn.AvgPool2d(3, stride=2, ceil_mode=True),
            nn.AdaptiveMaxPool2d(1),
            nn.Flatten(),
        )
        self.head = nn.Linear(8, 4)

    def forward(self, images: torch.Tensor, temperature: float = 1.0) -> torch.Tensor:
        return torch.softmax(self.head(self.features(images)) / temperature, dim=-1)


def build() -> tuple[nn.Module, tuple[torch.Tensor], dict[str, float]]:
    return Encoder().eval(), (torch.randn(2, 3, 16, 16),), {"temperature": 0.7}
