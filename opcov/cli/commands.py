"""The commands that trace, check and list, once their arguments are parsed."""

import json
import sys
from pathlib import Path

import typer

from opcov.backends.xla_source import XlaSource
from opcov.checking.bench import bench
from opcov.checking.tracing import refuse_bad_input
from opcov.cli import flags
from opcov.errors import OpcovError, printable
from opcov.formats.files import file_stem, prepare_folder, write_atomically
from opcov.formats.runfile import encode_run
from opcov.formats.tracefile import write_trace
from opcov.formats.weights import read_weights
from opcov.pipeline import run_check
from opcov.records.options import Scope, Sources, parse_shard
from opcov.reports import coverage as coverage_report
from opcov.reports import ledger
from opcov.reports.tables import to_csv
from opcov.reports.terminal import print_backends, print_next_steps, print_summary
from opcov.results.coverage import coverage as measure_coverage
from opcov.results.planning import with_rankings, with_sources
from opcov.results.summary import trace_row
from opcov.run import Run
from opcov.runtime.environments import resolve_backends
from opcov.runtime.resources import Resources
from opcov.tracers import targets


def check(
    context: typer.Context,
    texts: list[str],
    out: Path,
    as_json: bool,
    weights: Path | None,
    xla_checkout: Path | None,
) -> None:
    scope, resources, sources = _options(context)
    shard, guides = parse_shard(context.params["shard"]), context.params["guides"]
    specs = resolve_backends(context.params["backend"], bool(resources.scheduler))
    models = targets.resolve(texts, sources)
    weighting = read_weights(weights, map(targets.name_of, models)) if weights else None
    xla_source = XlaSource(xla_checkout) if xla_checkout else None
    prepare_folder(out)
    run, bad_inputs = run_check(
        models, specs, scope, resources, sources, guides=guides, shard=shard
    )
    run = with_rankings(run, weighting) if weighting else run
    run = with_sources(run, xla_source.locate) if xla_source else run
    try:
        Run(run).save(out)
    finally:
        if as_json:
            print(encode_run(run, briefly=True).decode(), end="")
            print_backends(run.backends)
        else:
            print_summary(run)
    if not as_json:
        print_next_steps(run, out)
    if bad_inputs:
        raise OpcovError(bad_inputs[0])
    # A shard may hold no model, or only such as have no trace.
    if not shard and all(row.verdict == "unchecked" for row in run.verdicts):
        first = run.models[0]
        raise OpcovError(f"Nothing could be checked. {first.model}: {first.reason}")


def _options(context: typer.Context) -> tuple[Scope, Resources, Sources]:
    return flags.scope_of(context), flags.record_of(Resources, context), flags.sources_of(context)


def coverage(context: typer.Context, texts: list[str], out: Path, as_json: bool) -> None:
    scope, resources, sources = _options(context)
    specs = resolve_backends(context.params["backend"], bool(resources.scheduler))
    models = targets.resolve(texts)
    prepare_folder(out)
    with bench(specs, scope, resources) as started:
        traced = started.trace(models, sources)
        refuse_bad_input(traced)
        traces = [each.trace for each in started.select(traced)]
        found = [measure_coverage(checker, traces) for checker in started.checkers]
        infos = [checker.describe() for checker in started.checkers]
    write_atomically(out / "coverage.csv", to_csv(coverage_report.as_table(found)))
    write_atomically(out / "unreached.csv", to_csv(coverage_report.unreached_table(found)))
    print_backends(infos)
    if as_json:
        print(json.dumps({"format": 1, "coverage": found}, default=vars))
    else:
        print("\n\n".join(map(coverage_report.as_text, found)))
        print(
            f"\nEvery op is in {printable(str(out / 'coverage.csv'))}, "
            "and unreached.csv has those lowerings."
        )


def trace(context: typer.Context, texts: list[str], out: Path) -> None:
    scope, resources, sources = _options(context)
    models = targets.resolve(texts, sources)
    prepare_folder(out)
    with bench((), scope, resources) as started:
        traced = started.trace(models, sources)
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
