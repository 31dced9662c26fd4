"""opcov beside today's way, on the same cores, as the median of some runs.

    python benchmarks/speed.py FOLDER [--backend NAME]... [--runs 3]

Today's way is a process for each model, which builds it, runs it on the CPU and on the backend, and
compares. A cold check has an empty cache, and includes tracing, live runs and guides. FOLDER
keeps each finished round, so that the benchmark can be stopped and resumed.
"""

import argparse
import statistics
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import partial
from pathlib import Path

from agreement import BACKENDS, kept, run_live
from measuring import Cost, measured, opcov

from opcov.runtime.environments import BackendSpec, resolve_backend
from opcov.runtime.resources import Resources

MODELS = (
    *("torchvision:resnet18", "torchvision:mobilenet_v3_small", "torchvision:squeezenet1_1"),
    *("torchvision:shufflenet_v2_x0_5", "torchvision:efficientnet_b0"),
    *("torchvision:regnet_y_400mf", "timm:deit_tiny_distilled_patch16_224", "timm:mobilevit_xxs"),
    *("timm:poolformer_s12", "hf:distilbert", "hf:electra", "hf:t5", "hf:t5.generate"),
)
MODEL_FILE = """
import torch, torchvision

def build():
    torch.manual_seed(0)
    model = torchvision.models.mobilenet_v3_small().eval()
    model.classifier[1] = torch.nn.{layer}()
    return model, (torch.randn(1, 3, 224, 224),)
"""
SCRIPTS, EXPORTING, DEFAULT = "Eager scripts", "Export scripts", "Cold, default modes"
FILE, EDITED = "A model file, cold", "It again, one layer edited"
# What a row is a share of, if not of the eager scripts.
BASES = {DEFAULT: (SCRIPTS, EXPORTING), FILE: (FILE,), EDITED: (FILE,)}


def one_round(backend: BackendSpec, traces: Path) -> Iterator[tuple[str, Cost]]:
    for row, mode in ((SCRIPTS, "eager"), (EXPORTING, "export")):
        with measured() as today, ThreadPoolExecutor(Resources().worker_count()) as pool:
            # The largest first, as opcov takes them, so that no core is left alone at the end.
            script = partial(run_live, backend, mode, "float32")
            list(pool.map(script, ([model] for model in reversed(MODELS))))
        yield row, today
    with tempfile.TemporaryDirectory() as name:
        folder, file = Path(name), Path(name, "model.py")

        def check(cache: str, mode: str, *targets: object) -> Cost:
            options = ("--backend", backend.text, "--mode", mode, "--out", folder / "out")
            with measured() as cost:
                opcov("check", *targets, *options, OPCOV_CACHE_DIR=folder / cache)
            return cost

        yield "Cold, eager", check("live", "eager", *MODELS)
        yield "The same models again", check("live", "eager", *MODELS)
        yield DEFAULT, check("default", "eager,export", *MODELS)
        yield "Cold, eager, from stored traces", check("stored", "eager", traces)
        for row, layer in ((FILE, "Hardswish"), (EDITED, "GELU")):
            file.write_text(MODEL_FILE.format(layer=layer))
            yield row, check("file", "eager", file)


def kept_round(backend: BackendSpec, folder: Path, number: int) -> dict[str, Cost]:
    def measure() -> list[tuple[str, dict]]:
        return [(row, asdict(cost)) for row, cost in one_round(backend, folder / "traces")]

    rows = kept(folder / f"{backend.name}-{number}.json", measure)
    return {row: Cost(**fields) for row, fields in rows}


def report(name: str, rounds: list[dict[str, Cost]]) -> None:
    print(f"{name}, the median of {len(rounds)}")
    for row in rounds[0]:
        bases = BASES.get(row, (SCRIPTS,))
        ratios = [each[row].seconds / sum(each[b].seconds for b in bases) for each in rounds]
        cost = Cost(
            statistics.median(each[row].seconds for each in rounds),
            max(each[row].peak_gib for each in rounds),
        )
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"  {row}: {cost}, {statistics.median(ratios):.2f} ({spread}) of {' + '.join(bases)}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--backend", action="append")
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    folder = arguments.folder.absolute()
    backends = list(map(resolve_backend, arguments.backend or BACKENDS))
    if not (folder / "traces").exists():
        opcov("trace", *MODELS, "--mode", "eager", "--out", folder / "tracing")
        (folder / "tracing").rename(folder / "traces")
    rounds = [[kept_round(each, folder, n) for each in backends] for n in range(arguments.runs)]
    for backend, own in zip(backends, zip(*rounds, strict=True), strict=True):
        report(backend.name, list(own))


if __name__ == "__main__":
    main()
