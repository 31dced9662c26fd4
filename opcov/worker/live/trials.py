"""One route on the backend beside the same on the CPU, and whether they agree."""

import itertools
import re
from dataclasses import dataclass, replace

from opcov.backends.routes import Route, Routes
from opcov.errors import shortened
from opcov.records.modes import Mode
from opcov.tracers.recording.sites import explained
from opcov.worker.judge.structure import same_values
from opcov.worker.live.running import Observed, Runner, Twist
from opcov.worker.live.subject import Unavailable
from opcov.worker.live.values import Rounding, differing
from opcov.worker.live.watching import RESEEDED, Log

# Calls over which noise that never changes is no accident.
_PATIENT_CALLS = 12
_PATHS = re.compile(r"(?<!\S)/\S*/(site|dist)-packages/")


@dataclass(frozen=True)
class Failure:
    text: str
    # What was raised, or else the name of the value that differs.
    error: BaseException | None = None
    name: str = ""
    # The fault is in how random draws repeat, at this line.
    draw: str | None = None


@dataclass(frozen=True)
class Report:
    failure: Failure | None
    lead: Log
    log: Log
    # Why the values could not be compared.
    caveat: str | None = None


class Trials:
    def __init__(self, runner: Runner, routes: Routes, mode: Mode, any_width: bool) -> None:
        """With `any_width`, a float may come back in another precision, as under autocast."""
        self._runner, self._routes = runner, routes
        self._leeway = (any_width, routes.adapter.narrows)
        self._calls = 2 if mode.compiles else 1
        self._plain = runner.on_cpu(Twist(), self._calls)
        if isinstance(error := self._plain.error, Unavailable):
            raise error
        if error:
            raise runner.subject.unavailable(error, "fails on the CPU")

    def run(self, route: Route, twist: Twist) -> Report:
        if twist.steered is not None and not route.is_watchable:
            route = self._routes.eager
        is_noisy = bool(self._runner.random) and twist.steered is None
        calls = 2 if is_noisy else self._calls if twist.steered is None else 1
        is_plain = twist.steered is None and not twist.nudged and calls == self._calls
        lead = self._plain if is_plain else self._runner.on_cpu(twist, calls)
        if lead.error:
            return Report(None, lead.log, Log(), f"on the CPU, {explained(lead.error)}")
        found = self._runner.on_backend(route, twist, calls, lead)
        if found.error:
            text = f"{type(found.error).__name__}: {_PATHS.sub('', str(found.error)[:4000])}"
            return Report(
                Failure(shortened(text, 400).rstrip(":"), found.error), lead.log, found.log
            )
        if not is_noisy:
            return Report(self._difference(twist, calls, lead, found), lead.log, found.log)
        if failure := self._pattern(route, twist, lead, found):
            return Report(failure, lead.log, found.log)
        quiet = self.run(route, replace(twist, steered=frozenset()))
        return replace(quiet, lead=lead.log, log=found.log)

    def _difference(
        self, twist: Twist, calls: int, lead: Observed, found: Observed
    ) -> Failure | None:
        if not differing(lead.values, found.values, {}, *self._leeway):
            return None
        noisy = self._runner.on_cpu(twist, calls, Rounding())
        if not (difference := differing(lead.values, found.values, noisy.values, *self._leeway)):
            return None
        name, how = difference[0].partition(" #")[0], difference[1]
        if name.startswith(RESEEDED):
            text = "a draw does not repeat after the model reseeds"
            return Failure(text, draw=name.removeprefix(RESEEDED))
        return Failure(f"{name} differs from the CPU's: {how}", name=name)

    def _pattern(
        self, route: Route, twist: Twist, lead: Observed, found: Observed
    ) -> Failure | None:
        """Draws cannot be compared by value, but fresh noise must be fresh and seeded noise not."""
        draws = lead.log.draws
        site = lead.log.sites[draws[0][0]] if draws else ""
        is_seeded = bool(draws) and draws[0] in draws[1:] and _changes(lead) == 0
        if is_seeded and _changes(found):
            return Failure("two calls draw different noise, though the model reseeds", draw=site)
        if _changes(lead) and not _changes(found):
            lead = self._runner.on_cpu(twist, _PATIENT_CALLS)
            found = self._runner.on_backend(route, twist, _PATIENT_CALLS, lead)
            if not found.error and not _changes(found) and 2 * _changes(lead) >= _PATIENT_CALLS:
                return Failure(f"{_PATIENT_CALLS} calls all draw the same noise", draw=site)
        return None


def _changes(observed: Observed) -> int:
    """How many calls gave other outputs than the one before."""
    return sum(
        first.keys() != second.keys() or not all(same_values(first[n], second[n]) for n in first)
        for first, second in itertools.pairwise(observed.calls)
    )
