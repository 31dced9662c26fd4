"""The command line. Commands import what they need when they run, to keep `--help` quick."""

import gc
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from opcov import __version__
from opcov.backends.versions import VERSION_SETS
from opcov.cli import flags
from opcov.cli.check_flags import check, run
from opcov.cli.fix import fix
from opcov.cli.gate_flags import GateCommand, gate
from opcov.cli.streams import guard_streams
from opcov.errors import OpcovError, printable
from opcov.records.options import TIMEOUT, TRACE_TIMEOUT

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
env_app = typer.Typer(
    no_args_is_help=True, rich_markup_mode=None, help="Manage backend interpreters."
)
app.add_typer(env_app, name="env")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"opcov {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Find the operators that stop real models on a PyTorch backend, and which to fix first."""


app.command()(check)
# Whatever follows the script is the script's.
app.command(context_settings={"allow_interspersed_args": False})(run)
app.command(cls=GateCommand)(gate)
app.command()(fix)


@app.command()
def coverage(
    context: typer.Context,
    targets: flags.Targets = None,
    backend: flags.Backends = None,
    mode: flags.Modes = None,
    dtype: flags.Dtype = None,
    out: flags.Out = flags.OUT,
    as_json: flags.Json = False,
    x64: flags.X64 = False,
    imports: flags.Imports = None,
    samples: flags.Samples = None,
    cache: flags.Cache = True,
    scheduler: flags.Scheduler = None,
    workers: flags.Workers = None,
    timeout: flags.Timeout = TIMEOUT,
    memory: flags.Memory = None,
) -> None:
    """List how a backend provides each op, and whether it was seen to be right."""
    from opcov.cli import commands

    commands.coverage(context, targets or [], out, as_json)


@app.command()
def trace(
    context: typer.Context,
    targets: Annotated[list[str], typer.Argument(metavar="TARGET...", help=flags.TARGETS)],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where to write the traces.")],
    mode: flags.Modes = None,
    dtype: flags.Dtype = None,
    pretrained: flags.Pretrained = False,
    samples: flags.Samples = None,
    torchbench: flags.Torchbench = None,
    torchbench_python: flags.TorchbenchPython = None,
    workers: flags.Workers = None,
    trace_timeout: flags.TraceTimeout = TRACE_TIMEOUT,
    memory: flags.Memory = None,
) -> None:
    """Store traces to check later or elsewhere."""
    from opcov.cli import commands

    commands.trace(context, targets, out)


@app.command()
def merge(
    shards: Annotated[list[Path], typer.Argument(metavar="DIR...", help="Each shard's output.")],
    out: flags.Out = flags.OUT,
) -> None:
    """Join the shards of a check into one run."""
    from opcov.cli import stored_runs

    stored_runs.merge(shards, out)


@app.command()
def guide(model: str, run: flags.StoredRun = flags.OUT) -> None:
    """Show what to fix for one model, in order."""
    from opcov.cli import stored_runs

    stored_runs.guide(model, run)


@app.command()
def report(
    run: flags.StoredRun = flags.OUT,
    weights: flags.Weights = None,
    xla_source: flags.XlaSource = None,
    verbose: flags.Verbose = False,
) -> None:
    """Write a stored run's page, tables and guides again. No backend is needed."""
    from opcov.cli import stored_runs

    stored_runs.report(run, weights, xla_source, verbose)


@app.command()
def whatif(
    ops: Annotated[list[str], typer.Argument(metavar="OP...", help="Op names or globs.")],
    run: flags.StoredRun = flags.OUT,
) -> None:
    """Show which models would run if these ops were fixed."""
    from opcov.cli import stored_runs

    stored_runs.what_if(ops, run)


@app.command()
def diff(
    run_a: Annotated[str, typer.Argument(help="An output folder, or FOLDER:BACKEND.")],
    run_b: Annotated[str, typer.Argument(help="The same, for the later side.")],
) -> None:
    """Show what was fixed and broken between two runs or two backends."""
    from opcov.cli import stored_runs

    stored_runs.diff(run_a, run_b)


@app.command()
def backends() -> None:
    """Start each backend, and list its interpreter, or why it does not start."""
    from opcov.cli import listings

    listings.list_backends()


@app.command()
def models(
    glob: Annotated[str | None, typer.Argument(help="List only the names that match.")] = None,
) -> None:
    """List the bundled traces and the other forms of target."""
    from opcov.cli import listings

    if glob:
        listings.list_matching(glob)
    else:
        listings.list_models()


@env_app.command()
def create(name: Annotated[str, typer.Argument(help=", ".join(VERSION_SETS))]) -> None:
    """Build an interpreter with a tested set of versions."""
    from opcov.runtime.environments import create_environment

    print(create_environment(name))


def main() -> None:
    # Leave by the same orderly path as Ctrl-C, which removes scratch files.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    guard_streams()
    # Reading traces makes millions of objects that last, which each collection would go over.
    gc.set_threshold(200_000)
    try:
        app(prog_name="opcov")
    except OpcovError as error:
        print(f"opcov: {printable(str(error))[:1000]}", file=sys.stderr)
        sys.exit(2)
