"""A backend that is a converter: it takes an exported program, and returns something to call."""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.export._trace  # Here, and not in each worker.
from torch.export import ExportedProgram

from opcov.backends.base import Adapter, Dialect, Evidence
from opcov.backends.converted_calls import ConvertedCalls
from opcov.backends.descriptors import converter_target
from opcov.backends.routes import Caller, Harness, Route, Routes
from opcov.calls.exporting import Inputs, as_returned, as_tensor, export, export_flat, flat_inputs
from opcov.errors import OpcovError, suggestion
from opcov.records.backends import Settings
from opcov.records.jobs import Code
from opcov.records.modes import Mode
from opcov.records.names import without_overload
from opcov.records.verdicts import Lowering


class Converter(Adapter):
    cure_kinds: tuple[str, ...] = ()
    is_converter = True
    routes = "opcov.backends.converter:ConverterRoutes"

    def __init__(self, name: str, settings: Settings) -> None:
        super().__init__(name, settings)
        self.calls = ConvertedCalls(self.convert)

    def start(self) -> None:
        self.device, self.platform, self.precision = torch.device("cpu"), "cpu", "highest"

    def convert(self, program: ExportedProgram) -> Callable[..., Any]:
        """The result takes the program's inputs as CPU tensors, and returns tensors or arrays."""
        raise NotImplementedError

    def lowering_of(self, op: Any) -> Lowering:
        """What answers for an overload that the converter is left with."""
        name = without_overload(str(op))
        return Lowering(name, name)

    def implementation(self, op: str, label: str, evidence: Evidence) -> Lowering:
        # A call that writes is given a clone to write to.
        left = [each for each in evidence.lowerings if each.op != "aten.clone"]
        own = [each for each in evidence.lowerings if each.op == label]
        return own[0] if own else left[0] if len(left) == 1 else Lowering(label, label)

    def support(self, op: Any) -> str:
        return "unknown"

    def code(self) -> Code:
        """The survey covers every file that the converter loads."""
        return Code("", "")


class ConverterRoutes(Routes):
    adapter: Converter

    def of(self, mode: Mode) -> list[Route]:
        def bind(program: ExportedProgram, harness: Harness) -> Caller:
            run = self.adapter.convert(program)

            def call(inputs: Inputs) -> Any:
                with torch.no_grad():
                    return as_returned(program, run(*flat_inputs(inputs))), {}

            return call

        return [Route(self.adapter.export_route or "convert", bind, "none", export_flat)]


class UsersConverter(Converter):
    """`convert:TARGET`. It is imported in each worker, since that may start threads."""

    export_route: str | None = "convert(program)"

    def start(self) -> None:
        super().start()
        self._location, self._name = converter_target(self.name)
        self.package = self._imported()
        function = getattr(self.package, self._name, None)
        if not callable(function):
            known = (name for name, value in vars(self.package).items() if callable(value))
            raise OpcovError(
                f"{self._location} has no function {self._name!r}.{suggestion(self._name, known)} "
                "Define one that takes an ExportedProgram and returns something to call"
            )
        self._function, self.export_route = function, f"{self._name}(program)"
        self._try_out()

    def convert(self, program: ExportedProgram) -> Callable[..., Any]:
        return self._function(program)

    def dialect(self) -> Dialect:
        if self._location.endswith(".py"):
            made = f"runpy.run_path({self._location!r})[{self._name!r}](program)"
            folder = f"sys.path.insert(0, {str(Path(self._location).parent)!r})"
            return Dialect("cpu", ("runpy", "sys"), (folder,), converter=made)
        made = f"{self._location}.{self._name}(program)"
        return Dialect("cpu", (self._location,), converter=made)

    def _imported(self) -> Any:
        if not self._location.endswith(".py"):
            sys.path.insert(0, str(Path.cwd()))
            return importlib.import_module(self._location)
        path = Path(self._location).resolve()
        # Last, so that a file named after the library that it uses does not hide that.
        sys.path.append(str(path.parent))
        spec: Any = importlib.util.spec_from_file_location("converter", path)
        module = sys.modules["opcov_converter"] = importlib.util.module_from_spec(spec)
        sys.modules.setdefault("converter", module)
        spec.loader.exec_module(module)
        return module

    def _try_out(self) -> None:
        """On one sum of integers. To raise is any converter's right, and is left to the check."""

        class Sum(torch.nn.Module):
            def forward(self, x: torch.Tensor) -> torch.Tensor:
                return x + x

        given, what = torch.arange(2), f"{self._name}() in {self._location}"
        program = export(Sum(), (given,), {})
        try:
            run = self.convert(program)
            found = run(given) if callable(run) else None
        except Exception:
            return
        if not callable(run):
            raise OpcovError(
                f"{what} returned {type(run).__name__}. It must return something to call with the "
                "program's inputs"
            )
        try:
            self.narrows = as_tensor(as_returned(program, found)).dtype == torch.int32
        except (TypeError, ValueError) as error:
            raise OpcovError(f"What {what} returned must give tensors or arrays: {error}") from None
