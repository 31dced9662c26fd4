"""Run one model the way users do, on the CPU and on a backend, and compare.

    python benchmarks/live.py BACKEND MODEL.pt|LIBRARY:NAME

The file holds a pickled `(module, args, kwargs)`. Only to build a model by name does it borrow
opcov's loader. One line of JSON comes out.
"""

import contextlib
import copy
import json
import sys
import traceback
from typing import Any

import torch
import torchvision  # noqa: F401  (torchax registers nms only if this came first)
from torch.utils._pytree import tree_leaves, tree_map_only

# The largest error, as a share of an output's largest value, with which a model runs right.
RIGHT = 1e-3


def main(backend: str, path: str) -> dict[str, Any]:
    scope: Any = contextlib.nullcontext()
    if backend == "torchax":
        import torchax

        scope, device = torchax.default_env(), "jax"
    else:
        import torch_xla

        device = torch_xla.device()
    torch.backends.mha.set_fastpath_enabled(False)
    module, args, kwargs = _load(path)
    if isinstance(module, tuple):
        architecture, config, state = module
        module = architecture(config).eval()
        module.load_state_dict(state)
    with torch.no_grad():
        expected = _tensors(copy.deepcopy(module)(*args, **kwargs))
        try:
            with scope:
                args, kwargs = tree_map_only(torch.Tensor, lambda t: t.to(device), (args, kwargs))
                observed = [t.to("cpu") for t in _tensors(module.to(device)(*args, **kwargs))]
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            return {"result": "raises", "detail": f"{frame.name}: {error}"[:200]}
    if [t.shape for t in expected] != [t.shape for t in observed]:
        return {"result": "differs", "detail": "shapes"}
    errors = [
        (want.double() - got.double())
        .nan_to_num(0 if want.equal(got.to(want)) else 1e9)
        .abs()
        .max()
        / want.double().nan_to_num(0, 0, 0).abs().max().clamp(min=1e-30)
        for want, got in zip(expected, observed, strict=True)
        if want.numel()
    ]
    worst = float(max(errors, default=0))
    return {"result": "right" if worst <= RIGHT else "differs", "detail": f"error {worst:.1e}"}


def _load(path: str) -> Any:
    if path.endswith(".pt"):
        return torch.load(path, weights_only=False)
    from opcov.tracers.loading.libraries import LOADERS

    library, _, name = path.partition(":")
    model = LOADERS[library](name, False)
    return model.module.eval(), model.args, model.kwargs


def _tensors(result: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]


if __name__ == "__main__":
    print(json.dumps(main(*sys.argv[1:])))
