"""A few calls that fail together, as a script that needs only torch and the backend."""

import base64
import re
import textwrap
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import torch

from opcov.backends.base import Adapter
from opcov.calls import operations, python_source
from opcov.calls.arguments import Unsupported
from opcov.calls.graph import Graph
from opcov.calls.synthetic_values import rough
from opcov.records.cases import Call
from opcov.records.guidance import ReproJob
from opcov.records.modes import Mode
from opcov.records.verdicts import Repro
from opcov.tracers.cases.anonymous import Anonymiser
from opcov.worker.backend import Backend
from opcov.worker.explain.run_repro import run_repro
from opcov.worker.explain.write_converter_repro import through_converter
from opcov.worker.model.replay import Program
from opcov.worker.trial import is_inexact

_MOST_CALLS = 400
# Of one input: its elements as numbers, and its bytes at all. Of a script in a guide: its length.
_MOST_SPELT, _MOST_BYTES, _MOST_SHOWN = 1024, 16 << 20, 50_000
_WIDTH = 96


def repro_of(
    adapter: Adapter,
    blocker: str,
    piece: Graph,
    program: Program,
    mode: Mode,
    tolerance: float,
    private: Graph | None,
) -> Repro | None:
    """On made-up values if they show the fault. `private` is the graph of a user's own model."""
    if len(piece.steps) > _MOST_CALLS or any(step.call.autocast for step in piece.steps):
        return None
    shared = program
    if private:
        has_floats = any(isinstance(each, float) for each in private.numbers)
        anonymiser = Anonymiser(private.private_integers(), has_floats)
        random = np.random.default_rng(0)
        lines = [replace(line, call=anonymiser.call(line.call, random)) for line in program.lines]
        shared = replace(program, lines=lines)
    for chosen, write in ((shared, _made_up), (program, _exact)):
        try:
            script = _script(adapter, chosen, write, mode, tolerance)
        except Unsupported:
            continue
        if run_repro(Backend(adapter), ReproJob(script, (blocker, ""))) == 1:
            # A script that holds whole weights is too long for a guide as well.
            is_apart = write is _exact and (bool(private) or len(script) > _MOST_SHOWN)
            return Repro(blocker, script, is_apart)
    return None


def _exact(tensor: torch.Tensor) -> str:
    if tensor.numel() <= _MOST_SPELT:
        return python_source.literal(tensor)
    if tensor.nbytes > _MOST_BYTES:
        raise Unsupported("an input is too large to write out")
    content = tensor.contiguous().flatten().view(torch.uint8).numpy().tobytes()
    packed = base64.b64encode(content).decode()
    flat = f"torch.frombuffer(bytearray(base64.b64decode({packed!r})), dtype={tensor.dtype})"
    return f"{flat}.reshape({list(tensor.shape)})"


def _made_up(tensor: torch.Tensor) -> str:
    """Random values of roughly the same range."""
    shape, dtype = list(tensor.shape), tensor.dtype
    if not tensor.numel():
        return python_source.literal(tensor)
    if tensor.is_complex():
        return f"torch.randn({shape}, dtype={dtype})"
    values = tensor.double().nan_to_num(0, 0, 0).clamp(-1e4 if is_inexact(tensor) else None, 2**62)
    low, high, mean, spread = rough([values.min(), values.max(), values.mean(), values.std(False)])
    if dtype == torch.bool:
        return f"torch.rand({shape}) < {mean:.2g}"
    if not is_inexact(tensor):
        return f"torch.randint({min(int(low), 0)}, {int(high) + 1}, {shape}, dtype={dtype})"
    drawn = f"torch.randn({shape}).mul({spread:.2g}).add({mean:.2g})" + ".abs()" * bool(low >= 0)
    return drawn + f".to({dtype})" * (dtype != torch.float32)


def _script(
    adapter: Adapter,
    program: Program,
    write: Callable[[torch.Tensor], str],
    mode: Mode,
    tolerance: float,
) -> str:
    dialect = adapter.export_dialect() if mode.exports else adapter.dialect()
    count = len(program.inputs)
    moved = [at for at in range(count) if at not in program.host]
    names = ", ".join(f"given{at}" for at in moved)
    inputs = (f"input{at} = {write(tensor)}" for at, tensor in enumerate(program.inputs))
    wrap = textwrap.TextWrapper(_WIDTH, "", "    ", break_long_words=False, break_on_hyphens=False)
    steps = [f"def function({names}):", *_indented(_statements(program))]
    steps.append(
        f"given = [each.clone().to(device) for each in [{names.replace('given', 'input')}]]"
    )
    if mode.differentiates:
        wrt = tuple(position for position, at in enumerate(moved) if at in program.trained)
        steps += _gradient_steps(dialect.gradient, wrt)
    elif mode.compiles:
        steps.append(f"results = (function if device == 'cpu' else {dialect.compiled})(*given)")
    else:
        steps.append("results = function(*given)")
    grad = "torch.enable_grad()" if mode.differentiates else "torch.no_grad()"
    running = [
        "def run(device):",
        *_indented([*steps, "return [each.detach().to('cpu') for each in results]"]),
        "",
        "expected = run('cpu')",
        f"with {', '.join(filter(None, (grad, dialect.scope)))}:",
        f"    observed = run({dialect.device!r})",
    ]
    if dialect.converter:
        given = {f"given{at}": f"input{at}" for at in moved}
        running = through_converter(dialect, given, _statements(program), has_complex=True)
    body = [
        *dialect.set_up,
        "torch.manual_seed(0)",
        # Only a list of numbers lies inside brackets wherever a line may end.
        *(line for made in inputs for line in (wrap.wrap(made) if "tensor([" in made else [made])),
        "",
        *running,
        "for got, want in zip(observed, expected, strict=True):",
        "    assert got.shape == want.shape, got.shape",
        "    got, want = (each.to(torch.complex128).nan_to_num() for each in (got, want))",
        "    error = float((got - want).norm() / want.norm().clamp(min=1e-30))",
        f"    assert error <= {tolerance:.2g}, f'the relative error is {{error:.2g}}'",
        'print("fixed")',
    ]
    libraries = (operations.library_of(line.call.op) for line in program.lines)
    used = map("".join, re.findall(r"\b(jax|base64)\.|\b(\w+\.interop)\.", "\n".join(body)))
    modules = ("torch", *libraries, *adapter.settings.imports, *dialect.imports, *used)
    title = f"Calls that are right alone and fail together on {adapter.package.__name__}"
    imports = (f"import {module}" for module in dict.fromkeys(modules) if module)
    return "\n".join([f'"""{title}. Exits 1 until that is fixed."""', "", *imports, "", *body, ""])


def _statements(program: Program) -> Iterator[str]:
    taken, outputs = 0, list[str]()
    for line in program.lines:
        name = python_source.variable(line.slot)
        if line.kind == "take":
            yield f"{name} = " + (
                f"input{taken}.clone()" if taken in program.host else f"given{taken}"
            )
            taken += 1
        elif line.kind == "call":
            yield (
                _assignment(line.call, line.flag)
                if line.slot < 0
                else f"{name} = {python_source.expression(line.call)}"
            )
        elif line.kind == "give" and line.flag:
            outputs.append(f"kept{len(outputs)}")
            yield f"{outputs[-1]} = {name}.clone()"
        elif line.kind == "give":
            outputs.append(name)
    yield f"return [{', '.join(outputs)}]"


def _assignment(call: Call, is_sequence: bool) -> str:
    names = ", ".join(
        "_" if slot is None else python_source.variable(slot) for slot in call.outputs
    )
    unpack = "," * (is_sequence and len(call.outputs) == 1)
    return f"{names}{unpack} = " * bool(names) + python_source.expression(call)


def _gradient_steps(gradient: str, wrt: tuple[int, ...]) -> list[str]:
    own = gradient.replace("function", "loss").replace("wrt", str(wrt))
    own = own if own == "by_autograd" else f"by_autograd if device == 'cpu' else {own}"
    return [
        "def weights(like):",
        "    return (1 + 0.75 * torch.arange(like.numel()).sin()).reshape(like.shape).to(device)",
        "def loss(*given):",
        "    floats = (each for each in function(*given) if each.dtype.is_floating_point)",
        "    return sum((each * weights(each)).sum() for each in floats)",
        "def by_autograd(*given):",
        f"    wrt = [given[at].requires_grad_() for at in {wrt}]",
        "    return torch.autograd.grad(loss(*given), wrt, materialize_grads=True)",
        f"results = [*({own})(*given), *function(*given)]",
    ]


def _indented(lines: Iterator[str] | list[str]) -> list[str]:
    return [f"    {line}" for line in lines]
