"""A model that reaches each piece of torchax that `edits.py` changes."""

import torch
import torch.nn.functional as F


class Assorted(torch.nn.Module):
    def forward(self, x: torch.Tensor, counts: torch.Tensor) -> list[torch.Tensor]:
        functions = (
            torch.tanh,
            torch.sin,
            torch.cos,
            torch.sinh,
            torch.cosh,
            torch.atan,
            torch.exp,
        )
        return [
            *(function(x) for function in (*functions, F.gelu, F.softplus, F.hardswish)),
            *(x.cumsum(1), x.logcumsumexp(-1), x.amax(1), x.sum(0), x.flatten(), counts.sqrt()),
            *(
                F.linear(x, x),
                F.pad(x, (1, 1)),
                F.avg_pool2d(x[None], 2),
                F.dropout(x),
                (x * x).exp_(),
                (x + 1).add_(x),
            ),
        ]


def build() -> tuple[torch.nn.Module, tuple[torch.Tensor, ...]]:
    return Assorted(), (torch.randn(4, 6), torch.arange(5))
