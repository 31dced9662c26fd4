"""The flags of `opcov gate`."""

from pathlib import Path
from typing import Annotated

import typer

from opcov.cli import flags
from opcov.records.options import TIMEOUT, TRACE_TIMEOUT, parse_shard
from opcov.runtime.resources import Resources


def gate(
    context: typer.Context,
    targets: Annotated[
        list[str] | None,
        typer.Argument(metavar="[TARGET]...", help="As for check. Default: the baseline's."),
    ] = None,
    baseline: Annotated[Path | None, typer.Option(metavar="FILE", help="What to expect.")] = None,
    update: Annotated[bool, typer.Option("--update", help="Record the baseline.")] = False,
    against: Annotated[
        str | None,
        typer.Option(metavar="BACKEND@PYTHON", help="Expect what this other build does."),
    ] = None,
    allow_stale: Annotated[
        bool, typer.Option("--allow-stale", help="Only warn of a known failure that now passes.")
    ] = False,
    markdown: Annotated[Path | None, typer.Option(metavar="FILE", help="Write Markdown.")] = None,
    junit: Annotated[Path | None, typer.Option(metavar="FILE", help="Write JUnit XML.")] = None,
    backend: flags.Backends = None,
    mode: flags.Modes = None,
    dtype: flags.Dtype = None,
    out: flags.Out = flags.OUT,
    op: flags.Ops = None,
    probe: flags.Probe = False,
    x64: flags.X64 = False,
    matmul_precision: flags.MatmulPrecision = None,
    imports: flags.Imports = None,
    guides: flags.Guides = True,
    samples: flags.Samples = None,
    torchbench: flags.Torchbench = None,
    torchbench_python: flags.TorchbenchPython = None,
    full_size: flags.FullSize = False,
    cache: flags.Cache = True,
    shard: flags.Shard = None,
    scheduler: flags.Scheduler = None,
    workers: flags.Workers = None,
    timeout: flags.Timeout = TIMEOUT,
    trace_timeout: flags.TraceTimeout = TRACE_TIMEOUT,
    memory: flags.Memory = None,
) -> None:
    """Exit 1 if a backend is worse than its baseline, or the baseline is stale."""
    from opcov.cli.gate import Request, run_gate

    scope, resources = flags.scope_of(context), flags.record_of(Resources, context)
    given = (targets or [], backend or [], scope.modes if mode else (), scope, resources)
    files = (out, baseline, update, against, allow_stale, markdown, junit)
    more = (flags.sources_of(context), parse_shard(shard), guides)
    if not run_gate(Request(*(*given, *more, *files))):
        raise typer.Exit(1)
