"""`opcov fix`."""

import sys
from typing import Annotated

import typer

from opcov.cli import flags
from opcov.errors import printable
from opcov.records.options import TIMEOUT
from opcov.runtime.resources import Resources


def fix(
    context: typer.Context,
    op: Annotated[str, typer.Argument(help="A blocker's aten or torch name, or its id.")],
    run: flags.StoredRun = flags.OUT,
    backend: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="One of the run's. Default: the first that OP blocks."),
    ] = None,
    workers: flags.Workers = None,
    timeout: flags.Timeout = TIMEOUT,
) -> None:
    """Print a patch for a blocker. Exit 1 if it holds only the failing test, and no fix."""
    from opcov.fixing.choosing import defects_named
    from opcov.fixing.verifying import Fixer
    from opcov.formats.runfile import read_run
    from opcov.reports.layout import Layout
    from opcov.reports.repairs import fix_command

    resources, layout = flags.record_of(Resources, context), Layout(read_run(run))
    defect, *others = defects_named(layout, op, backend)
    offer = Fixer(layout, defect, resources, _tell).offer()
    sys.stdout.buffer.write(offer.patch.encode())
    sys.stdout.flush()
    if offer.is_verified:
        _tell(f"Verified: the patch cures {defect.first.op}, and passes the gate.")
    else:
        _tell("No fix was verified. The patch holds the failing test, and says where to edit.")
    for other in (each for each in others if each.is_patchable):
        where = other.first.source or other.first.severity
        _tell(f"Another defect goes by that name ({where}): {fix_command(layout, other)}")
    raise typer.Exit(0 if offer.is_verified else 1)


def _tell(text: str) -> None:
    print(printable(text), file=sys.stderr)
