"""PyTorch's OpInfo samples as cases, each entry standing as a model. Run it to list the entries."""

import contextlib
import functools
import importlib.util
import sys
import unittest
from collections.abc import Callable
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten, tree_unflatten
from torch.utils.weak import WeakIdKeyDictionary

from opcov.calls.arguments import BACKEND, constant, leaves, short_name, tensors_in
from opcov.calls.dispatch_log import OpLog
from opcov.calls.exporting import export
from opcov.errors import one_line
from opcov.records.modes import DEFAULT_MODES, MODES
from opcov.records.op_names import without_overload
from opcov.records.traces import Recording, Trace, Use
from opcov.tracers.cases.case_maker import Detail
from opcov.tracers.cases.dedupe import dedupe
from opcov.tracers.messages import OPINFO_MODULE, Job, Progress
from opcov.tracers.recording.eager import record_eager
from opcov.tracers.recording.export import record_export

# Samples are chosen for their values, such as ties and definite matrices, so those stay exact.
_DETAIL = Detail(exact_up_to=1 << 16)
# An entry that has no float32 form is sampled in the first of the others that it has.
_DEFAULT_DTYPES = (torch.float32, torch.int64, torch.complex64, torch.float64, torch.bool)
_SUMMARISED = 24


@functools.cache
def entries() -> dict[str, Any]:
    # The module imports these for tests that opcov never runs, so a backend need not have them.
    if importlib.util.find_spec("expecttest") is None:
        sys.modules["expecttest"] = mock.Mock(TestCase=unittest.TestCase)
    if importlib.util.find_spec("setuptools") is None:
        sys.modules["torch.utils.cpp_extension"] = mock.Mock(CUDA_HOME=None, ROCM_HOME=None)
    op_db = importlib.import_module(OPINFO_MODULE).op_db
    return {".".join(filter(None, (e.name, e.variant_test_name))): e for e in op_db}


def summary(name: str) -> tuple[int, tuple[str, ...]]:
    """How many samples an entry has, and the ops that some of them come to on the CPU."""
    entry, samples, log = entries()[name], [], OpLog()
    # This is only an index. An op for which it finds no case leaves a gate inconclusive.
    with contextlib.suppress(Exception):
        samples = list(entry.sample_inputs("cpu", _dtype(entry, None)))
    for sample in samples[:: len(samples) // _SUMMARISED + 1]:
        with contextlib.suppress(Exception), log:
            entry.op(sample.input, *sample.args, **sample.kwargs)
    return len(samples), tuple(sorted({without_overload(str(d.op)) for d in log.dispatches}))


def uses(name: str, dtype: str, part: slice) -> tuple[Use, ...]:
    """The calls of some of an entry's samples. For float32, it may take another dtype."""
    entry = entries()[name]
    own = _dtype(entry, None if dtype == "float32" else dtype)
    return _record_all(_samples(entry, own)[part], DEFAULT_MODES[0]).uses if own else ()


def _dtype(entry: Any, name: str | None) -> torch.dtype | None:
    wanted = [constant("dtype", name)] if name else _DEFAULT_DTYPES
    return next((each for each in wanted if each in entry.supported_dtypes("cpu")), None)


def _samples(entry: Any, dtype: torch.dtype) -> list["_Sample"]:
    with _Placement() as placement:
        samples = list(entry.sample_inputs(str(BACKEND), dtype))
    return [_Sample(entry, sample, placement) for sample in samples]


def trace_entry(job: Job, notify: Callable[[Progress], None]) -> None:
    entry = entries()[job.target.location]
    dtype = _dtype(entry, job.scope.dtype)
    if dtype is None:
        notify(
            Progress(
                error=f"PyTorch has no CPU form of it in {job.scope.dtype or 'any usual dtype'}"
            )
        )
        return
    try:
        samples = _samples(entry, dtype)
    except Exception as error:
        notify(Progress(error=f"its samples could not be made: {one_line(error)}"))
        return
    total = len(samples)
    if job.scope.samples and total > job.scope.samples:
        gaps = max(job.scope.samples - 1, 1)
        samples = [samples[number * (total - 1) // gaps] for number in range(job.scope.samples)]
    note = f"{len(samples)} of {total} samples, in {short_name(dtype)}"
    notify(
        Progress(
            head=Trace(
                job.target.name, {}, {"torch": str(torch.__version__)}, (note,), job.scope.dtype
            )
        )
    )
    for mode in job.modes:
        if MODES[mode].differentiates and not (entry.supports_autograd and dtype.is_floating_point):
            recording = Recording(error="PyTorch does not differentiate it")
        else:
            recording = _record_all(samples, mode)
        notify(Progress(mode, recording, error="an OpInfo entry is no whole model"))


def _record_all(samples: list["_Sample"], mode: str) -> Recording:
    uses: dict[str, Use] = {}
    gaps, errors = list[str](), list[str]()
    for sample in samples:
        try:
            recording = sample.record(mode)
        except Exception as error:
            errors.append(one_line(error, 120))
            continue
        gaps += recording.gaps
        for use in recording.uses:
            uses.setdefault(use.case.id, replace(use, sites=()))
    if errors:
        gaps.append(f"{len(errors)} of {len(samples)} samples could not be traced: {errors[0]}")
        if not uses:
            return Recording(error=gaps[-1])
    return Recording(tuple(uses.values()), tuple(dict.fromkeys(gaps)))


class _Placement(TorchFunctionMode):
    """Tells the tensors that a sample puts on the device from those that it keeps on the CPU."""

    def __init__(self) -> None:
        super().__init__()
        self.on_device: Any = WeakIdKeyDictionary()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = list(leaves((args, kwargs)))
        moves = any(isinstance(v, str | torch.device) and str(v) == str(BACKEND) for v in given)
        moves |= any(isinstance(v, torch.Tensor) and v in self.on_device for v in given)
        if moves and func == torch.Tensor.device.__get__:
            return BACKEND
        result = func(*args, **(kwargs or {}))
        if moves and func is not torch.Tensor.cpu:
            self.on_device.update(dict.fromkeys(tensors_in(result)))
        return result


class _Sample(torch.nn.Module):
    """One sample, as a module whose inputs are its tensors."""

    def __init__(self, entry: Any, sample: Any, placement: _Placement) -> None:
        super().__init__()
        self._function = entry.op
        self._values, self._tree = tree_flatten(((sample.input, *sample.args), sample.kwargs))
        tensors = {at: v for at, v in enumerate(self._values) if isinstance(v, torch.Tensor)}
        self._positions = [at for at, tensor in tensors.items() if tensor in placement.on_device]
        # A sample that ignores the device would reach no backend at all.
        self._positions = self._positions or list(tensors)
        self._placeless = (
            entry.is_factory_function and not tensors and "device" not in sample.kwargs
        )

    def forward(self, *tensors: torch.Tensor) -> Any:
        given = dict(zip(self._positions, tensors, strict=True))
        values = [given.get(at, value) for at, value in enumerate(self._values)]
        args, kwargs = tree_unflatten(values, self._tree)
        if self._placeless:
            kwargs["device"] = BACKEND
        return self._function(*args, **kwargs)

    def record(self, mode: str) -> Recording:
        if MODES[mode].exports:
            graph = record_export(export(self, self._inputs(), {}), self._inputs(), {})
        elif MODES[mode].differentiates:
            graph = self._record_training()
        else:
            graph = record_eager(self, self._inputs(), {})
        return dedupe(graph, _DETAIL)

    def _record_training(self) -> Any:
        """With every float differentiated, or only the first where PyTorch refuses the others."""
        inputs = self._inputs()
        floats = [tensor.requires_grad_() for tensor in inputs if tensor.is_floating_point()]
        try:
            outputs = [t for t in tensors_in(self(*inputs)) if t.requires_grad]
            torch.autograd.grad([t.sum().abs() for t in outputs], floats, allow_unused=True)
        except (RuntimeError, ValueError):
            for tensor in floats[1:]:
                tensor.requires_grad_(False)
        return record_eager(self, inputs, {}, train=True)

    def _inputs(self) -> tuple[torch.Tensor, ...]:
        return tuple(self._values[at].detach().clone() for at in self._positions)


if __name__ == "__main__":
    sys.stdout.write("\n".join(entries()))
