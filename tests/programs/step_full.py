"""A whole fine-tuning step in forward."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class StepFull(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(8, 8)

    def forward(self, x):
        opt = torch.optim.AdamW(self.parameters(), lr=0.01)
        with torch.enable_grad():
            for (b,) in DataLoader(TensorDataset(x), batch_size=2):
                self.fc(b).pow(2).mean().backward()
                nn.utils.clip_grad_norm_(self.parameters(), 0.1)
                opt.step()
                opt.zero_grad()
        return self.fc.weight.detach().clone()


def build():
    torch.manual_seed(0)
    model = StepFull().eval()
    return model, (torch.randn(4, 8),)
