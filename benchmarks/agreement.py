"""Compare opcov's eager status with running each live model on the backend.

    python benchmarks/agreement.py [--backend torch_xla] [TARGET...]

Both sides get the same weights and inputs. The live side is `live.py`, which uses no opcov.
"""

import argparse
import functools
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from opcov.pipeline import run_check
from opcov.records.options import Scope, Sources
from opcov.runtime.environments import BackendSpec, resolve_backend
from opcov.runtime.resources import Resources
from opcov.tracers.loading.libraries import library_model
from opcov.tracers.messages import Target
from opcov.tracers.targets import resolve

MODELS = """
    torchvision:resnet18 torchvision:alexnet torchvision:squeezenet1_1 torchvision:mobilenet_v2
    torchvision:shufflenet_v2_x0_5 torchvision:efficientnet_b0 torchvision:regnet_y_400mf
    torchvision:convnext_tiny torchvision:swin_t torchvision:lraspp_mobilenet_v3_large
    torchvision:ssdlite320_mobilenet_v3_large
    timm:deit_tiny_distilled_patch16_224 timm:mobilevit_xxs timm:poolformer_s12 timm:levit_128s
    timm:xcit_nano_12_p16_224 timm:mixer_s32_224 timm:edgenext_xx_small timm:resnest14d
    hf:distilbert hf:electra hf:opt hf:deberta hf:segformer hf:distilbert/distilgpt2
    hf:google-t5/t5-small hf:facebook/dinov2-small hf:facebook/wav2vec2-base-960h
"""
_LIVE_SECONDS = 900


def store(target: Target, folder: Path) -> Path:
    torch.manual_seed(0)
    model = library_model(target.kind, target.location)
    path = folder / f"{len(list(folder.iterdir()))}.pt"
    try:
        torch.save((model.module, model.args, model.kwargs), path)
    except RuntimeError:
        # Parametrized modules do not pickle, so the live side rebuilds them from their class.
        recipe = (type(model.module), model.module.config, model.module.state_dict())
        torch.save((recipe, model.args, model.kwargs), path)
    return path


def run_live(backend: BackendSpec, path: Path | str) -> dict[str, str]:
    # The live side needs the model libraries, which only this interpreter has.
    search_path = [_site_packages(python) for python in (backend.python, sys.executable)]
    search_path.append(str(Path(__file__).parent.parent))
    done = subprocess.run(
        [backend.python, Path(__file__).with_name("live.py"), backend.name, path],
        env={**os.environ, **backend.environment(), "PYTHONPATH": os.pathsep.join(search_path)},
        capture_output=True,
        text=True,
        timeout=_LIVE_SECONDS,
    )
    if done.returncode:
        return {"result": "dies", "detail": done.stderr.strip()[-200:]}
    return json.loads(done.stdout.splitlines()[-1])


@functools.cache
def _site_packages(python: str) -> str:
    script = "import sysconfig; print(sysconfig.get_path('purelib'))"
    return subprocess.check_output([python, "-c", script], text=True).strip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", default=MODELS.split())
    parser.add_argument("--backend", default="torchax")
    arguments = parser.parse_args()
    backend, options = resolve_backend(arguments.backend), Resources()
    targets = [target for target in resolve(arguments.targets) if isinstance(target, Target)]
    rows = run_check(targets, [backend], Scope(("eager",)), options, Sources(), guides=False)[
        0
    ].models
    with (
        tempfile.TemporaryDirectory() as folder,
        ThreadPoolExecutor(options.worker_count()) as pool,
    ):
        paths = [store(target, Path(folder)) for target in targets]
        lives = list(pool.map(lambda path: run_live(backend, path), paths))

    print("| Model | opcov | Whole model | Live | Agree |\n|---|---|---|---|---|")
    agreed = 0
    for row, live in zip(rows, lives, strict=True):
        agrees = row.status == ("ready" if live["result"] == "right" else "blocked")
        agreed += agrees
        why = ", ".join(f"{each.op} {each.verdict}" for each in row.blockers)
        status = " ".join(filter(None, (row.status, why or row.reason)))
        seen = " ".join(f"{live['result']}: {live['detail']}".split())
        print(f"| {row.model} | {status} | {row.whole_model} | {seen} | {agrees} |")
    print(f"\n{agreed} of {len(rows)} agree on {backend.name}.")


if __name__ == "__main__":
    main()
