"""PyTorch/XLA. Its lowerings are C++, so its counters tell what ran where."""

import contextlib
import importlib
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
import torch_xla
import torch_xla.backends
from torch_xla.debug import metrics

from opcov.backends import fingerprint, package_digests
from opcov.backends.base import Adapter, Dialect, Evidence
from opcov.records.backends import Settings
from opcov.records.jobs import Code
from opcov.records.op_names import base_name, without_overload
from opcov.records.verdicts import Lowering

# Counted for every in-place call and every scalar read.
_BOOKKEEPING = ("xla::_propagate_xla_data", "aten::_local_scalar_dense")
# The converter refuses the ops that would fall back to the CPU.
_NOT_CONVERTED = re.compile(r"ops not capturable by Pytorch/XLA: (\w+::\w+)")


class TorchXla(Adapter):
    # Its cache of compiled programs confuses some that differ only in shape, as for `exponential_`.
    order_matters = True
    is_lazy = True
    export_route: str | None = "exported_program_to_stablehlo"

    def __init__(self, name: str, settings: Settings) -> None:
        super().__init__(name, settings)
        self.package = torch_xla
        self.compiler = "openxla"

    def start(self) -> None:
        # This must come before any backward pass on the CPU, which would break those on XLA.
        self.device = torch_xla.device()
        self.platform = str(torch_xla.runtime.device_type()).lower()
        if self.settings.matmul_precision:
            torch_xla._XLAC._xla_set_mat_mul_precision(self.settings.matmul_precision)
        self.precision = torch_xla._XLAC._xla_get_mat_mul_precision()

    def running(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return contextlib.nullcontext()

    def seed(self, seed: int) -> None:
        super().seed(seed)
        torch_xla.manual_seed(seed)

    def download(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        # One program for all of them. It also stores their values, so that reading a tensor
        # twice does not compute its whole history twice. `sync_xla_data` would let XLA reuse
        # buffers that other live tensors still need.
        torch_xla._XLAC._xla_sync_multi(list(tensors), [], wait=True, sync_xla_data=False)
        return [tensor.cpu().detach() for tensor in tensors]

    def end_step(self) -> None:
        torch_xla.sync()

    def compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def fed(flag: torch.Tensor, *tensors: torch.Tensor) -> Any:
            # The bridge fails on an output that is an input under another name, as that of a lone
            # `detach` is. Inside a model, a call's arguments are computed values.
            computed = (torch.where(flag, t, t) if t.device.type == "xla" else t for t in tensors)
            return function(*computed)

        program = super().compiled(fed)
        return lambda *tensors: program(self.upload(torch.tensor(True)), *tensors)

    def convert(self, program: torch.export.ExportedProgram) -> Callable[..., Any]:
        stablehlo = importlib.import_module("torch_xla.stablehlo")
        try:
            converted = stablehlo.exported_program_to_stablehlo(program)
        finally:
            # One that raises leaves scalars to become constants, and any leaves a graph that the
            # next conversion would run, and fail on.
            torch_xla._XLAC._set_xla_all_numbers_special_scalars(False)
            torch_xla._XLAC._clear_pending_irs(str(self.device))
        return lambda *tensors: self.to_host(converted(*tensors))

    def missing_op(self, error: BaseException) -> str | None:
        found = _NOT_CONVERTED.search(str(error))
        return found[1].replace("::", ".") if found else super().missing_op(error)

    @contextlib.contextmanager
    def observing(self) -> Iterator[Evidence]:
        evidence = Evidence()
        # Until a step ends, each random op lengthens the program that derives the next seed.
        torch_xla._XLAC._xla_set_rng_seed(torch_xla._XLAC._xla_get_rng_seed(""), "")
        metrics.clear_counters()
        try:
            yield evidence
        finally:
            for counter in sorted(set(metrics.counter_names()).difference(_BOOKKEEPING)):
                namespace, _, name = counter.partition("::")
                if namespace == "xla":
                    op = f"aten.{name.removesuffix('_symint')}"
                    evidence.lowerings.append(Lowering(counter, op, counter))
                elif name:
                    evidence.fallbacks.append(without_overload(counter))

    @contextlib.contextmanager
    def precise(self) -> Iterator[None]:
        def upload(tensor: torch.Tensor) -> torch.Tensor:
            # A graph's hash leaves out the precision, so an equal one is not compiled anew.
            moved = Adapter.upload(self, tensor)
            return torch.where(Adapter.upload(self, torch.tensor(True)), moved, moved)

        before, self.precision = self.precision, "highest"
        torch_xla._XLAC._xla_set_mat_mul_precision(self.precision)
        try:
            with mock.patch.object(
                self, "upload", self.upload if self.platform == "cpu" else upload
            ):
                yield
        finally:
            self.precision = before
            torch_xla._XLAC._xla_set_mat_mul_precision(before)

    def dialect(self) -> Dialect:
        precision = self.settings.matmul_precision
        set_up = f"torch_xla.backends.set_mat_mul_precision({precision!r})"
        return Dialect(
            "xla",
            ("torch_xla", "torch_xla.backends") if precision else ("torch_xla",),
            (set_up,) if precision else (),
            test_file="test/test_operations.py",
            test_class="test_utils.XlaTestCase",
            compiled='torch.compile(function, backend="openxla")',
        )

    def export_dialect(self) -> Dialect:
        dialect = self.dialect()
        line = "outputs = torch_xla.stablehlo.exported_program_to_stablehlo(program)(*inputs)"
        return replace(
            dialect, imports=(*dialect.imports, "torch_xla.stablehlo"), converter=(line,)
        )

    def code(self) -> Code:
        names = ("torch_xla", *sorted(name for name in sys.modules if name.startswith("_XLAC")))
        roots = (root for name in names if "." not in name for root in package_digests.locate(name))
        memory, on_cpu = os.environ.get("OPCOV_DIGESTS"), self.platform == "cpu"
        digest = fingerprint.digest(
            [package_digests.read(root, memory, on_cpu).digest for root in roots]
        )
        return Code(digest, digest)

    def hardware(self) -> str:
        return f"{self.platform} {torch_xla._XLAC._xla_device_kind(str(self.device))}"

    def lowerings(self) -> list[Lowering]:
        registered = torch._C._dispatch_get_registrations_for_dispatch_key("XLA")
        names = sorted(
            {base_name(without_overload(name)) for name in registered if name.startswith("aten::")}
        )
        return [Lowering(f"xla::{name}", f"aten.{name}", f"xla::{name}") for name in names]

    def registration(self, op: str) -> str:
        return (
            f"List `{base_name(op)}` under `full_codegen` in `codegen/xla_native_functions.yaml`. "
            "Then write its `Lower` in `torch_xla/csrc/ops/ops_lower_fn.cpp`, and its output shape "
            "in `torch_xla/csrc/ops/ops_xla_shape_fn.cpp`."
        )

    def implementation(self, op: str, label: str, evidence: Evidence) -> Lowering:
        # Functionalization sends an in-place op to the lowering of its out-of-place twin.
        name = base_name(label)
        name = name if name.endswith("__") else name.removesuffix("_")
        counters = [lowering.id for lowering in evidence.lowerings]
        twins = (f"aten.{name}", f"aten.{name}_")
        own = [lowering.id for lowering in evidence.lowerings if lowering.op in twins]
        return Lowering(f"xla::{name}", label, ", ".join(own or counters) or None)
