"""The commands that trace, check and list, once their arguments are parsed."""

import json
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import typer

from opcov.backends.xla_source import XlaSource
from opcov.checking.bench import Models, bench
from opcov.checking.tracing import refuse_bad_input
from opcov.cli import flags
from opcov.errors import OpcovError, printable, suggestion
from opcov.formats.files import file_stem, prepare_folder, write_atomically
from opcov.formats.runfile import encode_run
from opcov.formats.tracefile import write_trace
from opcov.formats.weights import read_weights
from opcov.pipeline import run_check
from opcov.records.modes import in_order, program_modes
from opcov.records.options import Scope, Sources, parse_shard
from opcov.records.run import RunRecord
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
from opcov.tracers.kinds import Script
from opcov.tracers.messages import Target


def check(context: typer.Context, texts: list[str]) -> None:
    scope, _, sources = _options(context)
    _check(context, scope, lambda: targets.resolve(texts, sources))


def run_script(context: typer.Context, script: Path, arguments: list[str]) -> None:
    if not script.is_file():
        hint = suggestion(str(script), map(str, script.parent.glob("*.py")))
        raise OpcovError(f"{script} is not a file.{hint} Give the path of a Python script.")
    target = Target(script.stem, Script.name, str(script.resolve()), arguments=tuple(arguments))
    scope, is_default = flags.scope_of(context), not context.params["mode"]
    scope = replace(scope, modes=program_modes(trains=True)) if is_default else scope
    _check(context, scope, lambda: [target], only_traced_modes=is_default)


def _check(
    context: typer.Context,
    scope: Scope,
    find: Callable[[], Models],
    only_traced_modes: bool = False,
) -> None:
    given, (_, resources, sources) = context.params, _options(context)
    shard, out = parse_shard(given.get("shard")), Path(given["out"])
    specs = resolve_backends(given["backend"], bool(resources.scheduler))
    models = find()
    names = list(map(targets.name_of, models))
    weights = read_weights(Path(given["weights"]), names) if given["weights"] else None
    xla_source = XlaSource(Path(given["xla_source"])) if given["xla_source"] else None
    prepare_folder(out)
    run, bad_inputs = run_check(
        models, specs, scope, resources, sources, guides=given["guides"], shard=shard
    )
    run = _in_traced_modes(run) if only_traced_modes else run
    run = with_rankings(run, weights) if weights else run
    run = with_sources(run, xla_source.locate) if xla_source else run
    try:
        Run(run).save(out)
    finally:
        if given["as_json"]:
            print(encode_run(run, briefly=True).decode(), end="")
            print_backends(run.backends)
        else:
            print_summary(run)
    if not given["as_json"]:
        print_next_steps(run, out)
    if bad_inputs:
        raise OpcovError(bad_inputs[0])
    # A shard may hold no model, or only such as have no trace.
    ran_live = any(row.evidence == "live" for row in run.models)
    if not (shard or ran_live) and all(row.verdict == "unchecked" for row in run.verdicts):
        first = run.models[0]
        raise OpcovError(f"Nothing could be checked. {first.model}: {first.reason}")


def _in_traced_modes(run: RunRecord) -> RunRecord:
    """A script that does not train is not `untraced` in a mode that nobody asked for."""
    modes = in_order({row.mode for row in run.models if row.status != "untraced"}) or run.modes[:1]
    models = tuple(row for row in run.models if row.mode in modes)
    return replace(run, modes=modes, options=replace(run.options, modes=modes), models=models)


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
