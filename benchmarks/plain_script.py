"""Run models the way users do, on the CPU and on a backend, and compare.

    python benchmarks/plain_script.py BACKEND MODE DTYPE FILE.py|LIBRARY:NAME...

Each runs in a forked process, and gets a line of JSON. Only to build a library's model by name does
this borrow opcov's loader. Where the CPU's results depend on the seed, their values are not
compared: they must be finite, and change between calls if the CPU's do. DTYPE is float32 for the
model as it is. In bfloat16, the yardstick is how far the CPU's own result lies from that.
On torch_xla, the aten ops that the variable OPS_ON_CPU lists run on the CPU.
"""

import contextlib
import functools
import json
import os
import runpy
import signal
import sys
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torchvision  # noqa: F401  (torchax registers nms only if this came first)
from torch.utils._pytree import tree_leaves, tree_map_only

# The largest error, as a share of a tensor's largest value, with which a model runs right.
RIGHT = 1e-3
# In bfloat16 it is two rounding steps, and this many times the CPU's own error.
RIGHT_IN_HALVES, CPU_FACTOR = 2**-6, 3
_SECONDS = 600


def build(target: str, seed: int) -> tuple[Any, Any, Any]:
    torch.manual_seed(0)
    if target.endswith(".py"):
        module, args, *kwargs = runpy.run_path(target)["build"]()
    else:
        from opcov.tracers.loading.libraries import library_generation, library_model

        library, name = target.split(":", 1)
        if library == "zoo":
            from opcov.tracers.zoo.loader import zoo_model

            model = zoo_model(name.removesuffix(".generate"), name.endswith(".generate"))
        elif name.endswith(".generate"):
            model = library_generation(name.removesuffix(".generate"))
        else:
            model = library_model(library, name)
        module, args, kwargs = model.module, model.args, [model.kwargs]
    torch.manual_seed(seed)
    return module, tuple(args), dict(*kwargs)


def tensors(result: Any) -> list[torch.Tensor]:
    if type(result) is dict:
        result = dict(sorted(result.items()))
    leaves = tree_leaves(
        vars(result) if hasattr(result, "logits") and not isinstance(result, dict) else result
    )
    return [
        leaf if isinstance(leaf, torch.Tensor) else torch.tensor(leaf)
        for leaf in leaves
        if isinstance(leaf, torch.Tensor | float)
    ]


def loss_of(result: Any) -> torch.Tensor:
    first = next(tensor for tensor in tensors(result) if tensor.is_floating_point())
    weights = torch.arange(first.numel()).sin().reshape(first.shape) + 1.5
    return (first * weights.to(first.device)).sum()


def run_on_cpu(name: str, library: torch.library.Library) -> None:
    """Give XLA's dispatch key a kernel that goes through the CPU, which stands for a fix."""
    packet = getattr(torch.ops.aten, name.removeprefix("aten."))

    def kernel(op: Any, *args: Any, **kwargs: Any) -> Any:
        device = args[0].device
        first, *others = tree_map_only(torch.Tensor, torch.Tensor.cpu, args)
        kwargs = tree_map_only(torch.Tensor, torch.Tensor.cpu, kwargs)
        try:
            return op(first, *others, **kwargs).to(device)
        except NotImplementedError:
            # Some ops take integers only on a GPU.
            return op(first.float(), *others, **kwargs).to(device, first.dtype)

    for overload in {"default", "Tensor"}.intersection(packet.overloads()):
        op = getattr(packet, overload)
        library.impl(op, functools.partial(kernel, op), "XLA")


def run(
    target: str, mode: str, device: str, dtype: torch.dtype, seed: int = 1
) -> list[list[torch.Tensor]]:
    """What each of two calls leaves: outputs or gradients, then buffers."""
    module, args, kwargs = build(target, seed)
    if dtype != torch.float32:
        module.to(dtype)
        cast = lambda t: t.to(dtype) if t.is_floating_point() else t  # noqa: E731
        args, kwargs = tree_map_only(torch.Tensor, cast, (args, kwargs))
    module.train(mode == "train" or module.training)
    scope: Any = contextlib.nullcontext()
    if device == "jax":
        scope = sys.modules["torchax"].default_env()
    with scope:
        call = module.to(device)
        if mode == "jit" and device != "cpu":
            is_jax = device == "jax"
            call = (
                sys.modules["torchax"].compile(call)
                if is_jax
                else torch.compile(call, backend="openxla")
            )
        found = []
        for _ in range(2):
            given = tree_map_only(torch.Tensor, lambda t: t.clone().to(device), (args, kwargs))
            with torch.set_grad_enabled(mode == "train"):
                values = (
                    gradients(module, device, *given)
                    if mode == "train"
                    else tensors(call(*given[0], **given[1]))
                )
            found.append([t.detach().to("cpu").clone() for t in (*values, *module.buffers())])
    return found


class Positional(torch.nn.Module):
    """A model that takes its tensors in a row and gives tensors, as converters want it."""

    def __init__(self, module: Any, args: Any, kwargs: Any) -> None:
        super().__init__()
        self.model, self.given = module, lambda: (args, kwargs)

    def forward(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        remaining = iter(inputs)
        args, kwargs = tree_map_only(torch.Tensor, lambda _: next(remaining), self.given())
        return list(filter(torch.is_tensor, tree_leaves(self.model(*args, **kwargs))))


def converted(backend: str, program: Any) -> Any:
    if backend == "onnx":
        return torch.onnx.export(program, dynamo=True, verbose=False)
    if backend == "torch_xla":
        from torch_xla.stablehlo import exported_program_to_stablehlo

        return exported_program_to_stablehlo(program)
    from torchax.export import exported_program_to_jax
    from torchax.ops.mappings import j2t, t2j

    weights, function = exported_program_to_jax(program)
    return lambda *inputs: list(map(j2t, function(weights, list(map(t2j, inputs)))))


def run_exported(target: str, backend: str | None, seed: int = 1) -> list[list[torch.Tensor]]:
    """The outputs of two calls, through a converter or on the CPU. It must export either way."""

    def positional() -> tuple[Positional, tuple[torch.Tensor, ...]]:
        module, args, kwargs = build(target, seed)
        inputs = tuple(filter(torch.is_tensor, tree_leaves((args, kwargs))))
        return Positional(module, args, kwargs), inputs

    with torch.no_grad():
        program = torch.export.export(*positional(), strict=False)
        module, inputs = positional()
        call, found = converted(backend, program) if backend else module, []
        for _ in range(2):
            outputs = tree_leaves(call(*(tensor.clone() for tensor in inputs)))
            # The inputs that it writes to come first.
            outputs = [t.cpu() for t in outputs[-len(program.graph_signature.user_outputs) :]]
            found.append(
                [(torch.view_as_real(t) if t.is_complex() else t).clone() for t in outputs]
            )
    return found


def gradients(module: Any, device: str, args: Any, kwargs: Any) -> list[torch.Tensor]:
    named = [(n, p) for n, p in module.named_parameters(remove_duplicate=False) if p.requires_grad]
    if device != "jax":
        module.zero_grad()
        loss_of(module(*args, **kwargs)).backward()
        return [torch.zeros_like(p) if p.grad is None else p.grad for _, p in named]

    def loss(weights: Any, buffers: Any) -> Any:
        state = weights | buffers
        result = torch.func.functional_call(module, state, args, kwargs)
        return loss_of(result), {name: state[name] for name in buffers}

    weights = {n: p for n, p in module.named_parameters() if p.requires_grad}
    step = sys.modules["torchax"].interop.jax_value_and_grad(loss, {"has_aux": True})
    (_, buffers), found = step(weights, dict(module.named_buffers()))
    for name, buffer in module.named_buffers():
        buffer.data = buffers[name]
    by_id = {id(weights[name]): gradient for name, gradient in found.items()}
    return [by_id[id(p)] for _, p in named]


def error(expected: list[torch.Tensor], observed: list[torch.Tensor]) -> float:
    if [t.shape for t in expected] != [t.shape for t in observed]:
        return float("inf")
    pairs = [(a.double(), b.double()) for a, b in zip(expected, observed, strict=True) if a.numel()]
    floor = 1e-3 * max((float(a.nan_to_num(0, 0, 0).abs().max()) for a, _ in pairs), default=0)
    return max(
        (
            float((a - b).where(~a.isclose(b, 0, 0, True), 0).nan_to_num(1e30).abs().max())
            / max(float(a.nan_to_num(0, 0, 0).abs().max()), floor if len(pairs) > 2 else 0, 1e-30)
            for a, b in pairs
        ),
        default=0,
    )


def judge(backend: str, mode: str, dtype: torch.dtype, target: str) -> tuple[str, str]:
    device = str(sys.modules[backend].device()) if backend == "torch_xla" else "jax"
    on_cpu, on_backend = (
        functools.partial(run_exported, backend=each if each != "cpu" else None)
        if mode == "export"
        else functools.partial(
            run, mode=mode, device=each if each == "cpu" else device, dtype=dtype
        )
        for each in ("cpu", backend)
    )
    try:
        reference = reference_of(functools.partial(on_cpu, target))
        if dtype != torch.float32:
            own = error(run(target, mode, "cpu", torch.float32)[0], reference.expected[0])
            reference = reference._replace(limit=RIGHT_IN_HALVES + CPU_FACTOR * own)
    except Exception as failure:
        return "no reference", f"{type(failure).__name__}: {failure}"[:200]
    return compared(reference, lambda: on_backend(target), 2 if mode in ("jit", "export") else 1)


class Reference(NamedTuple):
    expected: list[list[torch.Tensor]]
    is_random: bool
    limit: float = RIGHT


def reference_of(on_cpu: Callable[..., Any]) -> Reference:
    expected = on_cpu()
    return Reference(expected, error(expected[0], on_cpu(seed=2)[0]) > 0)


def compared(reference: Reference, on_backend: Callable[[], Any], calls: int) -> tuple[str, str]:
    expected, is_random, limit = reference
    try:
        observed = on_backend()
    except Exception as failure:
        return "raises", f"{type(failure).__name__}: {failure}"[:200]
    if is_random:
        is_fresh = error(*observed) > 0 or error(*expected) == 0
        is_finite = all(tensor.isfinite().all() for tensor in observed[0])
        return "right" if is_fresh and is_finite else "differs", "random"
    worst = max(map(error, expected[:calls], observed[:calls]))
    return "right" if worst <= limit else "differs", f"error {worst:.1e}"


def main(backend: str, mode: str, dtype: str, *targets: str) -> None:
    __import__("onnxscript.function_libs.torch_lib.ops" if backend == "onnx" else backend)
    if mode == "export":
        __import__("torch.export._trace")
    if sum(target.startswith("zoo:") for target in targets) > 1:
        __import__("opcov.tracers.zoo.transformers_models")
        __import__("transformers.models.llama.modeling_llama")
    warnings.simplefilter("ignore")
    library = torch.library.Library("aten", "IMPL")
    for name in os.environ.get("OPS_ON_CPU", "").split():
        run_on_cpu(name, library)
    torch.backends.mha.set_fastpath_enabled(False)
    out = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    for target in targets:
        if (child := os.fork()) == 0:
            signal.alarm(_SECONDS)
            found = judge(backend, mode, getattr(torch, dtype), target)
            print(json.dumps([target, *found]), file=out)
            os._exit(0)
        if os.waitpid(child, 0)[1]:
            print(json.dumps([target, "dies", ""]), file=out)


if __name__ == "__main__":
    main(*sys.argv[1:])
