"""Plant faults in the torchax lowerings that the starter set uses, and count who notices.

    python benchmarks/detection.py [--op GLOB] [--model GLOB]

Three judges see the same runs: opcov, `torch.testing.assert_close`, and the tolerance of torchax's
own op tests. The last two get opcov's inputs, and compare mutated arguments too.
"""

import argparse
import contextlib
import fnmatch
import functools
import math
import multiprocessing
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from faults import REWRITES, Change, faults_for

from opcov.backends.torchax import Torchax
from opcov.calls.operations import name_of
from opcov.options import Options
from opcov.records import FAILURES, Case, Lowering, Settings, Verdict
from opcov.tracefile import read_trace
from opcov.tracers.targets import starter_files
from opcov.worker.backend import Backend
from opcov.worker.reference import Reference, Values
from opcov.worker.structure import NARROWED, unequal
from opcov.worker.trial import Trial
from opcov.worker.verdicts import check_case

CASES_PER_LOWERING = 10
JUDGES = ("opcov", "assert_close", "atol 1e-3")
# An unchanged lowering that raises, or is further than this from float64, is really broken.
REAL_DEFECT = 1e-2


@functools.cache
def backend() -> Backend:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    adapter = Torchax("torchax", Settings())
    adapter.start()
    return Backend(adapter)


@dataclass
class Observation:
    reference: Reference
    verdict: Verdict
    # None when the backend raised or returned the wrong number of outputs.
    values: Values | None

    @classmethod
    def of(cls, case: Case, reference: Reference | None = None) -> "Observation":
        reference = reference or Reference(Trial.of(case))
        backend().adapter.seed(0)
        result = backend().attempt(reference.trial, reference.label).result
        values = None
        with contextlib.suppress(Exception):
            values = reference.values(result) if result else None
        return cls(reference, check_case(backend(), case), values)

    def alarms(self) -> set[str]:
        by_torchax = functools.partial(torch.allclose, atol=1e-3, rtol=1e-5, equal_nan=True)
        passes = {
            "opcov": self.verdict.outcome not in FAILURES,
            "assert_close": self._passes(_assert_close),
            "atol 1e-3": self._passes(lambda got, want: by_torchax(got.to(want.dtype), want)),
        }
        return {judge for judge, passed in passes.items() if not passed}

    def is_really_broken(self) -> bool:
        def is_near(got: torch.Tensor, want: torch.Tensor) -> bool:
            if got.dtype not in (want.dtype, NARROWED.get(want.dtype)):
                return False
            scale = float(want.double().nan_to_num(0, 0, 0).abs().max()) if want.numel() else 0
            slack = REAL_DEFECT * scale if want.is_floating_point() else 0
            return torch.allclose(got.double(), want.double(), 0, slack, equal_nan=True)

        return not self._passes(is_near)

    def differs_from(self, other: "Observation") -> bool:
        if self.values is None or other.values is None:
            return self.values is not other.values
        pairs = [(value, self.values.get(name)) for name, value in other.values.items()]
        return any(
            b is None or (a.shape, a.dtype) != (b.shape, b.dtype) or unequal(a, b).any()
            for a, b in pairs
        )

    def _passes(self, close: Callable[[torch.Tensor, torch.Tensor], bool]) -> bool:
        """Random and uninitialised results are held to their shapes alone."""
        has_values = self.reference.rule.comparison not in ("distribution", "structure")
        return self.values is not None and all(
            name in self.values
            and self.values[name].shape == want.shape
            and (not has_values or close(self.values[name], want))
            for name, want in self.reference.expected.items()
        )


def _assert_close(got: torch.Tensor, want: torch.Tensor) -> bool:
    narrowed = NARROWED.get(want.dtype) == got.dtype
    try:
        torch.testing.assert_close(got, want.to(got.dtype) if narrowed else want, equal_nan=True)
    except AssertionError:
        return False
    return True


def baseline(case: Case) -> tuple[Verdict, set[str], bool]:
    seen = Observation.of(case)
    return seen.verdict, seen.alarms(), seen.is_really_broken()


@contextlib.contextmanager
def planted(lowering: Lowering, change: Change) -> Iterator[None]:
    adapter: Any = backend().adapter
    originals = list(_registrations(lowering))
    for key, operator, logged, described in originals:
        operator.func = adapter._logged(key, change.apply(logged.__wrapped__), described)
    try:
        yield
    finally:
        for _, operator, logged, _ in originals:
            operator.func = logged


def _registrations(lowering: Lowering) -> Iterator[tuple[Any, Any, Any, Lowering]]:
    adapter: Any = backend().adapter
    for key, operator in (*adapter.env._ops.items(), *adapter.env._decomps.items()):
        described = adapter._describe(name_of(key), operator.func)
        if described.id == lowering.id:
            yield key, operator, operator.func, described


@dataclass
class Tally:
    kind: str
    name: str
    changed: bool
    caught_by: set[str]
    blamed: bool


def plant_in(work: tuple[Lowering, list[Case]]) -> list[Tally]:
    lowering, cases = work
    before = [Observation.of(case) for case in cases]
    changes = list(faults_for(next(_registrations(lowering))[2].__wrapped__))
    if lowering.op in REWRITES:
        changes.append(Change("rewrite", "right rewrite", REWRITES[lowering.op]))
    tallies = []
    for change in changes:
        tally = Tally(change.kind, f"{lowering.op}: {change.name}", False, set(), False)
        with planted(lowering, change):
            for case, healthy in zip(cases, before, strict=True):
                seen = Observation.of(case, healthy.reference)
                tally.changed |= seen.differs_from(healthy)
                tally.caught_by |= seen.alarms() - healthy.alarms()
                tally.blamed |= any(c.lowering.id == lowering.id for c in seen.verdict.causes)
                if len(tally.caught_by) == len(JUDGES):
                    break
        tallies.append(tally)
    return tallies


def spread(cases: list[Case]) -> list[Case]:
    """A few of a lowering's cases: small ones, with as many different arguments as possible."""
    seen = Counter[str]()
    ranked = []
    for case in sorted(cases, key=lambda c: sum(math.prod(spec.shape) for spec in c.tensors)):
        arguments = repr((case.call.op, case.call.args, case.call.kwargs))
        ranked.append((seen[arguments], len(ranked), case))
        seen[arguments] += 1
    return [case for *_, case in sorted(ranked)[:CASES_PER_LOWERING]]


def report(alarms: list[set[str]], tallies: list[Tally]) -> None:
    def row(title: str, found: list[set[str]]) -> None:
        counts = (sum(judge in each for each in found) for judge in JUDGES)
        cells = (f"{count} ({count / max(len(found), 1):.1%})" for count in counts)
        print(f"| {title} | {len(found)} | {' | '.join(cells)} |")

    faults = [tally for tally in tallies if tally.kind != "rewrite"]
    effective = [tally for tally in faults if tally.changed]
    print(f"{len(faults)} faults planted, of which {len(effective)} change a result.\n")
    print(f"| | Count | {' | '.join(JUDGES)} |\n|---|---|---|---|---|")
    for kind in sorted({tally.kind for tally in effective}):
        row(f"Caught: {kind}", [tally.caught_by for tally in effective if tally.kind == kind])
    row("Caught: all", [tally.caught_by for tally in effective])
    row("False alarms: healthy cases", alarms)
    row("False alarms: right rewrites", [t.caught_by for t in tallies if t.kind == "rewrite"])
    caught = [tally for tally in effective if "opcov" in tally.caught_by]
    print(
        f"\nopcov blamed the planted lowering in {sum(t.blamed for t in caught)} of {len(caught)}."
    )
    for tally in tallies:
        if tally.kind == "rewrite" and "opcov" in tally.caught_by:
            print(f"false alarm: {tally.name}")
        elif tally.kind != "rewrite" and tally.changed and not tally.blamed:
            print(f"{'misblamed' if 'opcov' in tally.caught_by else 'missed'}: {tally.name}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--op", default="*", help="plant only in lowerings of these aten ops")
    parser.add_argument("--model", default="*", help="use only these starter traces")
    arguments = parser.parse_args()
    files = starter_files()
    traces = [read_trace(files[name]) for name in fnmatch.filter(files, f"*:{arguments.model}")]
    uses = (use for trace in traces for mode in trace.modes.values() for use in mode.uses)
    by_id = {use.case.id: use.case for use in uses if not use.case.unchecked}
    cases = sorted(
        (case for case in by_id.values() if case.reader is None),
        key=lambda case: sorted(spec.shape for spec in case.tensors),
    )
    with multiprocessing.get_context("spawn").Pool(Options().worker_count()) as pool:
        healthy, reaching, lowerings = [], defaultdict(list), {}
        for case, (verdict, alarms, broken) in zip(
            cases, pool.map(baseline, cases, 32), strict=True
        ):
            if broken:
                continue
            healthy.append(alarms)
            for lowering in verdict.lowerings:
                is_wanted = fnmatch.fnmatch(lowering.op, arguments.op)
                # Methods of torchax's tensor class are not in its tables.
                if is_wanted and not lowering.id.startswith("torchax/tensor.py"):
                    lowerings.setdefault(lowering.id, lowering)
                    reaching[lowering.id].append(case)
        work = [(lowerings[key], spread(found)) for key, found in reaching.items()]
        tallies = [tally for found in pool.imap(plant_in, work) for tally in found]
    print(f"{len(cases)} cases, {len(cases) - len(healthy)} of them failing with no fault planted.")
    print(f"{len(work)} lowerings, each checked on up to {CASES_PER_LOWERING} of its cases.")
    report(healthy, tallies)


if __name__ == "__main__":
    main()
