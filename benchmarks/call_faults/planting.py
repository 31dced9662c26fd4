"""The worker side of the detection benchmark: planting a fault and asking each judge."""

import contextlib
import functools
import importlib
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from faults import REWRITES, Change, faults_for

from opcov.backends.torchax import Torchax
from opcov.calls.operations import name_of
from opcov.records.backends import Settings
from opcov.records.cases import Case
from opcov.records.verdicts import FAILURES, Lowering, Verdict
from opcov.worker.backend import Backend
from opcov.worker.judge.reference import Reference, Values
from opcov.worker.judge.structure import NARROWED, unequal
from opcov.worker.judge.verdicts import check_case
from opcov.worker.trial import Trial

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
        return cls(reference, check_case(backend(), case, full_size=True), values)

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


@dataclass(frozen=True)
class Planting:
    lowering: Lowering
    cases: list[Case]
    # Where to resume, after a fault that killed the worker.
    start: int = 0


def plant(job: Planting, notify: Callable[[Tally], None]) -> None:
    """Each change is announced as missed, then again with its result."""
    lowering = job.lowering
    before = [Observation.of(case) for case in job.cases]
    changes = list(faults_for(next(_registrations(lowering))[2].__wrapped__))
    if lowering.op in REWRITES:
        changes.append(Change("rewrite", "right rewrite", REWRITES[lowering.op]))
    for change in changes[job.start :]:
        name = f"{lowering.op} ({lowering.source}): {change.name}"
        notify(Tally(change.kind, name, True, set(), False))
        tally = Tally(change.kind, name, False, set(), False)
        with planted(lowering, change):
            for case, healthy in zip(job.cases, before, strict=True):
                seen = Observation.of(case, healthy.reference)
                tally.changed |= seen.differs_from(healthy)
                tally.caught_by |= seen.alarms() - healthy.alarms()
                tally.blamed |= any(c.lowering.id == lowering.id for c in seen.verdict.causes)
                if len(tally.caught_by) == len(JUDGES):
                    break
        notify(tally)


class Handler:
    def __init__(self, *imports: str) -> None:
        for name in imports:
            importlib.import_module(name)

    def start(self) -> None:
        backend()

    def run(self, job: Case | Planting, notify: Callable[[Tally], None]) -> Any:
        return baseline(job) if isinstance(job, Case) else plant(job, notify)
