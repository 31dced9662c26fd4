"""A backend that is a converter: it takes an exported program, and returns something to call."""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from opcov.backends.base import Adapter, Dialect
from opcov.backends.registry import converter_target
from opcov.calls.exporting import as_returned, as_tensor, export
from opcov.errors import OpcovError, suggestion
from opcov.records.jobs import Code


class Converter(Adapter):
    """It defines `convert` and `export_route`."""

    cure_kinds: tuple[str, ...] = ()
    is_converter = True
    scripts: tuple[str, ...] = ()

    def start(self) -> None:
        self.device, self.platform, self.precision = torch.device("cpu"), "cpu", "highest"

    def support(self, op: Any) -> str:
        return "unknown"

    def code(self) -> Code:
        """The survey covers every file that the converter loads."""
        return Code("", "")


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
            made = f"runpy.run_path({self._location!r})[{self._name!r}]"
            folder = f"sys.path.insert(0, {str(Path(self._location).parent)!r})"
            return Dialect("cpu", ("runpy", "sys"), (folder,), converter=_by_call(made))
        made = f"{self._location}.{self._name}"
        return Dialect("cpu", (self._location,), converter=_by_call(made))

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


def _by_call(function: str) -> tuple[str, ...]:
    return (
        f"outputs = torch.utils._pytree.tree_leaves({function}(program)(*inputs))",
        "outputs = [t if torch.is_tensor(t) else torch.tensor(t.__array__()) for t in outputs]",
    )
