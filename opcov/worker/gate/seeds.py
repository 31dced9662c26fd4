"""The first cases for a lowering that changed: from OpInfo, from its schema and from models."""

from collections.abc import Iterable
from dataclasses import replace

import torch

from opcov.errors import one_line
from opcov.records.cases import Case
from opcov.records.gate import IndexJob, InventJob, SampleJob, ShrinkJob
from opcov.records.op_names import without_overload
from opcov.records.op_stems import stem
from opcov.tracers.loading import opinfo
from opcov.worker.gate import direct_calls
from opcov.worker.judge.size_reduction import reduced
from opcov.worker.trial import Trial
from opcov.worker.vary.cases import making, valid_case

# Elements above which a model's call is made smaller. Many then come to the same small call.
_SMALL = 1 << 14


def run_index(job: IndexJob) -> dict[str, tuple[int, tuple[str, ...]]] | str:
    """For each entry, how many samples it has and the ops that they come to. Or what went wrong."""
    try:
        names = list(opinfo.entries())[job.part :: job.parts]
    except Exception as error:
        return one_line(error)
    return {name: opinfo.summary(name) for name in names}


@making
def run_samples(job: SampleJob) -> Iterable[Case]:
    stems, found = set(map(stem, job.keys)), list[Case]()
    uses = opinfo.uses(job.entry, job.dtype, slice(job.part, None, job.parts))
    for use in uses:
        names = (use.case.call.op, *use.ops, *(view.op for view in use.case.views))
        is_related = not stems.isdisjoint(map(stem, names))
        found.append(use.case)
        for key in job.keys if is_related or "backward" in "".join(job.keys) else ():
            if use.case.unchecked is None:
                found += _cases(direct_calls.respelled(Trial.of(use.case), key))
    return {case.id: case for case in found}.values()


@making
def run_invent(job: InventJob) -> Iterable[Case]:
    torch.manual_seed(0)
    ops = dict.fromkeys(op for key in job.keys for op in direct_calls.overloads(key))
    cases = _cases(trial for op in ops for trial in direct_calls.invented(op))
    # A backend may catch an overload before it looks in its table, and let the packet through.
    for case in cases[:1]:
        if (packet := without_overload(case.call.op)) in job.keys:
            cases.append(replace(case, call=replace(case.call, op=packet)))
    return cases


@making
def run_shrink(job: ShrinkJob) -> Iterable[Case]:
    return (reduced(case, _SMALL) or case for case in job.cases)


def _cases(trials: Iterable[Trial]) -> list[Case]:
    return list(filter(None, map(valid_case, trials)))
