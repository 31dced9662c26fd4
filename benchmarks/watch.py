"""The time from saving a broken lowering to its first failure under `opcov gate --watch`.

    python benchmarks/watch.py

Each lowering is broken, and then broken in another way, as by someone who is working on it.
"""

import importlib.util
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

RESULTS = ("jnp.hypot(input, other)", "jax.nn.silu(x)", "jnp.log10(x)", "jnp.triu(m, k)")


def main(folder: Path) -> None:
    installed = Path(importlib.util.find_spec("torchax").origin).parent
    shutil.copytree(installed, folder / "torchax", ignore=shutil.ignore_patterns("__pycache__"))
    git = ["git", "-c", "user.name=benchmark", "-c", "user.email="]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Copy"]):
        subprocess.run([*git, *arguments], cwd=folder, check=True, capture_output=True)
    file = folder / "torchax/ops/jaten.py"
    original, command = file.read_text(), [sys.executable, "-m", "opcov", "gate", "--watch"]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    seconds: dict[str, list[float]] = {"a new edit": [], "the next edit": []}
    with subprocess.Popen(command, cwd=folder, **streams) as process:
        try:
            next(line for line in process.stdout if line.startswith("Watching"))
            for result in RESULTS:
                for factor, times in enumerate(seconds.values(), start=2):
                    file.write_text(
                        original.replace(f"return {result}", f"return {factor} * {result}")
                    )
                    start = time.perf_counter()
                    next(e for e in process.stdout if e.startswith(("First failure", "The gate")))
                    times.append(time.perf_counter() - start)
                    # It takes a moment to read that.
                    time.sleep(2)
        finally:
            process.terminate()
    for name, times in seconds.items():
        print(f"{name}: {statistics.median(times):.1f} s ({min(times):.1f} to {max(times):.1f})")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
