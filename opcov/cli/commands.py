"""The commands that trace, check and list, once their arguments are parsed."""

import json
import shlex
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import typer

from opcov.backends.xla_source import XlaSource
from opcov.checking.started_backends import Models, start_backends
from opcov.checking.tracing import refuse_bad_input
from opcov.cli import flags, output_files
from opcov.errors import OpcovError, printable, suggestion
from opcov.formats import runfile
from opcov.formats.files import file_stem, prepare_folder, short_hash, write_atomically
from opcov.formats.tracefile import write_trace
from opcov.formats.weights import read_weights
from opcov.pipeline import run_check
from opcov.records.guidance import Cure
from opcov.records.modes import in_order, program_modes
from opcov.records.options import Scope, Sources, parse_shard
from opcov.records.run import RunRecord
from opcov.reports import coverage as coverage_report
from opcov.reports import ledger
from opcov.reports.run_layout import Layout
from opcov.reports.tables import to_csv
from opcov.reports.terminal import print_backends, print_next_steps, print_summary
from opcov.reports.workaround import cures_of
from opcov.results.coverage import coverage as measure_coverage
from opcov.results.summary import trace_row
from opcov.results.what_ifs import with_rankings, with_sources
from opcov.run import Run
from opcov.runtime.environments import resolve_backends
from opcov.runtime.resources import Resources
from opcov.runtime.sandbox.session import sandbox
from opcov.tracers import targets
from opcov.tracers.messages import Target
from opcov.tracers.target_kinds import Script


def check(context: typer.Context, texts: list[str]) -> None:
    scope, _, sources = _options(context)
    _check(context, scope, lambda: targets.resolve(texts, sources))


def run_script(context: typer.Context, script: Path, arguments: list[str]) -> None:
    if not script.is_file():
        hint = suggestion(str(script), map(str, script.parent.glob("*.py")))
        raise OpcovError(f"{script} is not a file.{hint} Give the path of a Python script.")
    scope, is_default = flags.scope_of(context), not context.params["mode"]
    scope = replace(scope, modes=program_modes(trains=True)) if is_default else scope
    notes = []
    if context.params["scheduler"] and scope.whole_model:
        scope = replace(scope, whole_model=False)
        notes.append("its module was not run on the cluster, where nothing would guard your files")
    location = str(script.resolve())
    with sandbox([location, *arguments]) as box:
        words = tuple(map(box.inside, arguments))
        target = Target(script.stem, Script.name, box.inside(location), arguments=words)

        def finish(run: RunRecord) -> RunRecord:
            run = _with_notes(run, box.note, *notes)
            return _in_traced_modes(run) if is_default else run

        _check(context, scope, lambda: [target], finish)


def _check(
    context: typer.Context,
    scope: Scope,
    find: Callable[[], Models],
    finish: Callable[[RunRecord], RunRecord] = lambda run: run,
) -> None:
    given, (_, resources, sources) = context.params, _options(context)
    shard, out = parse_shard(given.get("shard")), Path(given["out"])
    specs = resolve_backends(given["backend"], bool(resources.scheduler))
    if given["workaround"]:
        scope = replace(scope, settings=replace(scope.settings, cures=_last_cures(out)))
    models = find()
    names = list(map(targets.name_of, models))
    weights = read_weights(Path(given["weights"]), names) if given["weights"] else None
    xla_source = XlaSource(Path(given["xla_source"])) if given["xla_source"] else None
    output_files.refuse_foreign(output_files.of_check(out, names))
    prepare_folder(out)
    output_files.set_run_aside(out)

    def deliver(run: RunRecord) -> None:
        run = finish(run)
        run = with_rankings(run, weights) if weights else run
        run = with_sources(run, xla_source.locate) if xla_source else run
        try:
            Run(run).save(out)
        finally:
            if given["as_json"]:
                print(runfile.encode_run(run, briefly=True).decode(), end="")
                print_backends(run.backends)
            else:
                print_summary(run, given["verbose"])
        if not given["as_json"]:
            print_next_steps(run, out)

    def deliver_part(run: RunRecord) -> None:
        print("opcov: interrupted. Writing what is known so far.", file=sys.stderr)
        deliver(run)
        again = "The same command goes on from here." if resources.cache else ""
        print(printable(f"opcov: this run is partial. {again}{_way_back(out)}"), file=sys.stderr)

    try:
        run, bad_inputs = run_check(
            *(models, specs, scope, resources, sources),
            guides=given["guides"],
            shard=shard,
            if_interrupted=deliver_part,
        )
    except OpcovError as error:
        raise OpcovError(f"{error}{_way_back(out)}") from None
    deliver(run)
    if bad_inputs:
        raise OpcovError(bad_inputs[0] + _way_back(out))
    # A shard may hold no model, or only such as have no trace.
    ran_live = any(row.evidence == "live" for row in run.models)
    if not (shard or ran_live) and all(row.verdict == "unchecked" for row in run.verdicts):
        first = run.models[0]
        raise OpcovError(f"Nothing could be checked. {first.model}: {first.reason}{_way_back(out)}")
    (out / output_files.PREVIOUS).unlink(missing_ok=True)


def _last_cures(out: Path) -> tuple[Cure, ...]:
    """A check that failed has set the last one's results aside."""
    files = filter(Path.exists, (out / runfile.NAME, out / output_files.PREVIOUS))
    for file in files:
        if cures := cures_of(Layout(runfile.read_run(file))):
            return cures
    raise OpcovError(
        f"{out} holds no check whose workaround cures anything. Check the model on torchax "
        "without --workaround first, with guides on."
    )


def _way_back(out: Path) -> str:
    if not (kept := out / output_files.PREVIOUS).exists():
        return ""
    return f" (`opcov report --run {shlex.quote(str(kept))}` brings the last results back.)"


def _with_notes(run: RunRecord, *notes: str) -> RunRecord:
    return replace(run, traces=tuple(replace(t, notes=(*notes, *t.notes)) for t in run.traces))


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
    output_files.refuse_foreign(output_files.in_folder(out, output_files.COVERAGE))
    prepare_folder(out)
    with start_backends(specs, scope, resources) as started:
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


def _trace_files(models: Models) -> dict[str, str]:
    """By model. Names that differ, such as `f:a` and `f-a`, can have one stem."""
    stems = {name: file_stem(name) for name in map(targets.name_of, models)}
    counts = Counter(stems.values())
    return {
        name: f"{stem}.json" if counts[stem] == 1 else f"{stem}-{short_hash(name)}.json"
        for name, stem in stems.items()
    }


def trace(context: typer.Context, texts: list[str], out: Path) -> None:
    scope, resources, sources = _options(context)
    models = targets.resolve(texts, sources)
    files = _trace_files(models)
    patterns = dict.fromkeys(files.values(), output_files.TRACE) | output_files.LEDGER
    output_files.refuse_foreign(output_files.in_folder(out, patterns))
    prepare_folder(out)
    with start_backends((), scope, resources) as started:
        traced = started.trace(models, sources)
    usable = False
    for each in traced:
        if each.bad_input:
            continue
        path = out / files[each.trace.model]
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
