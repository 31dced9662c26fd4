"""torch.onnx's dynamo exporter, whose lowerings are onnxscript's, and ONNX Runtime on the CPU."""

import functools
import importlib
import inspect
import re
from collections.abc import Callable, Collection
from typing import Any

import onnxruntime
import torch
from onnxruntime.capi import onnxruntime_pybind11_state as runtime
from torch.export import ExportedProgram

from opcov.backends.base import Dialect
from opcov.backends.converter import Converter
from opcov.backends.fingerprint import digest_files, files_of, short_path
from opcov.backends.reachable_code import Reach
from opcov.calls import operations
from opcov.errors import one_line
from opcov.records.backends import Settings
from opcov.records.gate import Entry, Outline
from opcov.records.jobs import Code
from opcov.records.op_names import base_name, without_overload
from opcov.records.verdicts import Lowering

_EXPORTER = "torch.onnx._internal.exporter"
_TORCH_LIB = "onnxscript.function_libs.torch_lib"
_UNDISPATCHED = re.compile(r"found for <\w+\(op='([\w.]+)', overload='(\w+)'\)>")
_RUNTIME_PREFIX = re.compile(r"\[ONNXRuntimeError\] : \d+ : \w+ : ")
_RUNTIME_ERRORS = (runtime.Fail, runtime.InvalidArgument, runtime.InvalidGraph)


class ExporterError(Exception):
    """A lowering or a pass of the exporter raises."""


class NoKernel(Exception):
    """The graph is valid, and ONNX Runtime lacks a kernel for one of its nodes."""


class GraphRefused(Exception):
    """ONNX Runtime does not take the graph."""


class Onnx(Converter):
    export_route: str | None = "torch.onnx.export"
    preloads = ("onnx", "onnx_ir")

    def __init__(self, name: str, settings: Settings) -> None:
        super().__init__(name, settings)
        # Not before now, since a gate first chooses which copy of onnxscript to import.
        self.package = importlib.import_module("onnxscript")
        self.libraries = [torch, self.package, onnxruntime]
        # Read now, since a maintainer may edit the files while the check runs.
        self._digest = digest_files(files_of(self.package))
        self._errors = importlib.import_module(f"{_EXPORTER}._errors")
        self._scripts: set[Any] = set()
        self._note_calls_of(self.package.OnnxFunction)
        # Each export builds this table anew, which takes longer than converting a call does.
        registry: Any = importlib.import_module(f"{_EXPORTER}._registration").ONNXRegistry
        registry.from_torchlib = staticmethod(_remembered(registry.from_torchlib))
        opset = inspect.signature(torch.onnx.export).parameters["opset_version"].default
        self._registry = functools.partial(
            registry.from_torchlib, opset_version=opset or _default_opset()
        )
        self._registry()

    def convert(self, program: ExportedProgram) -> Callable[..., Any]:
        try:
            made: Any = torch.onnx.export(program, (), dynamo=True, verbose=False)
        except torch.onnx.OnnxExporterError as error:
            cause = _first_cause(error)
            if isinstance(cause, self._errors.DispatchError):
                raise cause from None
            raise ExporterError(one_line(cause)) from None
        try:
            made.initialize_inference_session(_session)
        except runtime.NotImplemented as error:
            raise NoKernel(f"ONNX Runtime has no kernel: {_text(error)}") from None
        except _RUNTIME_ERRORS as error:
            raise GraphRefused(f"ONNX Runtime refuses the graph: {_text(error)}") from None
        (output,) = program.graph.find_nodes(op="output")
        results = (each.meta.get("val") for each in output.args[0] if hasattr(each, "meta"))
        is_complex = [torch.is_tensor(each) and each.is_complex() for each in results]

        def run(*tensors: torch.Tensor) -> list[torch.Tensor]:
            # ONNX has no complex numbers, and gives pairs of floats for them.
            found = made(*(tensor.contiguous() for tensor in tensors))
            pairs = zip(found[::-1], is_complex[::-1], strict=False)
            return [torch.view_as_complex(t) if is_pair else t for t, is_pair in pairs][::-1]

        return run

    def missing_op(self, error: BaseException) -> str | None:
        found = isinstance(error, self._errors.DispatchError) and _UNDISPATCHED.search(str(error))
        return f"{found[1]}.{found[2]}" if found else None

    def lowering_of(self, op: Any) -> Lowering:
        for each in self._registry().get_decomps(op):
            code = _python_of(each.onnx_function).__code__
            if not each.is_complex:
                file, name = short_path(code.co_filename), without_overload(str(op))
                return Lowering(f"{file}:{code.co_name}", name, f"{file}:{code.co_firstlineno}")
        return super().lowering_of(op)

    def _note_calls_of(self, scripted: Any) -> None:
        original = scripted.__call__

        def call(function: Any, *args: Any, **kwargs: Any) -> Any:
            self._scripts.add(function.function)
            return original(function, *args, **kwargs)

        scripted.__call__ = call

    def take_scripted(self) -> Collection[Callable[..., Any]]:
        taken, self._scripts = self._scripts, set()
        return taken

    def code(self) -> Code:
        return Code(self._digest, self._digest)

    def outline(self, root: str, modules: Collection[str]) -> Outline:
        table = importlib.import_module(f"{_TORCH_LIB}.registration").default_registry
        kinds = (self.package.OnnxFunction, self.package.TracedOnnxFunction)
        opsets = self.package.values.Opset.cache.values()
        reach, entries = Reach(root, modules, (table, *kinds, *opsets)), {}
        for name, found in table.items():
            key = name.replace("::", ".") + ".default" * ("." not in name)
            digest, lines, _ = reach.of(list(map(_python_of, (*found.overloads, *found.complex))))
            source = "{}:{}".format(*lines[0]) if lines else None
            entries[key] = Entry(without_overload(key), source, digest, lines)
        # The optimizer and the rewriter see every graph.
        others = (each for each in reach.loaded() if not each.__name__.startswith(_TORCH_LIB))
        values = (value for module in others for _, value in sorted(vars(module).items()))
        code = [each for each in values if inspect.isfunction(each) or inspect.isclass(each)]
        digest, lines, _ = Reach(root, modules, (table, *opsets)).of(code)
        return Outline(entries, Entry("", None, digest, lines), reach.files())

    def support(self, op: Any) -> str:
        if self._registry().is_registered(op):
            return "lowered"
        key = torch._C.DispatchKey.CompositeImplicitAutograd
        is_known = op in torch._decomp.decomposition_table or op.has_kernel_for_dispatch_key(key)
        return "decomposed" if is_known else "absent"

    def dialect(self) -> Dialect:
        return Dialect(
            "cpu", converter=("outputs = torch.onnx.export(program, dynamo=True)(*inputs)",)
        )

    def registration(self, op: str) -> str:
        packet: Any = operations.resolve(op)
        schema = getattr(packet, packet.overloads()[0])._schema
        parameters = ", ".join(parameter.name for parameter in schema.arguments)
        name = ".".join(filter(None, (schema.name, schema.overload_name)))
        return (
            "Add a function to `onnxscript/function_libs/torch_lib/ops/core.py`. If the op has one "
            "that does not take complex tensors, give the new one `complex=True`.\n\n```python\n"
            f'@torch_op("{name}", trace_only=True)\n'
            f"def aten_{base_name(op)}({parameters}):\n"
            "    ...  # Build the result from `op`, the ONNX opset.\n```"
        )


def _python_of(lowering: Any) -> Any:
    """The function that a traced or a scripted lowering was made from."""
    return getattr(lowering, "func", getattr(lowering, "function", lowering))


def _default_opset() -> int:
    from torch.onnx import _constants

    return _constants.ONNX_DEFAULT_OPSET


def _session(model: str | bytes) -> Any:
    options = onnxruntime.SessionOptions()
    # There is a worker for each core.
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def _remembered(build: Callable[..., Any]) -> Callable[..., Any]:
    """The table holds the ops of a library, such as torchvision, only once that is imported."""
    cached = functools.cache(lambda loaded, *args, **kwargs: build(*args, **kwargs))
    return lambda *args, **kwargs: cached(operations.loaded_libraries(), *args, **kwargs)


def _first_cause(error: BaseException) -> BaseException:
    return _first_cause(error.__cause__) if error.__cause__ else error


def _text(error: Exception) -> str:
    return _RUNTIME_PREFIX.sub("", str(error))
