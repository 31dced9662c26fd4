"""A failing trial as a standalone repro, and as a test for the backend's own suite."""

import re
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from opcov.backends.base import Adapter
from opcov.calls import operations
from opcov.records import Call, Cause, Explanation
from opcov.worker import source, tolerance
from opcov.worker.judge import Judgement
from opcov.worker.reference import Reference, as_tensor
from opcov.worker.structure import NARROWED
from opcov.worker.trial import HALVES, is_inexact

_CPU = "cpu"
_WIDTH = 96
_HANG_SECONDS = 120
_DRAWS = 2000


@dataclass(frozen=True)
class Subject:
    reference: Reference
    # How it failed, where that was survivable.
    judgement: Judgement
    # Source for the tensors that are not to be written out in full.
    sources: Mapping[int, str]
    later_views: tuple[Call, ...] = ()
    reader: int | None = None


def write_scripts(adapter: Adapter, cause: Cause, subject: Subject) -> Explanation:
    dialect, trial = adapter.dialect(), subject.reference.trial
    name = re.sub(r"\W+", "_", cause.lowering.op.rpartition(".")[2]).strip("_")
    libraries = filter(None, (operations.library_of(c.op) for c in (*trial.views, trial.call)))
    imports = [f"import {module}" for module in ("torch", *libraries, *dialect.imports)]
    body = [*dialect.set_up, *_body(adapter, subject)]
    title = f"{name}: {cause.verdict} on {adapter.package.__name__}"
    head = [f'"""{title}. Exits 1 until that is fixed."""', ""]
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
    # Both backends indent by two spaces.
    halved = re.sub(r"^ +", lambda spaces: spaces[0][::2], "\n".join(test), flags=re.MULTILINE)
    return Explanation(repro=repro, test=halved + "\n", test_file=dialect.test_file)


def _body(adapter: Adapter, subject: Subject) -> list[str]:
    reference, dialect = subject.reference, adapter.dialect()
    trial = reference.trial
    lines, moves = [], []
    for slot, tensor in trial.tensors.items():
        made = f"input{slot} = {subject.sources.get(slot) or source.literal(tensor)}"
        lines += textwrap.wrap(
            made, _WIDTH, subsequent_indent="    ", break_long_words=False, break_on_hyphens=False
        )
        moved = "  # The model keeps this on the CPU." if slot in trial.host else ".to(device)"
        moves.append(f"{source.variable(slot)} = input{slot}.clone(){moved}")
    steps = [*map(_assignment, trial.views), f"out = {source.expression(trial.call)}"]
    if subject.judgement.kind == "placement":
        steps.append("assert out.device.type == torch.device(device).type, out.device")
    if trial.call.named:
        steps.append("assert type(out) is not tuple, 'the result has no field names'")
    steps += [*map(_assignment, subject.later_views)]
    steps.append(f"return [{', '.join(f'{each}.to({_CPU!r})' for each in _compared(subject))}]")
    lines += ["", "def run(device):", *(f"    {line}" for line in (*moves, *steps)), ""]

    runner = "run"
    if reference.rule.comparison == "distribution":
        runner = "moments"
        lines += [
            "def moments(device):",
            f"    draws = torch.stack([run(device)[0].flatten()[:8] for _ in range({_DRAWS})])",
            "    return [draws.double().mean(0), draws.double().T.cov()]",
            "",
        ]
    grad = {"off": "no_grad", "on": "enable_grad", "inference": "inference_mode"}[trial.call.grad]
    scopes = ", ".join(filter(None, (f"torch.{grad}()", dialect.scope)))
    return [
        *lines,
        f"expected = {runner}('cpu')",
        f"with {scopes}:",
        f"    observed = {runner}({dialect.device!r})",
        "for got, want in zip(observed, expected, strict=True):",
        *(f"    {line}" for line in _assertions(adapter, subject)),
    ]


def _assignment(view: Call) -> str:
    names = ["_" if slot is None else source.variable(slot) for slot in view.outputs]
    # A split into one piece still returns a tuple.
    unpack = "," if re.search(r"split|chunk|unbind", view.op) and len(names) == 1 else ""
    return f"{', '.join(names)}{unpack} = {source.expression(view)}"


def _compared(subject: Subject) -> list[str]:
    reference = subject.reference
    if subject.reader is not None:
        return [source.variable(subject.reader)]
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
        is_svd = "svd" in call.op
        found = [found[1] if is_svd else f"{found[-1]}.abs()" if "qr" in call.op else found[0]]
    bystanders = (subject.judgement.problem or "").startswith("argument")
    slots = call.inputs if bystanders and not reference.written else list(reference.written)
    return found + [source.variable(slot) for slot in slots]


def _assertions(adapter: Adapter, subject: Subject) -> list[str]:
    reference = subject.reference
    if reference.rule.comparison == "structure":
        return ["assert got.shape == want.shape, got.shape"]
    if reference.rule.comparison == "distribution":
        spread = "0.15 * float(expected[1].max() + expected[1].max().sqrt())"
        return [f"torch.testing.assert_close(got, want, rtol=0, atol={spread})"]
    lines = []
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
    limits = f"rtol={relative:.1g}, atol={relative * scale:.1g}" if sizes else "rtol=0, atol=0"
    return [*lines, f"torch.testing.assert_close(got, want, {limits}, equal_nan=True)"]
