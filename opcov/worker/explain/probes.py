"""Valid neighbours of a model's call, which the next model may well make."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch

from opcov.calls import operations, recipes
from opcov.calls.arguments import short_name, tensors_in
from opcov.calls.execute import run_on_cpu, with_arguments
from opcov.records.aiming import Variety, VaryJob
from opcov.records.cases import Call, Case, Hostility
from opcov.records.jobs import ProbeJob
from opcov.worker.backend import Backend
from opcov.worker.explain import hostile, source, special, variations
from opcov.worker.judge.assess import reference_for
from opcov.worker.judge.differentiation import gradient_trial
from opcov.worker.judge.reduction import reduced
from opcov.worker.trial import Trial, converted

_SMALL = 4096
_AXES, _LONG_AXES = 4, 3
# The fewest elements for hostile values, the length of a long axis, and the most elements then.
_ENOUGH, _LONG, _LARGEST = 20, 256, 1 << 17
Varied = Iterator[tuple[str, Hostility | None, Trial]]


def run_probes(backend: Backend, job: ProbeJob) -> tuple[Case, ...]:
    return (*neighbours(job.case), *varied(job.case, "values"))


def run_vary(job: VaryJob) -> tuple[Case, ...]:
    own = varied(job.case, job.variety)
    return (*neighbours(job.case), *own) if job.variety == "arguments" else own


def neighbours(case: Case) -> tuple[Case, ...]:
    return _valid(case, lambda trial: ((text, None, each) for text, each in _variations(trial)))


def varied(case: Case, variety: Variety) -> tuple[Case, ...]:
    found = _valid(case, _VARIETIES[variety])
    return found[:1] if variety == "gradient" else found


def _valid(case: Case, vary: Callable[[Trial], Varied]) -> tuple[Case, ...]:
    found: dict[str, Case] = {}
    with contextlib.suppress(Exception):
        trial = Trial.of(reduced(case, _SMALL) or case).without_views()
        for text, hostility, neighbour in vary(_renumbered(trial)):
            # The CPU decides what is valid.
            with contextlib.suppress(Exception):
                made, probe = as_case(neighbour), " and ".join(filter(None, (case.probe, text)))
                found.setdefault(made.id, replace(made, probe=probe or None, hostile=hostility))
    return tuple(found.values())


def _values(trial: Trial) -> Varied:
    """A few elements cannot hold ties beside distinct values, or NaN beside numbers."""
    largest = max((tensor.numel() for tensor in trial.tensors.values()), default=0)
    is_free = not recipes.STRUCTURED.search(trial.call.op)
    for axes in variations.axis_groups(trial) if largest < _ENOUGH and is_free else ():
        with contextlib.suppress(Exception):
            length = trial.tensors[axes[0][0]].shape[axes[0][1]]
            longer = _lengthened(trial, axes, max(length, 1) * -(-_ENOUGH // max(largest, 1)))
            return hostile.variations(reference_for(longer))
    return hostile.variations(reference_for(trial))


def _arguments(trial: Trial) -> Varied:
    for text, neighbour in special.arguments(trial, reference_for(trial).label):
        yield text, None, _renumbered(neighbour)
    for slots in dict.fromkeys((tuple(trial.tensors), tuple(trial.tensors)[1:])):
        scalars = {slot: trial.tensors[slot].flatten()[:1].sum() for slot in slots}
        tensors = {slot: scalars.get(slot, t).to(t.dtype) for slot, t in trial.tensors.items()}
        if slots:
            names = ", ".join(map(source.variable, slots))
            yield f"no dimensions in {names}", None, replace(trial, tensors=tensors)


def _dtypes(trial: Trial) -> Varied:
    floats = [slot for slot, tensor in trial.tensors.items() if tensor.is_floating_point()]
    for dtype in (torch.bfloat16, torch.int64, torch.bool) if floats else ():
        cast = trial.with_floats(lambda _, tensor, dtype=dtype: converted(tensor, dtype))
        yield short_name(dtype), None, cast
        if len(floats) > 1:
            mixed = {**trial.tensors, floats[0]: cast.tensors[floats[0]]}
            yield f"x{floats[0]} in {short_name(dtype)}", None, replace(trial, tensors=mixed)


def _gradient(trial: Trial) -> Varied:
    """By every float, or else by as many of the first as PyTorch allows."""
    floats = [s for s, t in trial.tensors.items() if t.is_floating_point() and s not in trial.host]
    call = Trial.of(as_case(trial)).call
    for count in range(len(floats), 0, -1):
        found = replace(trial, call=replace(call, grad="on", wrt=tuple(floats[:count])))
        with contextlib.suppress(Exception):
            if any(gradient.any() for gradient in gradient_trial(found).run()):
                yield "", None, replace(found, call=replace(found.call, unread=trial.call.unread))


def _partials(trial: Trial) -> Varied:
    for slot in trial.call.wrt:
        yield "", None, replace(trial, call=replace(trial.call, wrt=(slot,)))


def _lengths(trial: Trial) -> Varied:
    for axes in list(variations.axis_groups(trial))[:_LONG_AXES]:
        where = f"{source.variable(axes[0][0])}.shape[{axes[0][1]}]"
        for length in (_LONG, _LONG // 4):
            with contextlib.suppress(Exception):
                pair = {n: _lengthened(trial, axes, n) for n in (length // 4, length)}
                for each in pair.values():
                    as_case(each)
                # A long product may overflow, and where it does so is no part of an op's meaning.
                if _overflows(pair[length]) and not _overflows(trial):
                    continue
                yield from ((f"a size of {n} in {where}", None, t) for n, t in pair.items())
                break


def _overflows(trial: Trial) -> bool:
    return not all(tensor.isfinite().all() for tensor in tensors_in(trial.run()))


def _lengthened(trial: Trial, axes: list[tuple[int, int]], length: int) -> Trial:
    for slot, tensor in trial.tensors.items():
        shape = (length if (slot, at) in axes else n for at, n in enumerate(tensor.shape))
        if math.prod(shape) > _LARGEST:
            raise ValueError("too large")
    longer, generator = variations.resized(trial, axes, length), torch.Generator().manual_seed(0)
    # Repeating values made ties, which have cases of their own.
    return longer.with_floats(
        lambda slot, t: (
            t * (1 - torch.rand(t.shape, generator=generator) / 4).to(t.dtype)
            if t.shape != trial.tensors[slot].shape
            else t
        )
    )


_VARIETIES: dict[Variety, Callable[[Trial], Varied]] = {
    "values": _values,
    "arguments": _arguments,
    "dtypes": _dtypes,
    "gradient": _gradient,
    "partials": _partials,
    "lengths": _lengths,
}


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


def as_case(trial: Trial) -> Case:
    slots, call = trial.on_cpu(), trial.call
    outputs = tensors_in(run_on_cpu(replace(call, outputs=()), slots))
    on_host = [at for at, slot in enumerate(call.outputs) if slot is None]
    numbers = tuple(None if at in on_host else len(slots) + at for at in range(len(outputs)))
    unread = tuple(len(slots) - 1 - mark for mark in call.unread if mark < 0)
    specs = (
        recipes.with_values(
            recipes.layout_of(tensor, host=slot in trial.host, requires_grad=False), tensor, _SMALL
        )
        for slot, tensor in sorted(trial.tensors.items())
    )
    return Case(replace(call, outputs=numbers, unread=unread), tuple(specs), trial.views)
