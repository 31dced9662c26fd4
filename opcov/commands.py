"""The commands that trace, check and list, once their arguments are parsed."""

import json
import sys
from dataclasses import replace
from pathlib import Path

from opcov import backends, environments
from opcov.errors import OpcovError, printable
from opcov.files import file_stem, prepare_folder, scratch_folder
from opcov.options import Options
from opcov.pipeline import run_check
from opcov.reports.terminal import print_backends, print_next_steps, print_summary
from opcov.run import Run
from opcov.tracefile import read_trace, write_trace
from opcov.tracers import targets
from opcov.tracing import trace_models
from opcov.weights import read_weights
from opcov.xla_source import XlaSource

_BULKY = ("verdicts", "guidance")
_OTHER_TARGETS = """
Other targets:
  file.py[:function]          the function (default build) returns (module, args[, kwargs])
  package.module[:function]   the same, imported by name
  model.pt2                   a program saved by torch.export.save
  trace.json, folder/         traces written by `opcov trace`
  torchvision:NAME  timm:NAME  hf:ID"""


def check(
    texts: list[str],
    backend_texts: list[str],
    options: Options,
    out: Path,
    as_json: bool,
    weights: Path | None,
    xla_checkout: Path | None,
) -> None:
    specs = environments.resolve_backends(backend_texts)
    models = targets.resolve(texts)
    if weights:
        options = replace(options, weights=read_weights(weights, map(targets.name_of, models)))
    xla_source = XlaSource(xla_checkout) if xla_checkout else None
    prepare_folder(out)
    outcome = run_check(models, specs, options)
    document = outcome.document
    if xla_source:
        xla_source.annotate(document)
    try:
        Run(document).save(out)
    finally:
        if as_json:
            print(json.dumps({key: document[key] for key in document if key not in _BULKY}))
            print_backends(document)
        else:
            print_summary(document)
    if not as_json:
        print_next_steps(document, out)
    if outcome.bad_inputs:
        raise OpcovError(outcome.bad_inputs[0])
    if all(row["verdict"] == "unchecked" for row in document["verdicts"]):
        first = document["models"][0]
        raise OpcovError(f"Nothing could be checked. {first['model']}: {first['reason']}")


def trace(texts: list[str], options: Options, out: Path) -> None:
    models = targets.resolve(texts)
    prepare_folder(out)
    with scratch_folder() as scratch:
        traced = trace_models(models, options, scratch)
    usable = False
    for each in traced:
        if each.bad_input:
            continue
        path = out / f"{file_stem(each.trace.model)}.json"
        recordings = each.trace.modes
        failed = all(recording.error for recording in recordings.values())
        usable |= not failed
        # A failure is stored so that the model stays in reports, but never over an earlier trace.
        kept = failed and path.exists()
        if not kept:
            write_trace(each.trace, path)
        parts = [f"{mode}: {r.error or f'{len(r.uses)} cases'}" for mode, r in recordings.items()]
        print(printable(f"{path}{' (left as it was)' if kept else ''}  {'; '.join(parts)}"))
    if problem := next((each.bad_input for each in traced if each.bad_input), None):
        raise OpcovError(problem)
    if not usable:
        raise OpcovError("No model could be traced. The causes are above.")
    print(
        "Traces can hold small weights and token ids: look before you share one.", file=sys.stderr
    )


def list_backends() -> None:
    for name in backends.adapters():
        python = environments.find_interpreter(name)
        print(printable(f"{name:<12} {python or f'not installed: run `opcov env create {name}`'}"))
    print(f"{'device:NAME':<12} any torch device; device:cpu is the control that must always pass")


def list_models() -> None:
    print(f"{'Bundled traces':<30} {'eager':>6} {'export':>6}  (distinct calls)")
    for name, path in targets.starter_files().items():
        found = read_trace(path)
        eager, exported = (len(found.modes[mode].uses) or "-" for mode in ("eager", "export"))
        print(f"  {name:<28} {eager:>6} {exported:>6}  {found.notes[0]}")
    print(_OTHER_TARGETS)
