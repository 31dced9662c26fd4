"""The flags of `opcov check` and `opcov run`."""

from pathlib import Path
from typing import Annotated

import typer

from opcov.cli import flags
from opcov.records.options import TIMEOUT, TRACE_TIMEOUT

WholeModelFlag = Annotated[bool, typer.Option(help="Also run each model whole: live, or replayed.")]
WorkaroundFlag = Annotated[
    bool, typer.Option("--workaround", help="With the workaround of the last check in --out.")
]


def check(
    context: typer.Context,
    targets: flags.Targets = None,
    backend: flags.Backends = None,
    mode: flags.Modes = None,
    dtype: flags.Dtype = None,
    out: flags.Out = flags.OUT,
    as_json: flags.Json = False,
    verbose: flags.Verbose = False,
    op: flags.Ops = None,
    probe: flags.Probe = False,
    x64: flags.X64 = False,
    matmul_precision: flags.MatmulPrecision = None,
    imports: flags.Imports = None,
    workaround: WorkaroundFlag = False,
    whole_model: WholeModelFlag = True,
    guides: flags.Guides = True,
    weights: flags.Weights = None,
    xla_source: flags.XlaSource = None,
    pretrained: flags.Pretrained = False,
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
    """Check some models on a backend, call by call and live; rank their blockers."""
    from opcov.cli import commands

    commands.check(context, targets or [])


def run(
    context: typer.Context,
    script: Annotated[Path, typer.Argument(metavar="SCRIPT", help="A Python file, as it is.")],
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[ARG]...", help="Its own.")
    ] = None,
    backend: flags.Backends = None,
    mode: flags.Modes = None,
    dtype: flags.Dtype = None,
    out: flags.Out = flags.OUT,
    as_json: flags.Json = False,
    verbose: flags.Verbose = False,
    op: flags.Ops = None,
    probe: flags.Probe = False,
    x64: flags.X64 = False,
    matmul_precision: flags.MatmulPrecision = None,
    imports: flags.Imports = None,
    workaround: WorkaroundFlag = False,
    whole_model: WholeModelFlag = True,
    guides: flags.Guides = True,
    weights: flags.Weights = None,
    xla_source: flags.XlaSource = None,
    full_size: flags.FullSize = False,
    cache: flags.Cache = True,
    scheduler: flags.Scheduler = None,
    workers: flags.Workers = None,
    timeout: flags.Timeout = TIMEOUT,
    trace_timeout: flags.TraceTimeout = TRACE_TIMEOUT,
    memory: flags.Memory = None,
) -> None:
    """Check what a script does. Default modes: eager, and train if it calls backward()."""
    from opcov.cli import commands

    commands.run_script(context, script, arguments or [])
