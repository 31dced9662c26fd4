"""The sets of versions that opcov is tested on. Environments and the manual both come from here."""

import sys
from dataclasses import dataclass


@dataclass(frozen=True)
class VersionSet:
    name: str
    python: str
    requirements: str
    use: str


_TABLE = (
    VersionSet(
        "torchax",
        "3.11",
        "torch==2.9.0 torchvision==0.24.0 torchax==0.0.13 jax==0.10.2 flax==0.12.8",
        "torchax as released, which fails on torch 2.13",
    ),
    VersionSet(
        "torchax-main",
        "3.12",
        "torch==2.13.0 torchvision==0.28.0 jax==0.12.2 flax==0.12.12",
        "A checkout of torchax's main branch (b2d44f0), which fails on torch 2.14",
    ),
    VersionSet(
        "torch_xla2",
        "3.11",
        "torch==2.5.1 torchvision==0.20.1 torch-xla2==0.0.1.dev202412041639 jax==0.4.35 "
        "jaxlib==0.4.35 numpy<2.2",
        "torchax under its older name",
    ),
    VersionSet(
        "torch_xla",
        "3.11",
        "torch==2.9.0 torchvision==0.24.0 torch_xla==2.9.0 numpy",
        "torch_xla",
    ),
    VersionSet(
        "onnx",
        "3.11",
        "torch==2.9.0 torchvision==0.24.0 onnxscript==0.7.2 onnx==1.24.0 onnxruntime==1.32.0",
        "torch.onnx and ONNX Runtime",
    ),
    VersionSet("newest", "3.12", "torch==2.16.0 numpy", "The newest torch, with `device:NAME`"),
)
VERSION_SETS = {row.name: row for row in _TABLE}


def as_markdown() -> str:
    rows = (f"| `{r.name}` | {r.python} | {r.requirements} | {r.use} |\n" for r in _TABLE)
    return "| Name | Python | Packages | For |\n|---|---|---|---|\n" + "".join(rows)


if __name__ == "__main__":
    print(VERSION_SETS[sys.argv[1]].requirements if sys.argv[1:] else as_markdown())
