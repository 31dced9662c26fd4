"""The commands that trace, check and list, once their arguments are parsed."""

import json
import sys
from dataclasses import asdict, replace
from pathlib import Path

from opcov import backends
from opcov.backends.xla_source import XlaSource
from opcov.checking.tracing import refuse_bad_input, trace_models
from opcov.errors import OpcovError, printable
from opcov.formats.files import file_stem, prepare_folder, scratch_folder, write_atomically
from opcov.formats.tracefile import read_trace, write_trace
from opcov.formats.weights import read_weights
from opcov.pipeline import bench, run_check
from opcov.records.options import Options
from opcov.records.traces import Trace
from opcov.reports import coverage as coverage_report
from opcov.reports import ledger
from opcov.reports.tables import to_csv
from opcov.reports.terminal import print_backends, print_next_steps, print_summary
from opcov.results.coverage import coverage as measure_coverage
from opcov.results.summary import trace_row
from opcov.run import Run
from opcov.runtime import environments
from opcov.tracers import targets

_BULKY = ("verdicts", "guidance")
_OTHER_TARGETS = """
Other targets:
  file.py[:function]          the function (default build) returns (module, args[, kwargs])
  package.module[:function]   the same, imported by name
  model.pt2                   a program saved by torch.export.save
  trace.json, folder/         traces written by `opcov trace`
  opinfo:GLOB                 PyTorch's OpInfo samples, each entry as a model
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
    specs = environments.resolve_backends(backend_texts, bool(options.scheduler))
    models = targets.resolve(texts, options.torchbench)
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
    # A shard may hold no model, or only such as have no trace.
    if not options.shard and all(row["verdict"] == "unchecked" for row in document["verdicts"]):
        first = document["models"][0]
        raise OpcovError(f"Nothing could be checked. {first['model']}: {first['reason']}")


def coverage(
    texts: list[str], backend_texts: list[str], options: Options, out: Path, as_json: bool
) -> None:
    specs = environments.resolve_backends(backend_texts, bool(options.scheduler))
    models = targets.resolve(texts)
    prepare_folder(out)
    with bench(specs, options) as started:
        traced = started.trace(models)
        refuse_bad_input(traced)
        traces = [each.trace for each in started.select(traced)]
        found = [measure_coverage(checker, traces) for checker in started.checkers]
        infos = [asdict(checker.describe()) for checker in started.checkers]
    write_atomically(out / "coverage.csv", to_csv(coverage_report.as_table(found)))
    write_atomically(out / "unreached.csv", to_csv(coverage_report.unreached_table(found)))
    print_backends({"backends": infos})
    if as_json:
        print(json.dumps({"format": 1, "coverage": found}))
    else:
        print("\n\n".join(map(coverage_report.as_text, found)))
        print(
            f"\nEvery op is in {printable(str(out / 'coverage.csv'))}, "
            "and unreached.csv has those lowerings."
        )


def trace(texts: list[str], options: Options, out: Path) -> None:
    models = targets.resolve(texts, options.torchbench)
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
    rows = [trace_row(each.trace) for each in traced]
    if totals := list(ledger.totals(rows)):
        write_atomically(out / "ledger.csv", to_csv(ledger.table(rows)))
        print("\n".join(totals))
    refuse_bad_input(traced)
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
    print(f"{'Bundled traces':<44} {'eager':>6} {'export':>6}  (distinct calls)")
    traces = list(map(read_trace, targets.bundled_files().values()))
    for found in traces:
        eager, exported = (len(found.modes[mode].uses) or "-" for mode in ("eager", "export"))
        print(f"  {found.model:<42} {eager:>6} {exported:>6}  {_remark(found)}".rstrip())
    print("", *ledger.totals(list(map(trace_row, traces))), sep="\n")
    print(_OTHER_TARGETS)


def _remark(trace: Trace) -> str:
    if trace.obstacle:
        return f"not traced ({trace.obstacle.cause}). {trace.obstacle.way_out}"
    if trace.group:
        return "approximate config" * trace.approximate
    return trace.notes[0]
