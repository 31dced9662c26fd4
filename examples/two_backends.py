"""Compare two backends call by call:

    opcov env create torch_xla
    python examples/two_backends.py

On the command line, the same is `opcov check MODEL --backend torchax --backend torch_xla`.
"""

import torch
import torch.nn.functional as F
from torch import nn

import opcov


class Resampler(nn.Module):
    def forward(self, images: torch.Tensor) -> torch.Tensor:
        larger = F.interpolate(images, scale_factor=1.5, mode="bilinear")
        return F.adaptive_avg_pool2d(larger, 3).mul(0.5).exp_()


run = opcov.check(
    Resampler(), (torch.randn(1, 2, 5, 5),), backend=["torchax", "torch_xla"], mode="eager"
)
print(run.cases.pivot(index="op", columns="backend", values="verdict"))
