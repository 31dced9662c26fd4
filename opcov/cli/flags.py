"""The options that several commands share."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from opcov.records.backends import Settings
from opcov.records.options import (
    TIMEOUT,
    TRACE_TIMEOUT,
    Options,
    parse_dtype,
    parse_modes,
    parse_shard,
)

TARGETS = (
    "file.py[:function], package.module[:function], a .pt2 file, a trace or a folder of traces, "
    "torchvision:NAME, timm:NAME, hf:ID, starter:GLOB, torchbench:GLOB or opinfo:GLOB."
)
Modes = Annotated[
    list[str] | None,
    typer.Option(
        "--mode", metavar="M[,M]", help="eager, export, jit, train. Default: the first two."
    ),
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
Targets = Annotated[
    list[str] | None,
    typer.Argument(metavar="[TARGET]...", help=f"{TARGETS} Default: the starter set."),
]
Backends = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME[@PYTHON]", help="Repeat to compare several. Default: torchax."),
]
Dtype = Annotated[
    str | None, typer.Option(metavar="D", help="Cast the models to bfloat16 or float16.")
]
Out = Annotated[Path, typer.Option(metavar="DIR", help="Where to write.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Ops = Annotated[
    list[str] | None, typer.Option(metavar="GLOB", help="Only the calls that reach these ops.")
]
Probe = Annotated[bool, typer.Option("--probe", help="Also try neighbours of each call.")]
X64 = Annotated[bool, typer.Option("--x64", help="Keep 64-bit types on JAX backends.")]
MatmulPrecision = Annotated[str | None, typer.Option(metavar="P", help="default, high or highest.")]
Imports = Annotated[
    list[str] | None,
    typer.Option("--import", metavar="MODULE", help="Import this first, to register a device."),
]
Guides = Annotated[bool, typer.Option(help="Look for triggers, repros and cures.")]
Samples = Annotated[
    int | None, typer.Option(metavar="N", help="The most samples to take from an OpInfo entry.")
]
Torchbench = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Trace torchbench: targets from this checkout.")
]
TorchbenchPython = Annotated[
    str | None, typer.Option(metavar="PYTHON", help="The interpreter that has its requirements.")
]
FullSize = Annotated[bool, typer.Option("--full-size", help="Run large calls at their own size.")]
Cache = Annotated[bool, typer.Option(help="Reuse the verdicts that nothing has outdated.")]
Shard = Annotated[
    str | None, typer.Option(metavar="I/N", help="Take every Nth model, from the Ith.")
]
Scheduler = Annotated[
    str | None, typer.Option(metavar="ADDRESS", help="Run the backend on this Dask cluster.")
]
Timeout = Annotated[float, typer.Option(metavar="SECONDS", help="Time for one call.")]

_PLAIN = ("workers", "samples", "torchbench_python", "scheduler")
_SWITCHES = ("whole_model", "guides", "pretrained", "full_size", "probe", "cache")


def as_options(given: Mapping[str, Any]) -> Options:
    """From a command's parameters by name. Those that it lacks keep their defaults."""

    def words(name: str) -> tuple[str, ...]:
        return tuple(
            word for text in given.get(name) or () for word in text.replace(",", " ").split()
        )

    return Options(
        modes=parse_modes(given.get("mode") or ()),
        settings=Settings(given.get("x64", False), given.get("matmul_precision"), words("imports")),
        timeout=given.get("timeout", TIMEOUT),
        trace_timeout=given.get("trace_timeout", TRACE_TIMEOUT),
        memory_gib=given.get("memory"),
        dtype=parse_dtype(given.get("dtype")),
        torchbench=Path(given["torchbench"]) if given.get("torchbench") else None,
        ops=words("op"),
        shard=parse_shard(given.get("shard")),
        **{name: given[name] for name in (*_PLAIN, *_SWITCHES) if name in given},
    )
