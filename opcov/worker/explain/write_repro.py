"""A failing trial as a standalone repro, and as a test for the backend's own suite."""

import contextlib
import re
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch

from opcov.backends.base import Adapter, Dialect
from opcov.calls import operations, python_source
from opcov.calls.arguments import Unsupported, constant, tensors_in
from opcov.calls.execute import run_on_cpu
from opcov.errors import printable
from opcov.records.cases import Call
from opcov.records.guidance import Explanation
from opcov.records.op_groups import FREE_SIGNS, QR, SPLITS, SVD
from opcov.records.verdicts import Cause
from opcov.worker.explain.stubs import stubs
from opcov.worker.explain.write_converter_repro import through_converter
from opcov.worker.judge import tolerance
from opcov.worker.judge.comparison import Judgement
from opcov.worker.judge.reference import Reference, as_tensor
from opcov.worker.judge.structure import NARROWED
from opcov.worker.trial import HALVES, is_inexact

_CPU = "cpu"
_WIDTH = 96
_HANG_SECONDS = 120
_DRAWS = 2000
# Their draws have no steady mean or variance.
_HEAVY_TAILED = ("cauchy", "log_normal")


@dataclass(frozen=True)
class Subject:
    reference: Reference
    # How it failed, where that was survivable.
    judgement: Judgement
    # Source for the tensors that are not to be written out in full.
    sources: Mapping[int, str]
    later_views: tuple[Call, ...] = ()
    reader: int | None = None
    # Beside a gradient, compare the value too.
    with_value: bool = False
    # For the regression test: the same call on other values, each with what those are.
    others: tuple[tuple[str, "Subject"], ...] = ()


def write_scripts(adapter: Adapter, cause: Cause, subject: Subject) -> Explanation:
    trial = subject.reference.trial
    dialect = adapter.export_dialect() if trial.call.exported else adapter.dialect()
    if not _passes_on_cpu(adapter, subject, contextlib.nullcontext()):
        raise Unsupported("a trial script did not pass on the CPU")
    fooled_by = _stubs_passing(adapter, cause, subject)
    if fooled_by and trial.call.vjp:
        subject = replace(subject, with_value=True)
        fooled_by = _stubs_passing(adapter, cause, subject)
    name = re.sub(r"\W+", "_", cause.lowering.op.rpartition(".")[2]).strip("_")
    libraries = filter(None, (operations.library_of(c.op) for c in (*trial.views, trial.call)))
    body = [*dialect.set_up, *_body(adapter, dialect, subject)]
    used = re.findall(r"\b(jax)\.|\b(\w+\.(?:interop|amp))\.", "\n".join(body))
    modules = (
        "torch",
        *libraries,
        *adapter.settings.imports,
        *dialect.imports,
        *map("".join, used),
    )
    imports = [f"import {module}" for module in dict.fromkeys(modules)]
    title = f"{name}: {cause.verdict} on {adapter.package.__name__}"
    problem = textwrap.wrap(printable(subject.judgement.problem or cause.detail), _WIDTH)
    head = [f'"""{title}. Exits 1 until that is fixed."""', *(f"# {line}" for line in problem), ""]
    if cause.verdict in ("crash", "timeout"):
        head += [
            "import subprocess",
            "import sys",
            "",
            'if "child" not in sys.argv:  # The fault takes its process down.',
            "    command = [sys.executable, __file__, 'child']",
            f"    child = subprocess.run(command, timeout={_HANG_SECONDS})",
            "    sys.exit(child.returncode != 0)",
            "",
        ]
    repro = "\n".join([*head, *imports, "", *body, 'print("fixed")', ""])
    test = [
        *(line for line in imports if line.split()[1] not in ("torch", adapter.package.__name__)),
        f"class Test{name.title().replace('_', '')}({dialect.test_class}):",
        f"    def test_{name}_matches_cpu(self):",
        textwrap.indent("\n".join(body), " " * 8),
    ]
    for text, other in subject.others:
        if _passes_on_cpu(adapter, other, contextlib.nullcontext()):
            steps = "\n".join([*dialect.set_up, *_body(adapter, dialect, other)])
            header = f"    def test_{name}_with_{text.replace(' ', '_')}(self):"
            test += ["", header, textwrap.indent(steps, " " * 8)]
    # Both backends indent by two spaces.
    halved = re.sub(r"^ +", lambda spaces: spaces[0][::2], "\n".join(test), flags=re.MULTILINE)
    quoted = re.sub(r"(?<=[ (\[=])'([\w :]*)'", r'"\1"', halved) if '"' not in halved else halved
    return Explanation(
        (), repro, quoted + "\n", dialect.test_file, fooled_by=fooled_by, verdict=cause.verdict
    )


def _passes_on_cpu(adapter: Adapter, subject: Subject, context: object) -> bool:
    """Run the script with the CPU as its backend, under a context."""
    script = "\n".join(_body(adapter, Dialect(_CPU, scope="context"), subject))
    try:
        with torch.enable_grad():
            exec(script, {"torch": torch, "context": context})
    except Exception:
        return False
    return True


def _stubs_passing(adapter: Adapter, cause: Cause, subject: Subject) -> tuple[str, ...]:
    tried = stubs(subject.reference.trial.call, cause.lowering.op)
    passing = (s.returns for s in tried if _passes_on_cpu(adapter, subject, s) and s.was_used)
    return tuple(dict.fromkeys(passing))


def _body(adapter: Adapter, dialect: Dialect, subject: Subject) -> list[str]:
    reference, trial = subject.reference, subject.reference.trial
    lines, moves = [], []
    for slot, tensor in trial.tensors.items():
        made = f"input{slot} = {subject.sources.get(slot) or python_source.literal(tensor)}"
        lines += textwrap.wrap(
            made, _WIDTH, subsequent_indent="    ", break_long_words=False, break_on_hyphens=False
        )
        moved = "  # The model keeps this on the CPU." if slot in trial.host else ".to(device)"
        moves.append(f"{python_source.variable(slot)} = input{slot}.clone(){moved}")
    checks = [
        "for got, want in zip(observed, expected, strict=True):",
        *_indented(_assertions(adapter, subject)),
    ]
    if dialect.converter:
        return [*lines, "", *_converted_steps(dialect, subject), *checks]
    steps = (_gradient_steps if trial.call.vjp else _forward_steps)(dialect, subject)
    lines += ["", "def run(device):", *_indented([*moves, *steps]), ""]

    expected, observing = "run('cpu')", [f"    observed = run({dialect.device!r})"]
    if reference.rule.comparison == "distribution":
        # The statistics are taken outside the backend's scope, which would take their ops too.
        expected = "moments(sample('cpu'))"
        observing = [f"    drawn = sample({dialect.device!r})", "observed = moments(drawn)"]
        is_heavy = any(dispatch.family in _HEAVY_TAILED for dispatch in reference.dispatches)
        lines += [
            "def sample(device):",
            f"    return [run(device)[0] for _ in range({_DRAWS})]",
            "",
            "def moments(results):",
            "    draws = torch.stack([each.flatten()[:8] for each in results])",
            *["    draws = draws.atan()  # The tails are too heavy to average."] * is_heavy,
            "    return [draws.double().mean(0), draws.double().T.cov()]",
            "",
        ]
    grad = {"off": "no_grad", "on": "enable_grad", "inference": "inference_mode"}[trial.call.grad]
    grad = "enable_grad" if trial.call.vjp else grad
    scopes = ", ".join(filter(None, (f"torch.{grad}()", dialect.scope)))
    return [
        *lines,
        f"expected = {expected}",
        f"with {scopes}:",
        *observing,
        *checks,
    ]


def _indented(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def _call_lines(dialect: Dialect, call: Call) -> list[str]:
    lines = [f"out = {python_source.expression(call)}"]
    if call.autocast:
        dtype = constant("dtype", call.autocast)
        own = f"torch.autocast('cpu', {dtype}) if device == 'cpu'"
        lines = [f"with {own} else {dialect.autocast.format(dtype)}:", *_indented(lines)]
    return ["with torch.no_grad():", *_indented(lines)] if call.vjp and call.grad != "on" else lines


def _forward_steps(dialect: Dialect, subject: Subject) -> list[str]:
    trial, compared = subject.reference.trial, _compared(subject)
    steps = [*map(_assignment, trial.views), *_call_lines(dialect, trial.call)]
    if subject.judgement.kind == "placement":
        steps.append("assert out.device.type == torch.device(device).type, out.device")
    if trial.call.named:
        steps.append("assert type(out) is not tuple, 'the result has no field names'")
    steps += [*map(_assignment, subject.later_views)]
    if not trial.call.jit:
        return [*steps, f"return [{', '.join(f'{each}.to({_CPU!r})' for each in compared)}]"]
    names = ", ".join(
        python_source.variable(slot) for slot in trial.tensors if slot not in trial.host
    )
    return [
        f"def function({names}):",
        *_indented([*steps, f"return [{', '.join(compared)}]"]),
        f"compiled = function if device == 'cpu' else {dialect.compiled}",
        f"return [each.to('cpu') for each in compiled({names})]",
    ]


def _converted_steps(dialect: Dialect, subject: Subject) -> list[str]:
    reference, trial = subject.reference, subject.reference.trial
    if reference.rule.comparison == "distribution":
        raise Unsupported("opcov writes no script for a converter's random draws")
    inputs = {python_source.variable(slot): f"input{slot}" for slot in trial.tensors}
    steps = [f"{name} = {name}.clone()" for name in inputs if reference.written]
    steps += [*map(_assignment, trial.views), *_call_lines(dialect, trial.call)]
    steps += [*map(_assignment, subject.later_views), f"return [{', '.join(_compared(subject))}]"]
    has_complex = any(dtype.is_complex for dtype in reference.dtypes)
    return through_converter(dialect, inputs, steps, has_complex)


def _gradient_steps(dialect: Dialect, subject: Subject) -> list[str]:
    trial = subject.reference.trial
    call = trial.call
    names = ", ".join(map(python_source.variable, call.wrt))
    forward = run_on_cpu(replace(call, vjp=False), trial.on_cpu())
    outputs = [python_source.variable(call.inputs[0])] if forward is None else ["out"]
    if isinstance(forward, tuple | list):
        kept = (at for at, t in enumerate(tensors_in(forward)) if is_inexact(t))
        outputs = [f"out[{at}]" for at in kept if call.outputs[at] not in call.unread]
    if any(tensor.is_complex() for tensor in tensors_in(forward)):
        outputs = [f"{each}.abs()" for each in outputs]
    power = " * each" if call.op in FREE_SIGNS else ""
    loss = [
        *(f"{name} = {name}.clone()" for name in names.split(", ")[:1]),
        *_call_lines(dialect, call),
        f"return sum((each{power} * weights(each)).sum() for each in [{', '.join(outputs)}])",
    ]
    results = f"gradient({names})"
    results = f"(function({names}), *{results})" if subject.with_value else results
    own = (
        "by_autograd"
        if dialect.gradient == "by_autograd"
        else f"by_autograd if device == 'cpu' else {dialect.gradient}"
    )
    return [
        "def weights(like):",
        "    return (1 + 0.75 * torch.arange(like.numel()).sin()).reshape(like.shape).to(device)",
        f"def function({names}):",
        *_indented(loss),
        "def by_autograd(*inputs):",
        "    loss = function(*(each.requires_grad_() for each in inputs)) + 0 * inputs[0].sum()",
        "    return torch.autograd.grad(loss, inputs, materialize_grads=True)",
        f"gradient = {own.replace('wrt', str(tuple(range(len(call.wrt)))))}",
        f"return [each.to('cpu') for each in {results}]",
    ]


def _assignment(view: Call) -> str:
    names = ["_" if slot is None else python_source.variable(slot) for slot in view.outputs]
    # A split into one piece still returns a tuple.
    unpack = "," if view.op in SPLITS and len(names) == 1 else ""
    return f"{', '.join(names)}{unpack} = {python_source.expression(view)}"


def _compared(subject: Subject) -> list[str]:
    reference = subject.reference
    if subject.reader is not None:
        return [python_source.variable(subject.reader)]
    result, call = reference.result, reference.trial.call
    positions = [at for at in range(len(result.outputs)) if reference.is_read(at)]
    if result.is_sequence:
        found = [f"out[{at}]" for at in positions]
    else:
        found = [
            "out" if isinstance(o, torch.Tensor) else "torch.tensor(out)" for o in result.outputs
        ]
    if reference.rule.form and len(found) > 1:
        # Indices among ties and the signs of factors are free, so only the spectrum is compared.
        is_svd = call.op in SVD
        found = [found[1] if is_svd else f"{found[-1]}.abs()" if call.op in QR else found[0]]
    bystanders = (subject.judgement.problem or "").startswith("argument")
    slots = call.inputs if bystanders and not reference.written else list(reference.written)
    return found + [python_source.variable(slot) for slot in slots]


def _assertions(adapter: Adapter, subject: Subject) -> list[str]:
    reference = subject.reference
    if reference.rule.comparison == "structure":
        return ["assert got.shape == want.shape, got.shape"]
    if reference.rule.comparison == "distribution":
        spread = "0.15 * float(expected[1].max() + expected[1].max().sqrt())"
        return [f"torch.testing.assert_close(got, want, rtol=0, atol={spread})"]
    lines = []
    if reference.trial.call.vjp and not all(
        v.isfinite().all() for v in reference.expected.values()
    ):
        lines.append("got = got.where(want.isfinite(), want)  # PyTorch has no gradient there.")
    if reference.trial.call.autocast:
        lines.append("got = got.to(want.dtype)  # Each device's autocast makes its own choice.")
    if adapter.narrows and reference.dtypes & NARROWED.keys():
        lines += [
            "if (got.dtype.itemsize, want.dtype.itemsize) == (4, 8):  # JAX narrows to 32 bits.",
            "    got = got.double() if got.is_floating_point() else got.long()",
        ]
    floats = [tolerance.as_real(as_tensor(v)) for v in reference.expected.values() if is_inexact(v)]
    sizes = [values.nan_to_num(0, 0, 0).abs() for values in floats if values.numel()]
    relative = 3e-2 if reference.dtypes & set(HALVES) else 1e-4
    if subject.judgement.kind == "rounding":
        relative = min(relative, subject.judgement.error / 4)
    scale = max((float(tolerance.largest(size, size).min()) for size in sizes), default=0)
    scale = subject.judgement.element or scale
    limits = f"rtol={relative:.1g}, atol={relative * scale:.1g}" if sizes else "rtol=0, atol=0"
    return [*lines, f"torch.testing.assert_close(got, want, {limits}, equal_nan=True)"]
