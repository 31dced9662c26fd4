"""Check a model from Python, and read the results as DataFrames:

python examples/python_api.py
"""

import torch
from torch import nn

import opcov

model = nn.Sequential(nn.ConvTranspose2d(4, 4, 2, stride=2, groups=2), nn.ReLU()).eval()
run = opcov.check(model, (torch.randn(1, 4, 5, 5),), backend="torchax", name="upsampler")

print(run.models[["model", "mode", "status", "whole_model"]], end="\n\n")
for blocker in run.ops.query("mode == 'eager'").itertuples():
    print(f"{blocker.op} is {blocker.verdict} at {blocker.source}: {blocker.detail}")
