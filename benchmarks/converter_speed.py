"""Checking the starter set on `onnx` from an empty cache, against converting each model once.

python benchmarks/converter_speed.py FOLDER

The plain side is one process. It builds each model, exports it, converts it and runs it once, and
goes on to the next at the first error.
"""

import subprocess
import sys
from pathlib import Path

from measuring import measured, opcov

_PLAIN = """
import torch, starter_models
from torch.utils._pytree import tree_leaves

for name in sorted(vars(starter_models)):
    build = getattr(starter_models, name)
    if getattr(build, "__module__", "") == "starter_models" and name[0] != "_":
        module, args, kwargs = build()
        try:
            with torch.no_grad():
                program = torch.export.export(module, args, kwargs, strict=False)
                converted = torch.onnx.export(program, dynamo=True, verbose=False)
            converted(*filter(torch.is_tensor, tree_leaves((args, kwargs))))
            print(name, "runs")
        except Exception as error:
            print(name, "raises", type(error).__name__)
"""


def main(folder: Path) -> None:
    scripts = Path(__file__).parent.parent / "scripts"
    with measured() as plain:
        subprocess.run([sys.executable, "-c", _PLAIN], cwd=scripts, check=True)
    with measured() as checked:
        options = ("--backend", "onnx", "--out", folder / "out")
        print(opcov("check", "starter:*", *options, OPCOV_CACHE_DIR=folder / "cache").stdout)
    print(f"plain: {plain}\nopcov: {checked}\nratio: {checked.seconds / plain.seconds:.2f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
