"""Import a workaround.py, run model files on torchax, and print those that match the CPU."""

import runpy
import sys
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves

runpy.run_path(sys.argv[1])
env = sys.modules["torchax"].default_env()


def results(build, device):
    module, args = build()
    outputs = module.to(device)(*(tensor.to(device) for tensor in args))
    return [tensor.to("cpu") for tensor in (*tree_leaves(outputs), *module.buffers())]


for file in sys.argv[2:]:
    build = runpy.run_path(file)["build"]
    with torch.no_grad():
        expected = results(build, "cpu")
        model = build()
        try:
            with env:
                observed = results(lambda model=model: model, "jax")
            observed = [t.long() if t.dtype == torch.int32 else t for t in observed]
            expected = [t.long() if t.dtype == torch.int32 else t for t in expected]
            torch.testing.assert_close(observed, expected, rtol=1e-4, atol=1e-4)
        except Exception as error:
            print(f"{Path(file).stem}: {error}", file=sys.stderr)
        else:
            print(Path(file).stem)
