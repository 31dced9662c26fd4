"""Valid neighbours of a model's call, which the next model may well make."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import TypeVar

import torch

from opcov.calls import input_values, operations, python_source
from opcov.calls.arguments import REFUSALS, Unsupported, short_name, tensors_in
from opcov.calls.execute import run_on_cpu, with_arguments
from opcov.errors import one_line
from opcov.records.cases import Call, Case, Hostility
from opcov.records.gate import Constants, MadeCases, Variety, VaryJob
from opcov.records.jobs import ProbeJob
from opcov.records.op_groups import LINEAR_ALGEBRA, STRUCTURED
from opcov.worker.backend import Backend
from opcov.worker.fatal_inputs import is_fatal
from opcov.worker.judge.assess import Uncheckable, reference_for
from opcov.worker.judge.differentiation import gradient_trial
from opcov.worker.judge.reference import Reference
from opcov.worker.judge.size_reduction import reduced
from opcov.worker.trial import Trial
from opcov.worker.vary import devices, dtypes, edge_arguments, edge_values, shapes, trial_edits

_SMALL, _MOST_EXACT = 4096, 1 << 17
_AXES = 4
# The fewest elements for hostile values.
_ENOUGH = 20
J = TypeVar("J")
Varied = Iterator[tuple[str, Hostility | None, Trial]]


def making(make: Callable[[J], Iterable[Case]]) -> Callable[[J], MadeCases]:
    """A handler that says why it could not make its cases, where there were some to make."""

    def handler(job: J) -> MadeCases:
        cases: list[Case] = []
        try:
            cases.extend(make(job))
        except (Uncheckable, Unsupported, operations.UnknownOperation):
            pass
        except Exception as error:
            return MadeCases(tuple(cases), one_line(error))
        return MadeCases(tuple(cases))

    return handler


def run_probes(backend: Backend, job: ProbeJob) -> tuple[Case, ...]:
    near = making(partial(_valid, vary=_neighbours))(job.case)
    return (*near.cases, *run_vary(VaryJob(job.case, "values")).cases)


@making
def run_vary(job: VaryJob) -> Iterable[Case]:
    varieties: dict[Variety, Callable[[Trial], Varied]] = {
        "values": hostile_values,
        "arguments": lambda trial: itertools.chain(_neighbours(trial), _arguments(trial)),
        "dtypes": lambda trial: _plainly(dtypes.others(trial, job.constants.dtypes)),
        "autocast": lambda trial: _plainly(dtypes.under_autocast(trial)),
        "gradient": lambda trial: itertools.islice(_gradient(trial), 1),
        "partials": _partials,
        "lengths": lambda trial: _plainly(shapes.lengths(trial)),
        "sizes": lambda trial: _plainly(shapes.sizes(trial, job.constants.numbers, job.longest)),
        "ranks": lambda trial: _plainly(shapes.ranks_and_lists(trial)),
        "constants": lambda trial: _constants(trial, job.constants),
    }
    return _valid(job.case, varieties[job.variety], keeps_size=job.variety == "sizes")


def _valid(case: Case, vary: Callable[[Trial], Varied], keeps_size: bool = False) -> Iterator[Case]:
    trial = Trial.of(case if keeps_size else reduced(case, _SMALL) or case)
    reference_for(trial)
    seen = set[str]()
    for text, hostility, neighbour in vary(_renumbered(trial.without_views())):
        if (made := valid_case(neighbour)) and made.id not in seen:
            seen.add(made.id)
            probe = " and ".join(filter(None, (None if keeps_size else case.probe, text)))
            yield replace(made, probe=probe or None, hostile=hostility)


def valid_case(trial: Trial) -> Case | None:
    """The CPU decides what is valid, and refuses with all manner of exceptions."""
    try:
        return as_case(trial) if shapes.can_run(trial) else None
    except Exception:
        return None


def _plainly(found: Iterable[tuple[str, Trial]]) -> Varied:
    return ((text, None, trial) for text, trial in found)


def _neighbours(trial: Trial) -> Varied:
    return _plainly(_variations(trial))


def _constants(trial: Trial, constants: Constants) -> Varied:
    reference = reference_for(trial)
    for text, neighbour in edge_arguments.arguments(trial, reference.label, constants):
        yield text, None, shapes.long_enough(_renumbered(neighbour), trial)
    yield from _plainly(shapes.near(trial, constants.numbers))
    filled = _filled(trial)
    for number in dict.fromkeys(map(abs, constants.numbers)):
        yield from edge_values.around(filled, number)


def hostile_values(trial: Trial) -> Varied:
    return edge_values.variations(_filled(trial))


def _filled(trial: Trial) -> Reference:
    """A few elements cannot hold ties beside distinct values, or NaN beside numbers."""
    largest = max((tensor.numel() for tensor in trial.tensors.values()), default=0)
    is_free = trial.call.op not in STRUCTURED
    for axes in trial_edits.axis_groups(trial) if largest < _ENOUGH and is_free else ():
        length = trial.tensors[axes[0][0]].shape[axes[0][1]]
        if longer := shapes.resized(trial, axes, max(length, 1) * -(-_ENOUGH // max(largest, 1))):
            return reference_for(longer)
    return reference_for(trial)


def _arguments(trial: Trial) -> Varied:
    label = reference_for(trial).label
    for vary in (edge_arguments.arguments, edge_arguments.by_keyword):
        yield from ((text, None, _renumbered(each)) for text, each in vary(trial, label))
    yield from _plainly(itertools.chain(shapes.multiples(trial), devices.partly_on_cpu(trial)))
    for slots in dict.fromkeys((tuple(trial.tensors), tuple(trial.tensors)[1:])):
        filled = [slot for slot in slots if trial.tensors[slot].numel()]
        scalars = {slot: trial.tensors[slot].flatten()[0] for slot in filled}
        if filled and not (0 in filled and trial.host):
            text = f"no dimensions in {', '.join(map(python_source.variable, filled))}"
            flat = replace(trial, tensors={**trial.tensors, **scalars})
            yield text, None, flat
            for place, mixed in devices.partly_on_cpu(flat) if valid_case(flat) else ():
                yield f"{text} and {place}", None, mixed


def _gradient(trial: Trial) -> Varied:
    """By every float, or else by as many of the first as PyTorch allows."""
    floats = [s for s, t in trial.tensors.items() if t.is_floating_point() and s not in trial.host]
    call = Trial.of(as_case(trial)).call
    for count in range(len(floats), 0, -1):
        found = replace(trial, call=replace(call, grad="on", wrt=tuple(floats[:count])))
        with contextlib.suppress(*REFUSALS, Uncheckable):
            run = gradient_trial(found).run
            if not is_fatal(run) and any(gradient.any() for gradient in run()):
                yield "", None, replace(found, call=replace(found.call, unread=trial.call.unread))


def _partials(trial: Trial) -> Varied:
    for slot in trial.call.wrt:
        yield "", None, replace(trial, call=replace(trial.call, wrt=(slot,)))


def _renumbered(trial: Trial) -> Trial:
    numbers = {slot: number for number, slot in enumerate(trial.call.inputs)}
    call = with_arguments(trial.call, tensor=numbers.__getitem__, numpy=numbers.__getitem__)
    # As in the model, outputs that it never reads are not judged.
    unread = tuple(-1 - at for at, slot in enumerate(call.outputs) if slot in call.unread)
    unread += tuple(mark for mark in call.unread if mark < 0)
    call = replace(call, wrt=tuple(numbers[slot] for slot in call.wrt), unread=unread)
    tensors = {numbers[slot]: trial.tensors[slot].contiguous() for slot in numbers}
    return Trial(call, tensors, host=frozenset(numbers[s] for s in trial.host if s in numbers))


def _variations(trial: Trial) -> Iterator[tuple[str, Trial]]:
    label = reference_for(trial).label
    for name, value, others in trial_edits.other_arguments(trial, label):
        # Leaving the device out takes the call off the backend.
        for other, call in others if name != "device" else ():
            is_flag_or_dim = isinstance(value, bool) or "dim" in name
            if other is trial_edits.ABSENT:
                yield f"{name} left out", replace(trial, call=call)
            elif is_flag_or_dim:
                yield f"{name}={python_source.argument(other)}", replace(trial, call=call)
    for name, value in trial_edits.unused_flags(trial.call, label).items():
        call = trial_edits.with_argument(trial.call, name, not value)
        yield f"{name}={not value}", replace(trial, call=call)
    for axes in list(trial_edits.axis_groups(trial))[:_AXES]:
        where = f"{python_source.variable(axes[0][0])}.shape[{axes[0][1]}]"
        for size in (0, 1):
            is_new = trial.tensors[axes[0][0]].shape[axes[0][1]] != size
            if is_new and (found := shapes.resized(trial, axes, size)):
                yield f"a size of {size} in {where}", found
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


def _is_structured(call: Call, tensor: torch.Tensor) -> bool:
    """Values drawn like its own would not be symmetric or definite. Zeros take no room."""
    return call.op in LINEAR_ALGEBRA and int((tensor != 0).sum()) <= _MOST_EXACT


def as_case(trial: Trial) -> Case:
    slots, call = trial.on_cpu(), trial.call
    outputs = tensors_in(run_on_cpu(replace(call, outputs=()), slots))
    on_host = [at for at, slot in enumerate(call.outputs) if slot is None]
    numbers = tuple(None if at in on_host else len(slots) + at for at in range(len(outputs)))
    unread = tuple(len(slots) - 1 - mark for mark in call.unread if mark < 0)
    specs = (
        input_values.with_values(
            input_values.layout_of(tensor, host=slot in trial.host, requires_grad=False),
            tensor,
            tensor.numel() if _is_structured(call, tensor) else _SMALL,
        )
        for slot, tensor in sorted(trial.tensors.items())
    )
    return Case(replace(call, outputs=numbers, unread=unread), tuple(specs), trial.views)
