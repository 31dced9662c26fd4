"""Rewrite the bundled starter traces, or only those named on the command line."""

import ast
import sys
from dataclasses import replace
from pathlib import Path

from opcov.checking.tracing import trace_models
from opcov.formats.files import scratch_folder
from opcov.formats.tracefile import write_trace
from opcov.records.options import Options
from opcov.tracers.loading.weights import NOTE
from opcov.tracers.messages import STARTER, Target

MODELS = Path(__file__).with_name("starter_models.py")
FOLDER = Path(__file__).parent.parent / "tracers" / STARTER
_MODES = ("eager", "export", "train")


def main(names: list[str]) -> None:
    descriptions = {
        node.name: ast.get_docstring(node) or ""
        for node in ast.parse(MODELS.read_text()).body
        if isinstance(node, ast.FunctionDef) and not node.name.startswith("_")
    }
    names = names or list(descriptions)
    targets = [Target(f"{STARTER}:{name}", "file", str(MODELS), name) for name in names]
    with scratch_folder() as scratch:
        traced = trace_models(targets, Options(modes=_MODES, whole_model=False), scratch)
    for name, each in zip(names, traced, strict=True):
        if error := each.trace.modes["eager"].error:
            sys.exit(f"{name}: {error}")
        write_trace(replace(each.trace, notes=(descriptions[name], NOTE)), FOLDER / f"{name}.json")


if __name__ == "__main__":
    main(sys.argv[1:])
