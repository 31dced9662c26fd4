"""Packs sequences for an LSTM, on a batch that happens to have no padding."""

import torch
from torch import nn
from torch.nn.utils import rnn


class PackedFullBatch(nn.Module):
    def __init__(self):
        super().__init__()
        self.reader = nn.LSTM(3, 4, batch_first=True, bidirectional=True)

    def forward(self, x, real):
        packed = rnn.pack_padded_sequence(
            x, real.sum(1).cpu(), batch_first=True, enforce_sorted=False
        )
        return rnn.pad_packed_sequence(self.reader(packed)[0], batch_first=True)[0]


def build():
    torch.manual_seed(0)
    real = torch.ones(3, 4, dtype=torch.long)
    return PackedFullBatch().eval(), (torch.randn(3, 4, 3), real)
