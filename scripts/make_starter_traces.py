"""Rewrite the bundled starter traces, or only those named on the command line."""

import ast
import sys
from dataclasses import replace
from pathlib import Path

from opcov.checking.started_backends import start_backends
from opcov.formats.tracefile import write_trace
from opcov.records.options import Scope, Sources
from opcov.runtime.resources import Resources
from opcov.tracers.loading.weights import NOTE
from opcov.tracers.messages import Target
from opcov.tracers.target_kinds import PythonFile, Starter
from opcov.tracers.zoo import suite

MODELS = Path(__file__).with_name("starter_models.py")
FOLDER = Path(__file__).parent.parent / "tracers" / Starter.name
# These are the zoo's, with every mode.
_FROM_ZOO = {
    "mixtral": "a shrunk Mixtral, a mixture of 8 experts, on a padded batch",
    "llama.generate": "a shrunk Llama's `generate`, greedy and sampled, on a left-padded batch",
}
_MODES = ("eager", "export", "train")


def main(names: list[str]) -> None:
    descriptions = {
        node.name: ast.get_docstring(node) or ""
        for node in ast.parse(MODELS.read_text()).body
        if isinstance(node, ast.FunctionDef) and not node.name.startswith("_")
    } | _FROM_ZOO
    names = names or list(descriptions)
    targets = [
        replace(suite.target_of(f"{suite.NAME}:transformers.{name}"), name=f"{Starter.name}:{name}")
        if name in _FROM_ZOO
        else Target(f"{Starter.name}:{name}", PythonFile.name, str(MODELS), name)
        for name in names
    ]
    with start_backends((), Scope(_MODES, whole_model=False), Resources()) as started:
        traced = started.trace(targets, Sources())
    for name, each in zip(names, traced, strict=True):
        if error := each.trace.modes["eager"].error:
            sys.exit(f"{name}: {error}")
        # These are no user's models, so their own values are kept in place of stand-ins.
        trace = replace(each.original or each.trace, notes=(descriptions[name], NOTE), group=None)
        write_trace(trace, FOLDER / f"{name}.json.xz")


if __name__ == "__main__":
    main(sys.argv[1:])
