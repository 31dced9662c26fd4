"""opcov beside today's way, on the same cores, as the median of some runs.

    python benchmarks/speed.py [--backend NAME]... [--runs 3] [MODEL]...

Today's way is a process for each model, which builds it, runs it on the CPU and on the backend, and
compares. A cold check has an empty cache, and includes tracing, live runs and guides.
"""

import argparse
import statistics
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from agreement import run_live
from measuring import Cost, measured, opcov

from opcov.runtime.environments import BackendSpec, resolve_backend
from opcov.runtime.resources import Resources

MODELS = """
    torchvision:resnet18 torchvision:mobilenet_v3_small torchvision:squeezenet1_1
    torchvision:shufflenet_v2_x0_5 torchvision:efficientnet_b0 torchvision:regnet_y_400mf
    timm:deit_tiny_distilled_patch16_224 timm:mobilevit_xxs timm:poolformer_s12
    hf:distilbert hf:electra hf:t5
"""
MODEL_FILE = """
import torch, torchvision

def build():
    torch.manual_seed(0)
    model = torchvision.models.mobilenet_v3_small().eval()
    model.classifier[1] = torch.nn.{layer}()
    return model, (torch.randn(1, 3, 224, 224),)
"""
SCRIPTS, FILE, EDITED = "Whole-model scripts", "A model file, cold", "It again, one layer edited"


def one_round(backend: BackendSpec, models: list[str], traces: Path) -> Iterator[tuple[str, Cost]]:
    with measured() as today, ThreadPoolExecutor(Resources().worker_count()) as pool:
        list(pool.map(lambda model: run_live(backend, "eager", [model]), models))
    yield SCRIPTS, today
    with tempfile.TemporaryDirectory() as name:
        folder, file = Path(name), Path(name, "model.py")

        def check(cache: str, mode: str, *targets: object) -> Cost:
            options = ("--backend", backend.text, "--mode", mode, "--out", folder / "out")
            with measured() as cost:
                opcov("check", *targets, *options, OPCOV_CACHE_DIR=folder / cache)
            return cost

        yield "Cold, eager", check("live", "eager", *models)
        yield "The same models again", check("live", "eager", *models)
        yield "Cold, default modes", check("default", "eager,export", *models)
        yield "Cold, eager, from stored traces", check("stored", "eager", traces)
        for row, layer in ((FILE, "Hardswish"), (EDITED, "GELU")):
            file.write_text(MODEL_FILE.format(layer=layer))
            yield row, check("file", "eager", file)


def compare(backend: BackendSpec, models: list[str], traces: Path, runs: int) -> None:
    rounds = [dict(one_round(backend, models, traces)) for _ in range(runs)]
    print(backend.name)
    for row in rounds[0]:
        base = FILE if row in (FILE, EDITED) else SCRIPTS
        ratio = statistics.median(each[row].seconds / each[base].seconds for each in rounds)
        cost = Cost(
            statistics.median(each[row].seconds for each in rounds),
            max(each[row].peak_gib for each in rounds),
        )
        print(f"  {row}: {cost}, {ratio:.2f} of '{base}'", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("models", nargs="*", default=MODELS.split())
    parser.add_argument("--backend", action="append")
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as traces:
        opcov("trace", *arguments.models, "--mode", "eager", "--out", traces)
        for text in arguments.backend or ["torchax", "torch_xla"]:
            compare(resolve_backend(text), arguments.models, Path(traces), arguments.runs)


if __name__ == "__main__":
    main()
