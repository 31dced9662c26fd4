"""One route on the backend beside the CPU, tried in as many ways as it takes to decide.

The first try is what a user would do. If the program draws random numbers or makes choices, both
sides are then given the same ones. If rounding is still too large for the outputs to show
anything, as in half floats, the CPU follows the backend layer by layer.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import torch

from opcov.backends.routes import Route
from opcov.calls.arguments import tensors_in
from opcov.calls.call_keys import op_of
from opcov.errors import described, one_line, shortened
from opcov.records.op_names import base_name
from opcov.records.verdicts import LayerError, Result, Tokens
from opcov.tracers.recording.call_sites import explained
from opcov.worker.judge.structure import same_values
from opcov.worker.model import discontinuous_ops, layer_errors, token_divergence
from opcov.worker.model.call_interception import Cues, Log
from opcov.worker.model.comparison import (
    SINGLE_STEP,
    Comparison,
    Difference,
    Grade,
    Noise,
    Precision,
    compare,
    noise_of,
)
from opcov.worker.model.result_keys import Key, Values
from opcov.worker.model.running import Observed, Runner, RunVariant
from opcov.worker.model.subject import Live, Unavailable
from opcov.worker.trial import HALVES, is_inexact

# Calls over which noise that never changes is no accident.
_PATIENT_RUNS = 12
# One noisy run can come out close by chance, and is not enough to call anything wrong.
_NOISY_RUNS = 3
_SMALL = 256
_PATHS = re.compile(r"(?<!\S)/\S*/(site|dist)-packages/")
RESULTS: dict[Grade, Result] = {"right": "passed", "wrong": "failed", "undecided": "inconclusive"}
# Calls that move a tensor, whose result a watcher could not place.
MOVES = ("to", "cpu", "type", "type_as", "cuda", "numpy")


@dataclass(frozen=True)
class Report:
    grade: Grade
    # Why it is not right.
    text: str = ""
    # What was raised, or else the values that have this grade.
    error: BaseException | None = None
    differences: tuple[Difference, ...] = ()
    # The fault is in how random draws repeat, at this line.
    draw: str | None = None
    # The calls of the first try, on the CPU and on the backend.
    lead: Log = field(default_factory=Log)
    log: Log = field(default_factory=Log)
    # That of the try which decided.
    variant: RunVariant = field(default_factory=RunVariant)
    layers: tuple[LayerError, ...] = ()
    token: Tokens | None = None


@dataclass(frozen=True)
class Growth:
    """Where along a wrong program the error arises."""

    layers: tuple[LayerError, ...]
    # The layer or output at which it does, and the last layer before that.
    onset: Key | None
    before: Key | None
    # The signatures and lines of the calls between those two, on the CPU and on the backend.
    calls: tuple[list[tuple[str, str]], list[tuple[str, str]]]

    @property
    def layer(self) -> str:
        return self.onset.name if self.onset and self.onset.role == "layer" else ""


class ErrorBudget:
    """A run on the CPU, and how far rounding moves its values, which is measured when needed."""

    def __init__(self, lead: Observed, noisy: Callable[[int], Observed]) -> None:
        self.lead, self._noisy = lead, noisy
        self.noise: Mapping[Key, Noise] = {}
        self.runs = 0

    def measure(self) -> None:
        self.runs += 1
        noisy = self._noisy(self.runs)
        # Noise can break an assertion or a factorisation, which says nothing of its size.
        if not noisy.error:
            self.noise = noise_of(self.lead.values, noisy.values, self.noise)


class Trials:
    """Raises Unavailable if the subject does not run on the CPU."""

    def __init__(self, runner: Runner, any_width: bool) -> None:
        self.runner, self._mode = runner, runner.mode
        self._runs = 2 if self._mode.compiles and runner.subject.is_live else runner.subject.runs
        self.first = first = runner.on_cpu(RunVariant(), self._runs)
        if isinstance(first.error, Unavailable):
            raise first.error
        if first.error:
            raise runner.subject.unavailable(first.error, "fails on the CPU")
        if first.changed and not self._mode.differentiates:
            # Only a second call shows whether it reads the state that the first one left.
            self._runs = max(self._runs, 2)
        # No watcher sees the calls of another thread, but its layers still show their dtypes.
        halves = first.log.halves | first.layer_dtypes.intersection(HALVES)
        step = max((torch.finfo(dtype).eps for dtype in halves), default=SINGLE_STEP)
        self.precision = Precision(step, any_width, runner.routes.adapter.narrows)
        self._layers = layer_errors.affordable(first.layer_sizes, by_depth=True)
        self._latest: tuple[object, ErrorBudget] | None = None

    def run(self, route: Route, variant: RunVariant, by_layer: bool = True) -> Report:
        """Without `by_layer`, only what shows at the outputs is found."""
        if variant.steering.avoided and route.watching != "calls":
            # A compiler would meet the avoided calls while it traced them.
            route = self.runner.routes.eager
        draws = frozenset(key for key, _ in self.first.log.draws)
        runs = max(self._runs, 2 * bool(draws and not variant.steering and not variant.nudged))
        yardstick = self._yardstick(variant, runs)
        lead = yardstick.lead
        if lead.error:
            return Report("undecided", f"on the CPU, {explained(lead.error)}", lead=lead.log)
        found = self.runner.on_backend(route, variant, runs, lead)
        report = self._decide(route, variant, yardstick, found, draws, by_layer)
        return replace(report, lead=lead.log, log=found.log)

    def runs_unwatched(self, route: Route) -> bool:
        variant = RunVariant(is_watched=False)
        is_watched = route.watching == "calls"
        return (
            is_watched and not self.runner.on_backend(route, variant, self._runs, self.first).error
        )

    def is_steerable(self, op: str) -> bool:
        """Whether a watcher meets the call on both sides, and can stand in for it."""
        name = base_name(op)
        if op.startswith("torch.Tensor."):
            is_property = op.endswith("__set__") or not callable(getattr(torch.Tensor, name, id))
            return not (is_property or name in self.runner.own_methods or name in MOVES)
        # The real module's aten calls come from TorchScript or an extension, out of sight.
        return name not in MOVES and not (op.startswith("aten.") and self.runner.subject.is_live)

    def _decide(
        self,
        route: Route,
        variant: RunVariant,
        yardstick: ErrorBudget,
        found: Observed,
        draws: frozenset[str],
        by_layer: bool,
    ) -> Report:
        if found.error:
            return self._raised(variant, found.error)
        if (
            draws
            and not variant.steering
            and (stuck := self._pattern(route, yardstick.lead, found))
        ):
            return stuck
        if draws and route.watching == "none":
            return Report("undecided", "it draws random numbers, and cannot be given the CPU's")
        report = None if draws else self._report(variant, self._compare(yardstick, found, False))
        chosen = self._choices(route, found.log)
        values = yardstick.lead.values.items()
        # An integer can be right by luck, while the values that it was chosen from are wrong.
        is_discrete = any(key.role == "output" and not is_inexact(t) for key, t in values)
        is_enough = report and report.grade == "right" and not is_discrete
        is_enough = is_enough and not (self.precision.is_half and by_layer)
        steered = replace(variant.steering, draws=draws)
        tries = [replace(steered, choices=chosen)] * bool(chosen and not is_enough)
        for steering in (*tries, *[steered] * bool(draws)):
            again = self._steered(route, replace(variant, steering=steering))
            if isinstance(again, str):
                reason = (
                    f"it draws random numbers, and the backend could not take the CPU's: {again}"
                )
                report = report if not draws else Report("undecided", reason)
                continue
            (report, found), variant = again, again[0].variant
            break
        else:
            if draws:
                assert report is not None
                return report
            report = self._report(
                variant, self._compare(self._yardstick(variant, self._runs), found)
            )
        is_backward = all(each.key.role == "gradient" for each in report.differences)
        if (
            self.precision.is_half
            and by_layer
            and report.differences
            and is_backward
            and self._layers
        ):
            # Gradients feel each kink that rounding moved, and following takes those away.
            report = replace(report, grade="undecided")
        is_rough = (
            report.grade != "wrong" if self.precision.is_half else report.grade == "undecided"
        )
        if is_rough and by_layer and route.watching != "none":
            return replace(self._by_layer(route, report, found), token=report.token)
        return report

    def _steered(self, route: Route, variant: RunVariant) -> tuple[Report, Observed] | str:
        """Or why there is none. The program ran without steering, so that is not its fault."""
        yardstick = self._yardstick(variant, self._runs)
        lead = yardstick.lead
        found = lead if lead.error else self.runner.on_backend(route, variant, self._runs, lead)
        if found.error:
            return one_line(found.error, 200)
        if found.log.strayed:
            return "it draws in other calls there"
        return self._judged(variant, yardstick, found), found

    def _raised(self, variant: RunVariant, error: BaseException) -> Report:
        text = _PATHS.sub("", described(error)[:4000])
        return Report("wrong", shortened(text, 400).rstrip(":"), error, variant=variant)

    def _judged(
        self, variant: RunVariant, yardstick: ErrorBudget, found: Observed, is_final: bool = True
    ) -> Report:
        """For a steered run that raised nothing."""
        lead, subject = yardstick.lead, self.runner.subject
        comparison = self._compare(yardstick, found, is_final)
        if comparison.grade != "wrong" and (odd := _odd_choice(lead.cues, found.values)):
            comparison = Comparison("wrong", f"{odd.key} {odd.text}", (odd,))
        sizes = token_divergence.vocabularies(subject.module) if isinstance(subject, Live) else ()
        token = token_divergence.compare_tokens(lead.values, found.values, comparison, sizes)
        report = replace(self._report(variant, comparison), token=token)
        for each in report.differences:
            if each.key.role == "redrawn" and report.grade == "wrong":
                text = "a draw does not repeat after the model reseeds"
                return Report("wrong", text, draw=lead.log.sites[each.key.name], variant=variant)
        return report

    def _choices(self, route: Route, log: Log) -> frozenset[str]:
        found = (key for key in self.first.log.choices if self.is_steerable(op_of(key)))
        is_met = log.sites.__contains__ if log.finished else bool
        return frozenset(filter(is_met, found) if route.watching != "none" else ())

    def _by_layer(self, route: Route, whole: Report, untapped: Observed) -> Report:
        """Handing out inner values can change what a compiler fuses, so the whole still counts."""
        calls = {k: v for k, v in self.first.log.sizes.items() if self.is_steerable(k.split()[0])}
        tries = [replace(whole.variant, layers=self._layers)] * bool(self._layers)
        if whole.grade == "undecided" and route.watching == "calls":
            every = layer_errors.affordable(calls, by_depth=False)
            tries.append(replace(whole.variant, layers=self._layers, calls=every))
        report = whole
        for variant in tries:
            tapped = self._yardstick(replace(variant, calls=frozenset()), self._runs)
            found = self.runner.on_backend(route, variant, self._runs, tapped.lead)
            if tapped.lead.error or found.error or found.log.strayed:
                break
            local = self._followed(variant, tapped.lead.cues, found)
            if local is None:
                break
            marked = local.differences[0].key if local.grade == "wrong" else None
            report = replace(
                self._report(variant, local), layers=self._profile(tapped, found, marked)
            )
            if local.grade == "right" and whole.grade == "undecided":
                outer = {key: t for key, t in found.values.items() if not key.is_inner}
                same = compare(outer, untapped.values, tapped.noise, self.precision)
                if same.differences:
                    text = f"{whole.text}, and its layers round otherwise when they are looked at"
                    return replace(whole, text=text, layers=report.layers)
            if local.grade != "undecided":
                break
        return report

    def _followed(self, variant: RunVariant, cues: Cues, found: Observed) -> Comparison | None:
        def run(noise: int) -> Observed:
            return self.runner.on_cpu(variant, self._runs, cues, found.values, noise)

        lead = run(0)
        return None if lead.error else self._compare(ErrorBudget(lead, run), found)

    def growth(self, route: Route, report: Report) -> Growth | None:
        """For a report that is wrong and raised nothing."""
        if route.watching == "none":
            return None
        variant = replace(report.variant, layers=self._layers or frozenset([""]), calls=frozenset())
        if variant.steering.avoided and route.watching != "calls":
            route = self.runner.routes.eager
        tapped = self._yardstick(variant, self._runs)
        lead = tapped.lead
        found = lead if lead.error else self.runner.on_backend(route, variant, self._runs, lead)
        if found.error:
            return None
        first = report.differences[0].key if report.differences else None
        onset = first if first and first.role == "layer" and not first.run else None
        onset = onset or layer_errors.onset(self._errors(tapped, found), tapped.noise)
        shared = [key for key in lead.marks if key in found.marks]
        is_layer = onset is not None and onset in shared
        # A layer that hands on its last child's output ends where that did.
        limit = shared.index(onset) if onset and is_layer else len(shared) * (onset is not None)
        before = shared[limit - 1] if limit else None

        def calls(side: Observed) -> list[tuple[str, str]]:
            end = side.marks[onset] if onset and is_layer else None
            return side.log.sequence[side.marks[before] if before else 0 : end]

        points = self._profile(tapped, found, onset)
        return Growth(points, onset, before, (calls(lead), calls(found)))

    def first_wrong_call(self, route: Route, report: Report, among: frozenset[str]) -> Key | None:
        """With the CPU following the backend through these calls."""
        variant = replace(report.variant, layers=self._layers, calls=among)
        lead = self._yardstick(replace(variant, calls=frozenset()), self._runs).lead
        found = self.runner.on_backend(route, variant, self._runs, lead)
        local = None if lead.error or found.error else self._followed(variant, lead.cues, found)
        wrong = local.differences if local and local.grade == "wrong" else ()
        return next((each.key for each in wrong if each.key.role == "result"), None)

    def _profile(
        self, tapped: ErrorBudget, found: Observed, marked: Key | None
    ) -> tuple[LayerError, ...]:
        return layer_errors.profile(self._errors(tapped, found), tapped.noise, marked)

    def _errors(self, tapped: ErrorBudget, found: Observed) -> Mapping[Key, float]:
        if not tapped.runs:
            tapped.measure()
        values = tapped.lead.values.items()
        floats = {k: t for k, t in values if k.role in ("layer", "output") and is_inexact(t)}
        return compare(floats, found.values, tapped.noise, self.precision).errors

    def _yardstick(self, variant: RunVariant, runs: int) -> ErrorBudget:
        """The latest is kept, since tries that differ only on the backend follow each other."""
        variant = replace(variant, repair=None, is_watched=True)
        if self.precision.is_half:
            # Its layers will be wanted next.
            variant = replace(variant, layers=variant.layers or self._layers)
        if self._latest is None or self._latest[0] != (variant, runs):
            self._latest = None
            last_run = max((key.run for key in self.first.values), default=0)
            is_first = variant == RunVariant() and runs == 1 + last_run
            lead = self.first if is_first else self.runner.on_cpu(variant, runs)
            noisy = lambda noise: self.runner.on_cpu(variant, runs, lead.cues, noise=noise)  # noqa: E731
            self._latest = (variant, runs), ErrorBudget(lead, noisy)
        return self._latest[1]

    def _compare(
        self, yardstick: ErrorBudget, found: Observed, is_final: bool = True
    ) -> Comparison:
        expected = yardstick.lead.values
        unchanged = {k for k in expected if k.role == "state" and k.name not in self.first.changed}
        while True:
            comparison = compare(expected, found.values, yardstick.noise, self.precision, unchanged)
            # The rounding error of a large tensor is much the same in every run.
            is_small = any(expected[each.key].numel() < _SMALL for each in comparison.differences)
            wanted = _NOISY_RUNS if is_small else 1
            if not (is_final and comparison.differences) or yardstick.runs >= wanted:
                return comparison
            yardstick.measure()

    def _report(self, variant: RunVariant, comparison: Comparison) -> Report:
        return Report(
            comparison.grade, comparison.text, None, comparison.differences, variant=variant
        )

    def _pattern(self, route: Route, lead: Observed, found: Observed) -> Report | None:
        """Draws cannot be compared by value, but fresh noise must be fresh and seeded noise not."""
        draws = lead.log.draws
        site = lead.log.sites[draws[0][0]] if draws else ""
        is_seeded = bool(draws) and draws[0] in draws[1:] and changes(lead) == 0
        if is_seeded and changes(found):
            text = "two calls draw different noise, though the model reseeds"
            return Report("wrong", text, draw=site)
        if changes(lead) and not changes(found):
            lead = self.runner.on_cpu(RunVariant(), _PATIENT_RUNS)
            found = self.runner.on_backend(route, RunVariant(), _PATIENT_RUNS, lead)
            if not found.error and not changes(found) and 2 * changes(lead) >= _PATIENT_RUNS:
                return Report("wrong", f"{_PATIENT_RUNS} calls all draw the same noise", draw=site)
        return None


def changes(observed: Observed) -> int:
    """How many runs gave other outputs than the one before."""
    runs: dict[int, dict[str, torch.Tensor]] = defaultdict(dict)
    for key, tensor in observed.values.items():
        runs[key.run] |= {key.name: tensor} if key.role == "output" else {}
    return sum(
        first.keys() != second.keys() or not all(same_values(first[n], second[n]) for n in first)
        for first, second in itertools.pairwise(runs.values())
    )


def _odd_choice(cues: Cues, values: Values) -> Difference | None:
    by_call: dict[Key, dict[str, dict[int, torch.Tensor]]] = defaultdict(lambda: defaultdict(dict))
    for key, tensor in values.items():
        if key.role in ("given", "chosen"):
            by_call[replace(key, role="chosen", position=0)][key.role][key.position] = tensor
    for key, found in by_call.items():
        if found["chosen"]:
            op, redo = op_of(key.name), cues.calls[key.name][key.turn].redo
            if count := discontinuous_ops.unexplained(
                op, redo, tensors_in(found["given"]), found["chosen"]
            ):
                text = f"does not follow from its own inputs, in {count} of its elements"
                return Difference(key, "wrong", text)
    return None
