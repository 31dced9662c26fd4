"""The units that a plan is made of."""

import math
from dataclasses import dataclass
from enum import IntEnum

from opcov.records.cases import Case
from opcov.records.gate import InventJob, SampleJob, ShrinkJob, Variety, VaryJob


class Tier(IntEnum):
    """What is likeliest to show a fault comes first."""

    FIRST = 0
    VARIED = 1
    WIDER = 2
    REST = 3
    INDIRECT = 4
    # Variations of variations, for as long as some changed statement has not run.
    SEARCH = 5


@dataclass(frozen=True)
class Batch:
    # With cases in place of a job, they are taken as they are.
    job: SampleJob | InventJob | ShrinkJob | VaryJob | tuple[Case, ...]
    tier: Tier
    # About how many cases it gives.
    cases: int
    # The batches that are worth making only if this one's cases reach the op.
    then: tuple["Batch", ...] = ()

    @property
    def variety(self) -> Variety | None:
        return self.job.variety if isinstance(self.job, VaryJob) else None


def elements_of(case: Case) -> int:
    return sum(math.prod(spec.shape) for spec in case.tensors)
