"""opcov beside today's way and beside the backend's own cost, on the same cores.

    python benchmarks/speed.py [--backend NAME]... [--eager-only]

(a) one process for each model builds it, runs it on the CPU and on the backend, and compares
(b) opcov with an empty cache, tracing, whole-model checks and guides included
(c) opcov with an empty cache, from stored traces
(d) the same again, with the cache that (c) left
(e) the time that the backend itself takes for the same cases, divided among the workers
"""

import argparse
import contextlib
import json
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from agreement import run_live
from measuring import Cost, measured, opcov

from opcov.checking.checker import cases_of, in_batches
from opcov.checking.selection import as_checked
from opcov.formats.tracefile import read_trace
from opcov.records.options import Scope
from opcov.runtime.environments import BackendSpec, resolve_backend
from opcov.runtime.pool import Limits, Pool, Server
from opcov.runtime.resources import Resources

MODELS = """
    torchvision:resnet18 torchvision:mobilenet_v3_small torchvision:squeezenet1_1
    torchvision:shufflenet_v2_x0_5 torchvision:efficientnet_b0 torchvision:regnet_y_400mf
    timm:deit_tiny_distilled_patch16_224 timm:mobilevit_xxs timm:poolformer_s12
    hf:distilbert hf:electra hf:t5
"""


def floor(backend: BackendSpec, traces: Path, modes: tuple[str, ...], scratch: Path) -> Cost:
    scope, options = Scope(modes), Resources()
    cases = cases_of(as_checked(read_trace(path), scope) for path in traces.glob("*.json"))
    workers = options.worker_count()
    variables = backend.environment() | {"PYTHONPATH": str(Path(__file__).parent)}
    with measured() as cost, contextlib.closing(Server(scratch)) as server:
        server.execute(
            backend.python,
            variables,
            "floor:Floor",
            backend.adapter,
            backend.name,
            scope.settings,
        )
        pool = Pool(server, Limits(workers, options.timeout, options.memory_bytes(workers)))
        results = [done.result for done in pool.run(in_batches(cases.values(), {}, False))]
    return replace(cost, seconds=sum(each for each in results if isinstance(each, float)) / workers)


def compare(
    backend: BackendSpec, models: list[str], all_modes: list[tuple[str, ...]], folder: Path
) -> None:
    with measured() as today, ThreadPoolExecutor(Resources().worker_count()) as pool:
        lives = list(pool.map(lambda model: run_live(backend, "eager", [model])[0][1], models))
    print(f"\n{backend.name}: (a) {today}; {lives.count('right')} of {len(models)} run right")
    for modes in all_modes:
        options = ("--backend", backend.text, "--mode", ",".join(modes), "--out", folder / "out")
        print(" and ".join(modes))
        costs = {}
        for name, targets, cache in (
            ("b", models, "b"),
            ("c", [folder / "traces"], "c"),
            ("d", [folder / "traces"], "c"),
        ):
            with measured() as costs[name]:
                done = opcov(
                    "check",
                    *targets,
                    *options,
                    "--json",
                    OPCOV_CACHE_DIR=folder / f"{backend.name}{modes}{cache}",
                )
            run = json.loads(done.stdout)
            ready = sum(row["status"] == "ready" for row in run["models"])
            share = f"{costs[name].seconds / today.seconds:.2f} of (a)"
            print(f"  ({name}) {costs[name]} = {share}; {ready} ready, {run['cases']}", flush=True)
        least = floor(backend, folder / "traces", modes, folder)
        print(f"  (e) {least}; (c) = {costs['c'].seconds / least.seconds:.2f} of (e)", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("models", nargs="*", default=MODELS.split())
    parser.add_argument("--backend", action="append")
    parser.add_argument("--eager-only", action="store_true")
    arguments = parser.parse_args()
    all_modes = [("eager",), ("eager", "export")][: 2 - arguments.eager_only]
    with tempfile.TemporaryDirectory() as name:
        opcov(
            "trace",
            *arguments.models,
            "--mode",
            ",".join(all_modes[-1]),
            "--out",
            Path(name, "traces"),
        )
        for text in arguments.backend or ["torchax", "torch_xla"]:
            compare(resolve_backend(text), arguments.models, all_modes, Path(name))


if __name__ == "__main__":
    main()
