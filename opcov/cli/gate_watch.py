"""`opcov gate --watch`: the gate again on every save, with its processes kept in between."""

import contextlib
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from opcov.cli import output_files
from opcov.cli.gate_base import find_checkout, last_run
from opcov.cli.gate_request import Request
from opcov.errors import OpcovError, printable
from opcov.gate.by_diff.change import Change
from opcov.gate.by_diff.first_look import first_look
from opcov.gate.by_diff.run import ByDiff
from opcov.gate.by_diff.session import Session
from opcov.gate.by_diff.unblocked_models import LastRun
from opcov.gate.policy import Comparison
from opcov.gate.result import GateResult
from opcov.records.cases import Case
from opcov.reports import gate as reports
from opcov.reports.gate_output import deliver, say

_POLL_SECONDS = 0.1


class _Saved(Exception):
    """A file has changed, so the gate that is running is of no more use."""


class _Files:
    """The backend's source, polled. Notifications do not cross container mounts or NFS."""

    def __init__(self, module: Path) -> None:
        self._module = module
        self._seen, self._looked_at = self._stamps(), 0.0

    def _stamps(self) -> dict[Path, tuple[int, int]]:
        found = {}
        for file in (self._module, *self._module.rglob("*.py")):
            # An editor may save by renaming, so that a file is gone for a moment.
            with contextlib.suppress(OSError):
                if file.is_file():
                    found[file] = (status := file.stat()).st_mtime_ns, status.st_size
        return found

    def raise_if_saved(self) -> None:
        if time.monotonic() - self._looked_at >= _POLL_SECONDS:
            self._looked_at, stamps = time.monotonic(), self._stamps()
            if stamps != self._seen:
                self._seen = stamps
                raise _Saved

    def wait(self) -> NoReturn:
        while True:
            time.sleep(_POLL_SECONDS / 2)
            self.raise_if_saved()


def watch(ref: str, request: Request, seconds: float) -> NoReturn:
    """Until Ctrl-C. `seconds` is the budget of each gate."""
    checkout = find_checkout(ref, request)
    output_files.prepare_for_gate(places := request.places)
    files, failed = _Files(checkout.module), dict[str, list[Case]]()
    last = last_run(request, checkout.spec.name, GateResult())
    with checkout.session(request) as session:
        _tell(f"Starting {checkout.spec.name}.")
        session.warm_up(checkout.change())
        session.servers[0].between_results = files.raise_if_saved
        while True:
            with contextlib.suppress(_Saved):
                # No report of an earlier save may pass for one of this.
                output_files.remove_own(
                    output_files.of_gate(places.out, places.markdown, places.junit)
                )
                try:
                    result = _gate(session, checkout.change(), request, seconds, last, failed)
                except OpcovError as error:
                    _tell(f"opcov: {error}")
                else:
                    deliver(reports.output_of(result, places.out), places)
                _tell(f"Watching {checkout.module} for a save. Ctrl-C stops.")
                files.wait()
            _tell("Saved. Gating again.")


def _gate(
    session: Session,
    change: Change,
    request: Request,
    seconds: float,
    last: LastRun,
    failed: dict[str, list[Case]],
) -> GateResult:
    """`failed` has the cases that failed last time, by op, and is brought up to date."""

    def tell(found: Comparison) -> None:
        assert found.case and found.after
        failed[found.op] = [found.case]
        text = f"First failure: {found.call} is {found.after.outcome}: {found.after.detail}"
        say(printable(text), sys.stderr if request.places.prints_json else None)

    deadline, result = time.time() + seconds, GateResult(untested_fails=request.fail_untested)
    if change.before != change.after:
        first_look(session, change, [case for own in failed.values() for case in own], tell)
    first = {op: [*failed.get(op, ()), *last.by_op.get(op, ())] for op in {*failed, *last.by_op}}
    terms = (deadline, request.guides, True, request.scope.ops, replace(last, by_op=first))
    ByDiff(session, change, *terms).compare(result)
    failed.clear()
    failed.update(result.failing)
    return result


def _tell(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)
