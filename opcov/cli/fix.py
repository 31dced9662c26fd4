"""`opcov fix`."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from opcov.cli import flags
from opcov.errors import OpcovError, printable
from opcov.records.options import TIMEOUT
from opcov.runtime.resources import Resources

if TYPE_CHECKING:
    from opcov.reports.run_layout import Defect, Layout


def fix(
    context: typer.Context,
    op: Annotated[
        str | None, typer.Argument(help="A blocker's aten or torch name, or its id.")
    ] = None,
    everything: Annotated[
        bool, typer.Option("--all", help="One patch with every fix that can be verified.")
    ] = False,
    as_json: flags.Json = False,
    check: Annotated[
        str | None,
        typer.Option(metavar="REF", help="Judge your own edit since REF, and print no patch."),
    ] = None,
    run: flags.StoredRun = flags.OUT,
    backend: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="One of the run's. Default: the first that OP blocks."),
    ] = None,
    workers: flags.Workers = None,
    timeout: flags.Timeout = TIMEOUT,
) -> None:
    """Print a patch for a blocker, or for all of a run's. Exit 1 if no fix was verified."""
    from opcov.fixing.blockers_by_name import backend_to_patch, defects_named
    from opcov.formats.runfile import read_run
    from opcov.reports.run_layout import Layout

    if (op is None) != everything:
        raise OpcovError("Name one blocker, as in `opcov fix aten.index`, or give --all.")
    if check is not None and (everything or as_json):
        raise OpcovError("--check judges your edit to one op. Leave out --all and --json.")
    resources, layout = flags.record_of(Resources, context), Layout(read_run(run))
    if op is None:
        raise typer.Exit(_fix_all(layout, backend_to_patch(layout, backend), resources, as_json))
    defects = defects_named(layout, op, backend)
    if check is not None:
        raise typer.Exit(_check(layout, defects[0], check, resources))
    raise typer.Exit(_fix_one(layout, defects, resources, run if as_json else None))


def _fix_one(
    layout: "Layout", defects: list["Defect"], resources: Resources, json_of: Path | None
) -> int:
    from opcov.fixing.blockers_by_name import failing_cases
    from opcov.fixing.verifying import Fixer
    from opcov.reports import fix_json, patches
    from opcov.reports.fix_instructions import fix_command

    defect, *others = defects
    offer = Fixer(layout, defect.backend, resources, _tell).fix_one(defect)
    if json_of:
        is_shown = bool(offer.calls or offer.unfixed)
        cases = failing_cases(layout, defect) if is_shown else ()
        _print(json.dumps(fix_json.of_one(layout, offer, cases, json_of), indent=2) + "\n")
    else:
        _print(patches.patch(layout, offer))
    if offer.is_verified:
        _tell(f"Verified: the patch cures {defect.first.op}, and passes the gate.")
    else:
        _tell("No fix was verified. The patch holds the failing test, and says where to edit.")
    for other in (each for each in others if each.is_patchable):
        where = other.first.source or other.first.severity
        _tell(f"Another defect goes by that name ({where}): {fix_command(layout, other)}")
    return 0 if offer.is_verified else 1


def _fix_all(layout: "Layout", backend: str, resources: Resources, as_json: bool) -> int:
    from opcov.fixing.verifying import Fixer
    from opcov.reports import fix_json, patches

    offer = Fixer(layout, backend, resources, _tell).fix_all()
    if as_json:
        _print(json.dumps(fix_json.of_all(layout, offer), indent=2) + "\n")
    elif offer.is_verified:
        _print(patches.patch(layout, offer))
    for line in patches.outcome(layout, offer):
        _tell(line)
    return 0 if offer.is_verified else 1


def _check(layout: "Layout", defect: "Defect", ref: str, resources: Resources) -> int:
    from opcov.fixing.own_edit import judge_edit
    from opcov.gate.result import EXIT_STATUS
    from opcov.reports.gate import in_brief

    op, found = defect.first.op, judge_edit(layout, defect, ref, resources)
    if isinstance(found, str):
        print(printable(f"Not done: {op} is not cured. {found}"))
        return 1
    if found.answer == "passed":
        print(printable(f"Verified: your edit cures {op}, and passes the gate."))
    else:
        print(printable(f"Not done, though the failing calls of {op} pass. {in_brief(found)}"))
        print(printable(f"For all that the gate found, with repros: opcov gate --base {ref}"))
    return EXIT_STATUS[found.answer]


def _print(text: str) -> None:
    """A patch must keep its line endings."""
    sys.stdout.buffer.write(text.encode())
    sys.stdout.flush()


def _tell(text: str) -> None:
    print(printable(text), file=sys.stderr)
