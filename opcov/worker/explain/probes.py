"""Valid neighbours of a model's call, which the next model may well make."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

import torch

from opcov.calls import operations, recipes
from opcov.calls.arguments import short_name, tensors_in
from opcov.calls.execute import run_on_cpu, with_arguments
from opcov.records.cases import Call, Case
from opcov.records.jobs import ProbeJob
from opcov.worker.backend import Backend
from opcov.worker.explain import source, variations
from opcov.worker.judge.assess import reference_for
from opcov.worker.judge.reduction import reduced
from opcov.worker.trial import Trial

_SMALL = 4096
_AXES = 4


def run_probes(backend: Backend, job: ProbeJob) -> tuple[Case, ...]:
    return neighbours(job.case)


def neighbours(case: Case) -> tuple[Case, ...]:
    found: dict[str, Case] = {}
    with contextlib.suppress(Exception):
        trial = Trial.of(reduced(case, _SMALL) or case).without_views()
        for text, neighbour in _variations(_renumbered(trial)):
            # The CPU decides what is valid.
            with contextlib.suppress(Exception):
                made = _as_case(neighbour)
                found.setdefault(made.id, replace(made, probe=text))
    return tuple(found.values())


def _renumbered(trial: Trial) -> Trial:
    numbers = {slot: number for number, slot in enumerate(trial.call.inputs)}
    call = with_arguments(trial.call, tensor=numbers.__getitem__, numpy=numbers.__getitem__)
    # As in the model, outputs that it never reads are not judged.
    unread = tuple(-1 - at for at, slot in enumerate(call.outputs) if slot in call.unread)
    call = replace(call, wrt=tuple(numbers[slot] for slot in call.wrt), unread=unread)
    tensors = {numbers[slot]: trial.tensors[slot].contiguous() for slot in numbers}
    return Trial(call, tensors, host=frozenset(numbers[s] for s in trial.host if s in numbers))


def _variations(trial: Trial) -> Iterator[tuple[str, Trial]]:
    label = reference_for(trial).label
    for name, value, others in variations.other_arguments(trial, label):
        # Leaving the device out takes the call off the backend.
        for other, call in others if name != "device" else ():
            is_flag_or_dim = isinstance(value, bool) or "dim" in name
            if other is variations.ABSENT:
                yield f"{name} left out", replace(trial, call=call)
            elif is_flag_or_dim:
                yield f"{name}={source.argument(other)}", replace(trial, call=call)
    for name, value in variations.unused_flags(trial.call, label).items():
        call = variations.with_argument(trial.call, name, not value)
        yield f"{name}={not value}", replace(trial, call=call)
    for axes in list(variations.axis_groups(trial))[:_AXES]:
        where = f"{source.variable(axes[0][0])}.shape[{axes[0][1]}]"
        for size in (0, 1):
            if trial.tensors[axes[0][0]].shape[axes[0][1]] != size:
                yield f"a size of {size} in {where}", variations.resized(trial, axes, size)
    if trial.tensors and trial.tensors[0].dim() and 0 not in trial.host:
        yield "a non-contiguous x0", _strided(trial)
    if len(trial.tensors) > 1 and trial.tensors[1].is_floating_point():
        for dtype in (torch.bfloat16, torch.int32):
            mixed = {**trial.tensors, 1: trial.tensors[1].to(dtype)}
            yield f"x1 in {short_name(dtype)}", replace(trial, tensors=mixed)


def _strided(trial: Trial) -> Trial:
    """The first argument as every other element of a tensor twice its size."""
    slot = len(trial.tensors)
    index = {"tuple": [{"ellipsis": None}, {"slice": [None, None, 2]}]}
    view = Call(operations.GET_ITEM, [{"tensor": 0}, index], outputs=(slot,))
    call = with_arguments(trial.call, tensor=lambda old: old or slot)
    call = replace(call, wrt=tuple(old or slot for old in call.wrt))
    tensors = {**trial.tensors, 0: trial.tensors[0].repeat_interleave(2, -1)}
    return replace(trial, call=call, tensors=tensors, views=(view,))


def _as_case(trial: Trial) -> Case:
    slots, call = trial.on_cpu(), trial.call
    outputs = tensors_in(run_on_cpu(replace(call, outputs=()), slots))
    on_host = [at for at, slot in enumerate(call.outputs) if slot is None]
    numbers = tuple(None if at in on_host else len(slots) + at for at in range(len(outputs)))
    unread = tuple(len(slots) - 1 - mark for mark in call.unread)
    specs = (
        recipes.with_values(
            recipes.layout_of(tensor, host=slot in trial.host, requires_grad=False), tensor, _SMALL
        )
        for slot, tensor in sorted(trial.tensors.items())
    )
    return Case(replace(call, outputs=numbers, unread=unread), tuple(specs), trial.views)
