"""The options that several commands share."""

from pathlib import Path
from typing import Annotated, TypeVar

import typer

from opcov.backends.registry import DEFAULT_BACKEND, default_modes
from opcov.records.backends import Settings
from opcov.records.modes import DEFAULT_MODES, MODES, parse_modes
from opcov.records.options import DISCRETE_DTYPES, Scope, Sources, parse_dtype

TARGETS = (
    "file.py[:function], package.module[:function], a .pt2 file, a trace or a folder of traces, "
    "torchvision:NAME, timm:NAME, hf:ID, starter:GLOB, torchbench:GLOB or opinfo:GLOB."
)
OUT = Path("opcov-out")
Modes = Annotated[
    list[str] | None,
    typer.Option(
        "--mode", metavar="M[,M]", help=f"{', '.join(MODES)}. Default: {','.join(DEFAULT_MODES)}."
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
    typer.Option(metavar="DIR", help="A pytorch/xla checkout, to give its lowerings' file:line."),
]
StoredRun = Annotated[Path, typer.Option("--run", metavar="DIR", help="The output of a check.")]
Targets = Annotated[
    list[str] | None,
    typer.Argument(metavar="[TARGET]...", help=f"{TARGETS} Default: the starter set."),
]
Backends = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME[@PYTHON]", help=f"Repeat to compare several. Default: {DEFAULT_BACKEND}."
    ),
]
Dtype = Annotated[
    str | None,
    typer.Option(metavar="D", help="In place of float32: bfloat16, float16, int64 or bool."),
]
Out = Annotated[Path, typer.Option(metavar="DIR", help="Where to write.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Verbose = Annotated[
    bool,
    typer.Option("--verbose", help="Also print what blocks nothing, and how far the check went."),
]
Ops = Annotated[
    list[str] | None, typer.Option(metavar="GLOB", help="Only the calls that reach these ops.")
]
Probe = Annotated[
    bool, typer.Option("--probe", help="Also try neighbours of each call, and hostile values.")
]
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


_Record = TypeVar("_Record")


def record_of(kind: type[_Record], context: typer.Context, **parsed: object) -> _Record:
    """A record from the command's parameters of the same names. Others keep their defaults."""
    given = {name: context.params[name] for name in kind.__annotations__ if name in context.params}
    return kind(**given | parsed)


def sources_of(context: typer.Context) -> Sources:
    checkout = context.params.get("torchbench")
    return record_of(Sources, context, torchbench=Path(checkout) if checkout else None)


def scope_of(context: typer.Context) -> Scope:
    given = context.params
    dtype = parse_dtype(given.get("dtype"))

    def words(name: str) -> tuple[str, ...]:
        return tuple(" ".join(given.get(name) or ()).replace(",", " ").split())

    return record_of(
        Scope,
        context,
        modes=parse_modes(words("mode"), default_modes(given.get("backend") or ())),
        settings=Settings(given.get("x64", False), given.get("matmul_precision"), words("imports")),
        dtype=dtype,
        own_dtype=not given.get("dtype"),
        ops=words("op"),
        whole_model=given.get("whole_model", False) and dtype not in DISCRETE_DTYPES,
    )
