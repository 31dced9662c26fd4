"""Compare opcov's hazard counts with torch_xla's own counters, on small models.

    python benchmarks/hazard_counts.py

A plain script runs each model once, and reads how many transfers to the host and how many compiles
that took. `host_read` should be the first. `recompile` should be the second, give or take the
programs before and after the loop, and absent where there are under four.
"""

import json
import os
import subprocess
import tempfile
from pathlib import Path

import small_programs
from agreement import run_opcov

from opcov.runtime.environments import resolve_backend

_STOP = "\n    if x.sum() > 1e9:\n        break\nreturn x"
MODELS = {
    "convolutional": (
        "self.net = nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU())",
        "return self.net(x[None, None]).mean((2, 3))",
    ),
    "encoder": ("self.e = nn.TransformerEncoderLayer(8, 2, 16)", "return self.e(self.fc(x))"),
    "fixed_loop": ("", "for _ in range(6):\n    x = self.fc(x).tanh()\nreturn x"),
    "pyramid": ("", "return [self.fc(x[:n]).sum() for n in range(1, 5)]"),
    "item": ("", "return self.fc(x) * x.max().item()"),
    "branch": ("", "return self.fc(x) if x.sum() > 0 else self.fc(-x)"),
    "two_reads": ("", "return self.fc(x) * float(x.max()) + int(x.argmax())"),
    "tolist": ("", "return self.fc(x) * sum(x[0].tolist())"),
    "numpy": ("", "return self.fc(x) * float(x.cpu().numpy().std())"),
    "nonzero": ("", "return self.fc(x)[(x[:, 0] > 0).nonzero()[:, 0]] * 2"),
    "mask_index": ("", "return self.fc(x)[x > 0] * 2"),
    "masked_select": ("", "return self.fc(x).masked_select(x > 0) * 2"),
    "equal": ("", "return self.fc(x) * torch.equal(x, x.abs())"),
    "asserts": ("", "assert x.isfinite().all()\nreturn self.fc(x)"),
    "reads_a_size": ("", "return self.fc(x) * x.shape[0] * x.numel()"),
    "steady_decoder": ("", "for _ in range(8):\n    x = self.fc(x).tanh()" + _STOP),
    "growing_5": ("", "for _ in range(5):\n    x = torch.cat([x, self.fc(x[-1:])])" + _STOP),
    "growing_12": ("", "for _ in range(12):\n    x = torch.cat([x, self.fc(x[-1:])])" + _STOP),
    "moving_index": ("", "for i in range(7):\n    x = self.fc(x) + x[:, i : i + 1]" + _STOP),
    "growing_unread": ("", "for _ in range(6):\n    x = torch.cat([x, self.fc(x[-1:])])\nreturn x"),
    "copied_state": (
        "",
        "for _ in range(8):\n    x = self.fc(x).tanh()\n    x.cpu()\nreturn x + 1",
    ),
    "moving_scale": ("", "return x * sum((self.fc(x) * (i + 2.5)).sum().item() for i in range(8))"),
    "moving_column": ("", "return x * sum(x[:, i].abs().sum().item() for i in range(6))"),
    "written_buffer": (
        "",
        "x = x.clone()\nfor i in range(7):\n    x[:, i] = self.fc(x)[:, 0]" + _STOP,
    ),
}
_PLAIN = """
import json, runpy, sys, torch, torch_xla, torch_xla.debug.metrics as metrics
torch.backends.mha.set_fastpath_enabled(False)
module, (x,) = runpy.run_path(sys.argv[1])["build"]()
module, x = module.to(torch_xla.device()), x.to(torch_xla.device())
metrics.clear_all()
with torch.no_grad():
    result = module(x)
torch_xla.sync(wait=True)
names = "TransferFromDeviceTime", "CompileTime"
print(json.dumps([(metrics.metric_data(name) or [0])[0] for name in names]))
"""


def counters(file: str) -> list[int]:
    backend = resolve_backend("torch_xla")
    command, variables = [backend.python, "-c", _PLAIN, file], os.environ | backend.environment()
    return json.loads(subprocess.check_output(command, env=variables, stderr=subprocess.DEVNULL))


def main(folder: Path) -> None:
    files = [str(small_programs.write(*pair, folder)) for pair in MODELS.items()]
    rows, agreeing = run_opcov("torch_xla", "eager", files, folder), 0
    print(f"{'':16}host_read  transfers  recompile  compiles")
    for name, file, row in zip(MODELS, files, rows, strict=True):
        reads, steps = (
            sum(hazard["count"] for hazard in row["hazards"] if hazard["kind"] == kind)
            for kind in ("host_read", "recompile")
        )
        transfers, compiles = counters(file)
        agrees = reads == transfers and (abs(steps - compiles) <= 1 if steps else compiles < 4)
        agreeing += agrees
        numbers = f"{reads:9}{transfers:11}{steps:11}{compiles:10}"
        print(f"{name:16}{numbers}{'' if agrees else '  differs'}", flush=True)
    print(f"{agreeing} of {len(MODELS)} agree")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
