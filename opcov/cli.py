"""The command line. Commands import what they need when they run, to keep `--help` quick."""

import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from opcov import __version__
from opcov.errors import OpcovError, printable
from opcov.options import TIMEOUT, TRACE_TIMEOUT, Options, parse_modes
from opcov.records import Settings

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

_TARGETS = (
    "file.py[:function], package.module[:function], a .pt2 file, a trace or a folder of traces, "
    "torchvision:NAME, timm:NAME, hf:ID or starter:GLOB."
)
Modes = Annotated[
    list[str] | None,
    typer.Option("--mode", metavar="M[,M]", help="eager, export or both (the default)."),
]
Pretrained = Annotated[
    bool,
    typer.Option("--pretrained", help="Download real weights for torchvision:, timm: and hf:."),
]
Workers = Annotated[
    int | None,
    typer.Option(metavar="N", help="Processes to run at once. Default: one for each core."),
]
TraceTimeout = Annotated[
    float, typer.Option(metavar="SECONDS", help="Time to build a model, and to trace each mode.")
]
Memory = Annotated[
    float | None,
    typer.Option(metavar="GIB", help="Memory for each process. Default: a share of the machine's."),
]


Weights = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="A CSV of model and weight. Other models weigh 1."),
]
XlaSource = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="A pytorch/xla checkout, to give torch_xla's file:line."),
]
StoredRun = Annotated[Path, typer.Option("--run", metavar="DIR", help="The output of a check.")]
_OUT = Path("opcov-out")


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


@app.command()
def check(
    targets: Annotated[
        list[str] | None,
        typer.Argument(metavar="[TARGET]...", help=f"{_TARGETS} Default: the starter set."),
    ] = None,
    backend: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME[@PYTHON]", help="Repeat to compare several. Default: torchax."),
    ] = None,
    mode: Modes = None,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where to write.")] = _OUT,
    as_json: Annotated[bool, typer.Option("--json", help="Print the run as JSON.")] = False,
    x64: Annotated[bool, typer.Option("--x64", help="Keep 64-bit types on JAX backends.")] = False,
    matmul_precision: Annotated[
        str | None, typer.Option(metavar="P", help="default, high or highest.")
    ] = None,
    whole_model: Annotated[bool, typer.Option(help="Also replay each model as a whole.")] = True,
    guides: Annotated[bool, typer.Option(help="Look for triggers, repros and cures.")] = True,
    weights: Weights = None,
    xla_source: XlaSource = None,
    pretrained: Pretrained = False,
    workers: Workers = None,
    timeout: Annotated[float, typer.Option(metavar="SECONDS", help="Time for one call.")] = TIMEOUT,
    trace_timeout: TraceTimeout = TRACE_TIMEOUT,
    memory: Memory = None,
) -> None:
    """Check every call of some models on a backend, and rank what blocks them."""
    from opcov import commands

    options = Options(
        modes=parse_modes(mode or []),
        settings=Settings(x64, matmul_precision),
        whole_model=whole_model,
        guides=guides,
        pretrained=pretrained,
        workers=workers,
        timeout=timeout,
        trace_timeout=trace_timeout,
        memory_gib=memory,
    )
    commands.check(targets or [], backend or [], options, out, as_json, weights, xla_source)


@app.command()
def trace(
    targets: Annotated[list[str], typer.Argument(metavar="TARGET...", help=_TARGETS)],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where to write the traces.")],
    mode: Modes = None,
    pretrained: Pretrained = False,
    workers: Workers = None,
    trace_timeout: TraceTimeout = TRACE_TIMEOUT,
    memory: Memory = None,
) -> None:
    """Store traces to check later or elsewhere. They can hold small weights and token ids."""
    from opcov import commands

    options = Options(
        modes=parse_modes(mode or []),
        whole_model=False,
        pretrained=pretrained,
        workers=workers,
        trace_timeout=trace_timeout,
        memory_gib=memory,
    )
    commands.trace(targets, options, out)


@app.command()
def guide(model: str, run: StoredRun = _OUT) -> None:
    """Show what to fix for one model, in order."""
    from opcov import stored

    stored.guide(model, run)


@app.command()
def report(run: StoredRun = _OUT, weights: Weights = None, xla_source: XlaSource = None) -> None:
    """Write a stored run's page, tables and guides again. No backend is needed."""
    from opcov import stored

    stored.report(run, weights, xla_source)


@app.command()
def whatif(
    ops: Annotated[list[str], typer.Argument(metavar="OP...", help="Op names or globs.")],
    run: StoredRun = _OUT,
) -> None:
    """Show which models would run if these ops were fixed."""
    from opcov import stored

    stored.what_if(ops, run)


@app.command()
def diff(
    run_a: Annotated[str, typer.Argument(help="An output folder, or FOLDER:BACKEND.")],
    run_b: Annotated[str, typer.Argument(help="The same, for the later side.")],
) -> None:
    """Show what was fixed and broken between two runs or two backends."""
    from opcov import stored

    stored.diff(run_a, run_b)


@app.command()
def backends() -> None:
    """List the backends and the interpreter that each would run under."""
    from opcov import commands

    commands.list_backends()


@app.command()
def models() -> None:
    """List the bundled traces and the other forms of target."""
    from opcov import commands

    commands.list_models()


@env_app.command()
def create(name: Annotated[str, typer.Argument(help="torchax, torch_xla2 or torch_xla.")]) -> None:
    """Build an interpreter with the tested versions of a backend."""
    from opcov.environments import create_environment

    print(create_environment(name))


def main() -> None:
    # Leave by the same orderly path as Ctrl-C, which removes scratch files.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        app(prog_name="opcov")
    except OpcovError as error:
        print(f"opcov: {printable(str(error))}", file=sys.stderr)
        sys.exit(2)
