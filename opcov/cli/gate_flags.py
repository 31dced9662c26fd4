"""The flags of `opcov gate`."""

import contextlib
import math
import time
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from opcov.cli import flags
from opcov.errors import OpcovError
from opcov.records.options import TIMEOUT, TRACE_TIMEOUT, parse_shard, require_positive
from opcov.runtime.resources import Resources

_FOR_CHANGES = ("fail_untested", "run")
_FOR_MODELS = (
    *("targets", "baseline", "update", "allow_stale", "mode", "dtype", "samples", "full_size"),
    *("torchbench", "torchbench_python", "shard", "scheduler"),
)


class GateCommand(TyperCommand):
    """Removes the last gate's reports first of all, so that no way of failing leaves them."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        lenient = type(ctx)(self, resilient_parsing=True, ignore_unknown_options=True)
        given = self.make_parser(lenient).parse_args(list(args))[0]
        if not (ctx.resilient_parsing or given.get("help") or given.get("update")):
            _remove_reports(given)
        return super().parse_args(ctx, args)


def _remove_reports(given: dict[str, Any]) -> None:
    from opcov.cli import output_files

    out, markdown, junit = (
        Path(given[name]) if isinstance(given.get(name), str) else None
        for name in ("out", "markdown", "junit")
    )
    has_base = isinstance(given.get("base"), str) or given.get("watch") is True
    has_base &= not isinstance(given.get("baseline"), str)
    output_files.remove_own(
        output_files.of_gate(out or (None if has_base else flags.OUT), markdown, junit)
    )
    if has_base and not out:
        from opcov.cli.gate_base import default_out

        # Outside a repository there is no such folder, as the gate will say.
        with contextlib.suppress(OpcovError):
            output_files.remove_own(output_files.of_gate(default_out(), None, None))


def gate(
    context: typer.Context,
    targets: Annotated[
        list[str] | None,
        typer.Argument(metavar="[TARGET]...", help="As for check. Default: the baseline's."),
    ] = None,
    base: Annotated[
        str | None,
        typer.Option(metavar="REF", help="Test what the work tree changes against this git ref."),
    ] = None,
    watch: Annotated[
        bool,
        typer.Option("--watch", help="Gate again on every save. --base defaults to HEAD."),
    ] = False,
    budget: Annotated[
        float | None,
        typer.Option(
            metavar="SECONDS", help="Begin no case after this. The gate is then inconclusive."
        ),
    ] = None,
    fail_untested: Annotated[
        bool, typer.Option("--fail-untested", help="With --base, exit 1 for lines that never ran.")
    ] = False,
    run: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help=f"With --base, the last check. Default: {flags.OUT}."),
    ] = None,
    as_json: flags.Json = False,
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
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help=f"Default: {flags.OUT}, or with --base the cache folder."),
    ] = None,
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
    """Compare a backend with a git ref, another build or a baseline.

    The exit status is 0 if it passes, 1 if it fails, and 3 if something was not tested.
    """
    from opcov.cli.gate import run_gate
    from opcov.cli.gate_request import Request
    from opcov.reports.gate_output import Places

    require_positive("budget", budget)
    scope = flags.scope_of(context)
    if watch:
        _refuse(context, ("against", *_FOR_MODELS), "does not go with --watch. Leave it out.")
        base = base or "HEAD"
    if base is None:
        _refuse(context, _FOR_CHANGES, "goes with --base REF. Add that, or leave it out.")
    elif baseline is None:
        from opcov.cli.gate_base import default_out

        _refuse(context, _FOR_MODELS, "does not go with --base, which picks its own cases.")
        out = out or default_out()
    request = flags.record_of(
        Request,
        context,
        base=base,
        baseline=baseline,
        targets=targets or [],
        backends=backend or [],
        modes=scope.modes if mode else (),
        scope=scope,
        resources=flags.record_of(Resources, context),
        sources=flags.sources_of(context),
        shard=parse_shard(shard),
        run=run,
        deadline=time.time() + (budget or math.inf),
        places=Places(out or flags.OUT, markdown, junit, as_json),
    )
    if watch and base:
        from opcov.cli import gate_watch

        gate_watch.watch(base, request, budget or math.inf)
    raise typer.Exit(run_gate(request))


def _refuse(context: typer.Context, names: tuple[str, ...], why: str) -> None:
    for parameter in context.command.params:
        name = parameter.name or ""
        if name in names and (context.params[name] or None) != (parameter.default or None):
            flag = parameter.opts[0]
            raise OpcovError(f"{flag if flag.startswith('-') else 'A target'} {why}")
