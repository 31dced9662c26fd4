"""What opcov asks of a backend, implemented for any torch device."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import torch
from torch.export.passes import move_to_device_pass
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from opcov.backends import device_messages, workaround_prelude
from opcov.backends.converted_calls import ConvertedCalls
from opcov.backends.registry import DEVICE_PREFIX
from opcov.calls import gradients
from opcov.calls.arguments import tensors_in
from opcov.calls.operations import resolve
from opcov.records.backends import Setting, Settings
from opcov.records.gate import Outline, Program
from opcov.records.guidance import Cure
from opcov.records.jobs import Code
from opcov.records.op_names import without_overload
from opcov.records.verdicts import Lowering

_COMPOSITE = (
    "CompositeImplicitAutograd",
    "CompositeExplicitAutograd",
    "CompositeExplicitAutogradNonFunctional",
)


@dataclass
class Evidence:
    """What the backend did for one call."""

    lowerings: list[Lowering] = field(default_factory=list)
    # Those among them that no other lowering called.
    outermost: list[Lowering] = field(default_factory=list)
    fallbacks: list[str] = field(default_factory=list)
    # The innermost lowering that an exception came out of.
    raised_in: Lowering | None = None
    # And the code for views that it came out of, which is no lowering.
    raised_in_view: Lowering | None = None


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
    # Expressions for `function` compiled, and for its gradient by the positions in `wrt`.
    compiled: str = "torch.compile(function)"
    gradient: str = "by_autograd"
    # What a model writes for autocast, with a place for the dtype.
    autocast: str = "torch.autocast(torch.device(device).type, {})"
    # For a converter, the lines that lead from `program` and `inputs` to its `outputs`.
    converter: tuple[str, ...] = ()


class Adapter:
    """Made in the fork server, where it may import the backend but must not start it."""

    # Whether 64-bit tensors become 32-bit ones.
    narrows = False
    # Whether what a worker ran before can change a result, so that failures need a fresh one.
    order_matters = False
    # Whether calls only build a graph, which is compiled once a value is read.
    is_lazy = False
    # Whether it is a `Converter`, which runs exported programs and nothing else.
    is_converter = False
    # Entered around each call, inside `running`.
    overlay: AbstractContextManager[Any] = contextlib.nullcontext()
    # The kinds of cure that `curing` can try, best first.
    cure_kinds: tuple[str, ...] = ("twin", "decomposition")
    # Whether `compiled` takes any function, and not only an fx module.
    compiles_closures = False
    # The name of its converter. Without one, an exported program's calls are made as they are.
    export_route: str | None = None
    # Whether `take_lookups` tells which lowerings a call reached.
    shows_lookups = False
    # Whether a higher matmul precision may change a result. On a CPU, XLA has only the one.
    heeds_precision = True
    # Slow imports that do not import the backend, and that its builds can therefore share.
    preloads: tuple[str, ...] = ()
    # The class that knows how users run a whole module on this backend.
    routes = "opcov.backends.routes:Routes"
    # The modules of small scripts by which the gate tests what no call or route reaches.
    scripts: tuple[str, ...] = ("opcov.backends.device_gate_scripts",)

    def __init__(self, name: str, settings: Settings) -> None:
        self.name = name
        self.settings = settings
        self.package: ModuleType = torch
        self.libraries: list[ModuleType] = [torch]
        self.compiler = "inductor"

    def start(self) -> None:
        """Start the backend, in a worker."""
        self.device = torch.empty(0, device=self.name.removeprefix(DEVICE_PREFIX)).device
        self.download([self.upload(torch.zeros(1))])
        self.platform = self.device.type
        # A device's own package may have chosen another precision than torch's "highest".
        own = torch.get_float32_matmul_precision().replace("medium", "default")
        self.precision = self.settings.matmul_precision or own
        named = self.platform if self.platform in torch._dynamo.list_backends() else "inductor"
        # The CPU is the control, and is not there to test a compiler.
        self.compiler = "aot_eager" if self.platform == "cpu" else named

    def effective_settings(self) -> dict[str, Setting]:
        return {"x64": not self.narrows, "matmul_precision": self.precision}

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """The state in which users run their models."""
        cudnn = torch.backends.cudnn
        before = torch.get_float32_matmul_precision(), cudnn.allow_tf32
        torch.set_float32_matmul_precision(self.precision.replace("default", "medium"))
        # Convolutions have a switch of their own, which is on by default.
        cudnn.allow_tf32 = self.precision != "highest"
        try:
            yield
        finally:
            torch.set_float32_matmul_precision(before[0])
            cudnn.allow_tf32 = before[1]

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

    def end_step(self) -> None:
        """Compute all that has been put off, as users do between the steps of a loop."""

    def tensor_classes(self) -> Sequence[type]:
        """Its own subclasses of Tensor, whose methods no mode sees."""
        return ()

    def autocasting(self, dtype: torch.dtype) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, dtype)

    def compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """A function of tensors, compiled as the backend's users do it."""
        torch._dynamo.reset()
        optimised = torch.compile(function, backend=self.compiler, dynamic=False)

        def run(*tensors: torch.Tensor) -> Any:
            with self.running():
                return optimised(*tensors)

        return run

    def convert(self, program: torch.export.ExportedProgram) -> Callable[..., Any]:
        """The result takes the program's inputs as CPU tensors, and returns tensors or arrays."""
        module = move_to_device_pass(program, self.device).module()

        def run(*tensors: torch.Tensor) -> Any:
            moved = list(map(self.upload, tensors))
            with self.running():
                return module(*moved)

        return lambda *tensors: self.to_host(run(*tensors))

    @functools.cached_property
    def converted_calls(self) -> ConvertedCalls:
        # A lazy backend compiles a converted program again each time that it is called.
        return ConvertedCalls(self.convert, lambda: self.precision, reruns=not self.is_lazy)

    def lowering_of(self, op: Any) -> Lowering:
        """What answers for an overload that its converter is left with."""
        name = without_overload(str(op))
        return self.implementation(str(op), name, Evidence())

    def vjp(
        self,
        function: gradients.Function,
        tensors: gradients.Tensors,
        wrt: Sequence[int],
        cotangent: gradients.Cotangent,
    ) -> list[torch.Tensor]:
        """Gradients by the tensors at some positions, taken as the backend's users do it."""
        with self.running():
            return gradients.by_autograd(function, tensors, wrt, cotangent)

    @contextlib.contextmanager
    def observing(self) -> Iterator[Evidence]:
        evidence = Evidence()
        with device_messages.noting_fallbacks(evidence.fallbacks):
            yield evidence

    def intercepting(self, listener: Callable[[InnerCall], None]) -> AbstractContextManager[Any]:
        """Tell the listener of each inner call before it runs."""
        return self._overlaid(_Interceptor(self, listener))

    def widened(self) -> AbstractContextManager[Any]:
        """Keep 64-bit tensors as they are."""
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def precise(self) -> Iterator[None]:
        """Multiply matrices at the highest precision."""
        before, self.precision = self.precision, "highest"
        try:
            yield
        finally:
            self.precision = before

    def missing_op(self, error: BaseException) -> str | None:
        """The op or overload that has no implementation, if that is what the error says."""
        return device_messages.missing_op(error)

    def view_code_in(self, error: BaseException) -> Lowering | None:
        """The innermost function of the backend's views that an error came through, if any."""
        return None

    def method_of(self, tensor: torch.Tensor, op: str, label: str) -> Lowering | None:
        """Where its class answers for a method of Tensor, or would have to."""
        return None

    def implementation(self, op: str, label: str, evidence: Evidence) -> Lowering:
        """What answers for the call `op` as a whole, when no inner call is at fault."""
        return Lowering(label, label)

    def dialect(self) -> Dialect:
        compiled = f"torch.compile(function, backend={self.compiler!r})"
        return Dialect(str(self.device), compiled=compiled)

    def export_dialect(self) -> Dialect:
        return self.dialect()

    def code(self) -> Code | None:
        """Digests of the backend's code. With None, which a plug-in inherits, nothing is cached."""
        # A plain device's code is in packages, all of which the survey covers.
        return Code("", "") if type(self) is Adapter else None

    def outline(self, root: str, modules: Collection[str]) -> Outline | None:
        """What each entry of its table leads to. With None, opcov looks for the table itself."""
        return None

    def program(
        self, function: Callable[..., Any], tensors: gradients.Tensors, wrt: Sequence[int]
    ) -> Program | None:
        """What a function traces to, or its gradient by some positions, if the backend shows it."""
        return None

    def needs_host(self, error: BaseException) -> bool:
        """Whether `program` raised this because a lowering takes its values to the host."""
        return False

    def hardware(self) -> str:
        module = getattr(torch, self.device.type, None)
        return getattr(module, "get_device_name", lambda: self.platform)()

    def take_lookups(self) -> tuple[str, ...]:
        """The keys of `Code.entries` that were asked for since the last time."""
        return ()

    def take_scripted(self) -> Collection[Callable[..., Any]]:
        """The functions used since the last time that are compiled from source, and never run."""
        return ()

    def support(self, op: Any) -> str:
        """How an aten overload is provided: lowered, decomposed, falling back or absent."""
        key = torch._C._dispatch_key_for_device(self.device.type)
        if op.has_kernel_for_dispatch_key(getattr(torch._C.DispatchKey, key)):
            return "lowered"
        if any(
            op.has_kernel_for_dispatch_key(getattr(torch._C.DispatchKey, k)) for k in _COMPOSITE
        ):
            return "decomposed"
        has_fallback = torch._C._dispatch_has_backend_fallback(getattr(torch._C.DispatchKey, key))
        return "falling back" if has_fallback and device_messages.falls_back() else "absent"

    def lowerings(self) -> list[Lowering]:
        """All that the backend has, where `observing` reports which of them a call used."""
        return []

    def registration(self, op: str) -> str | None:
        """Where and how this backend adds a lowering for `op`, as Markdown."""
        return None

    def curing(self, cure: Cure) -> AbstractContextManager[Any]:
        """Run calls with the cure in place of the op's lowering."""
        op = resolve(cure.ops[0])
        stand_in = (
            workaround_prelude.twin(op)
            if cure.kind == "twin"
            else workaround_prelude.decomposition(op)
        )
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
        """Nested values with the backend's tensors downloaded, all at once."""
        leaves = (leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor))
        owned = list(filter(self.owns, leaves))
        copies = iter(self.download(owned) if owned else ())
        return tree_map_only(torch.Tensor, lambda t: next(copies) if self.owns(t) else t, value)


@contextlib.contextmanager
def restoring_members(classes: Iterable[type]) -> Iterator[None]:
    """Undo what is set on these classes, or deleted from them, meanwhile."""
    before = {kind: dict(vars(kind)) for kind in classes}
    try:
        yield
    finally:
        for kind, members in before.items():
            for name in vars(kind).keys() - members.keys():
                delattr(kind, name)
            for name, member in members.items():
                if name not in vars(kind) or vars(kind)[name] is not member:
                    setattr(kind, name, member)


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
