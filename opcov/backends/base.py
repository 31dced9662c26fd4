"""What opcov asks of a backend, implemented for any torch device."""

import contextlib
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from opcov.backends import DEVICE_PREFIX, cures
from opcov.calls.arguments import tensors_in
from opcov.calls.operations import resolve
from opcov.names import without_overload
from opcov.records import Cure, Lowering, Settings

_NO_KERNEL = re.compile(r"(?:Could not run|The operator) '(\w+::[\w.]+)'")


@dataclass
class Evidence:
    """What the backend did for one call."""

    lowerings: list[Lowering] = field(default_factory=list)
    # Those among them that no other lowering called.
    outermost: list[Lowering] = field(default_factory=list)
    fallbacks: list[str] = field(default_factory=list)


@dataclass
class InnerCall:
    """One of the calls that a composite call comes down to, with its arguments on the CPU."""

    lowering: Lowering
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    caller: "InnerCall | None" = None
    # The lowering passed the call on without handling it.
    declined: bool = False


@dataclass(frozen=True)
class Dialect:
    """How a script that has no opcov reaches the backend, and where its tests live."""

    device: str
    imports: tuple[str, ...] = ()
    set_up: tuple[str, ...] = ()
    # A context manager that calls must run in.
    scope: str | None = None
    test_file: str | None = None
    test_class: str = "unittest.TestCase"


class Adapter:
    """Made in the fork server, where it may import the backend but must not start it."""

    # Whether 64-bit tensors become 32-bit ones.
    narrows = False
    # Whether what a worker ran before can change a result, so that failures need a fresh one.
    order_matters = False
    # Entered around each call, inside `running`.
    overlay: AbstractContextManager[Any] = contextlib.nullcontext()
    # The kinds of cure that `curing` can try, best first.
    cure_kinds: tuple[str, ...] = ("twin", "decomposition")

    def __init__(self, name: str, settings: Settings) -> None:
        self.name = name
        self.settings = settings
        self.package: ModuleType = torch
        self.libraries: list[ModuleType] = [torch]

    def start(self) -> None:
        """Start the backend, in a worker."""
        self.device = torch.empty(0, device=self.name.removeprefix(DEVICE_PREFIX)).device
        self.download([self.upload(torch.zeros(1))])
        self.platform = self.device.type
        self.precision = self.settings.matmul_precision or "highest"

    def effective_settings(self) -> dict[str, Any]:
        return {"x64": not self.narrows, "matmul_precision": self.precision}

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """The state in which users run their models."""
        before = torch.get_float32_matmul_precision()
        torch.set_float32_matmul_precision(self.precision.replace("default", "medium"))
        try:
            yield
        finally:
            torch.set_float32_matmul_precision(before)

    def seed(self, seed: int) -> None:
        torch.manual_seed(seed)

    def upload(self, tensor: torch.Tensor) -> torch.Tensor:
        """A copy on the backend that shares no memory with the original."""
        return tensor.to(self.device, copy=True)

    def owns(self, tensor: torch.Tensor) -> bool:
        return tensor.device.type == self.device.type

    def download(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Copies on the CPU. This forces any work that the backend has put off."""
        return [tensor.detach().to("cpu", copy=True) for tensor in tensors]

    def observing(self) -> AbstractContextManager[Evidence]:
        return contextlib.nullcontext(Evidence())

    def intercepting(self, listener: Callable[[InnerCall], None]) -> AbstractContextManager[Any]:
        """Tell the listener of each inner call before it runs."""
        return self._overlaid(_Interceptor(self, listener))

    def widened(self) -> AbstractContextManager[Any]:
        """Keep 64-bit tensors as they are."""
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def precise(self) -> Iterator[None]:
        """Compute as accurately as the backend can."""
        before, self.precision = self.precision, "highest"
        try:
            yield
        finally:
            self.precision = before

    def missing_op(self, error: BaseException) -> str | None:
        """The op or overload that has no implementation, if that is what the error says."""
        found = _NO_KERNEL.search(str(error)) if isinstance(error, NotImplementedError) else None
        return found[1].replace("::", ".") if found else None

    def implementation(self, op: str, label: str, evidence: Evidence) -> Lowering:
        """What answers for the call `op` as a whole, when no inner call is at fault."""
        return Lowering(label, label)

    def dialect(self) -> Dialect:
        return Dialect(str(self.device))

    def registration(self, op: str) -> str | None:
        """Where and how this backend adds a lowering for `op`, as Markdown."""
        return None

    def curing(self, cure: Cure) -> AbstractContextManager[Any]:
        """Run calls with the cure in place of the op's lowering."""
        op = resolve(cure.ops[0])
        stand_in = cures.twin(op) if cure.kind == "twin" else cures.decomposition(op)
        return self._overlaid(_Substitute(op, stand_in))

    def bypassing(self, ops: Collection[str]) -> AbstractContextManager[Any] | None:
        """Run some aten ops on the CPU wherever they are reached, if the backend allows that."""
        return None

    @contextlib.contextmanager
    def _overlaid(self, mode: TorchDispatchMode) -> Iterator[None]:
        self.overlay = mode
        try:
            yield
        finally:
            del self.overlay

    def to_host(self, value: Any) -> Any:
        """Nested values with the backend's tensors downloaded."""
        return tree_map_only(
            torch.Tensor, lambda t: self.download([t])[0] if self.owns(t) else t, value
        )


class _Substitute(TorchDispatchMode):
    def __init__(self, op: Any, function: Callable[..., Any]) -> None:
        super().__init__()
        self._op, self._function = op, function

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self._function if func is self._op else func)(*args, **(kwargs or {}))


class _Interceptor(TorchDispatchMode):
    def __init__(self, adapter: Adapter, listener: Callable[[InnerCall], None]) -> None:
        super().__init__()
        self._adapter = adapter
        self._listener = listener

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        adapter, kwargs = self._adapter, kwargs or {}
        lowering = adapter.implementation(str(func), without_overload(str(func)), Evidence())
        self._listener(InnerCall(lowering, func, *adapter.to_host((args, kwargs))))
        result = func(*args, **kwargs)
        # A lazy backend must fail here, if it is going to, and not during a later call.
        adapter.download([tensor for tensor in tensors_in(result) if adapter.owns(tensor)])
        return result
