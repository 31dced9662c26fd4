"""Ways to run opcov in tests: as a command, or in this process against the CPU."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from opcov.backends.base import Adapter
from opcov.checking.started_backends import start_backends
from opcov.records.backends import Settings
from opcov.records.options import Scope
from opcov.runtime.environments import resolve_backend
from opcov.runtime.resources import Resources
from opcov.tracers.cases.dedupe import dedupe
from opcov.tracers.recording.eager import record_eager
from opcov.worker.backend import Backend
from opcov.worker.judge.verdicts import check_case

ROOT = Path(__file__).parent.parent
CASES = ROOT / "tests" / "cases"
COMMAND = [sys.executable, "-m", "opcov"]


def opcov(*arguments, cwd=None, env=None):
    return subprocess.run(
        [*COMMAND, *map(str, arguments)],
        capture_output=True,
        text=True,
        cwd=cwd,
        env={**os.environ, **(env or {})},
        timeout=900,
    )


def check(out, *arguments, guides=False, **options):
    """Run `opcov check`, and return run.json with its models keyed by name, backend and mode."""
    done = opcov(
        "check", *arguments, "--out", out, "--guides" if guides else "--no-guides", **options
    )
    assert done.returncode == 0, done.stderr
    run = json.loads((out / "run.json").read_text())
    run["by_key"] = {(row["model"], row["backend"], row["mode"]): row for row in run["models"]}
    return run | {"folder": out}


def blockers(row):
    return {(blocker["op"], blocker["verdict"], blocker["kind"]) for blocker in row["blockers"]}


def write_model(folder, name, body):
    """A target file whose model runs `body` on a 3x4 input `x`."""
    path = folder / f"{name}.py"
    path.write_text(
        "import torch\nimport torch.nn.functional as F\n\n"
        "class Model(torch.nn.Module):\n"
        f"    def forward(self, x):\n{textwrap.indent(body, ' ' * 8)}\n\n"
        "def build():\n    torch.manual_seed(0)\n    return Model(), (torch.randn(3, 4),)\n"
    )
    return path


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def graph_of(function, *args):
    return record_eager(Function(function), args, {})


def cases_of(function, *args):
    return [use.case for use in dedupe(graph_of(function, *args)).uses]


class Replacing(TorchDispatchMode):
    """Runs `replacements[name](op, *args, **kwargs)` in place of the aten op of that name."""

    def __init__(self, replacements):
        super().__init__()
        self.replacements = replacements

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        replacement = self.replacements.get(func.overloadpacket.__name__)
        if replacement is None:
            return func(*args, **(kwargs or {}))
        return replacement(func, *args, **(kwargs or {}))


def cpu_backend(**replacements):
    """The CPU as a backend, with faults injected into some aten ops."""
    adapter = Adapter("device:cpu", Settings())
    adapter.start()
    adapter.running = lambda: Replacing(replacements)
    return Backend(adapter)


def verdict_of(function, *args, **replacements):
    """The verdict for the last call that `function` makes."""
    return check_case(cpu_backend(**replacements), cases_of(function, *args)[-1])


def in_a_worker(cases, settings, backend="torchax"):
    """The verdicts of a real backend, in the order of the cases."""
    scope, resources = Scope(settings=settings), Resources(cache=False)
    with start_backends([resolve_backend(backend)], scope, resources) as started:
        found = started.checkers[0].verdicts(cases)
    return [found[case.id] for case in cases]
