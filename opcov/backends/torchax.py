"""torchax: Python lowerings to JAX, reached through a function mode and a dispatch mode."""

import contextlib
import functools
import importlib
import inspect
import re
import sys
import traceback
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any
from unittest import mock

import jax
import torch
from torch.utils._pytree import tree_map

from opcov.backends import (
    fingerprint,
    interpreter_startup,
    jax_autograd,
    jax_transforms,
    lowering_library,
    workaround_prelude,
)
from opcov.backends.base import Adapter, Dialect, Evidence, InnerCall, restoring_members
from opcov.backends.jax_speed import compile_overhead
from opcov.backends.jaxprs import program_of
from opcov.backends.reachable_code import Reach
from opcov.backends.registry import describe
from opcov.backends.shared_code import SourceTree
from opcov.calls import gradients, operations
from opcov.calls.aten_names import label
from opcov.calls.exporting import as_tensor
from opcov.records.backends import Setting, Settings
from opcov.records.gate import Entry, Outline, Program
from opcov.records.guidance import Cure
from opcov.records.jobs import Code
from opcov.records.op_names import base_name, without_overload
from opcov.records.verdicts import Kind, Lowering

_NO_LOWERING = re.compile(r"Operator with name (\S+) has no lowering")
# The converter asserts that its table has the op, and has it as a function of JAX arrays.
_NOT_CONVERTED = re.compile(
    r"(?:[\w.]+\.\w+|Operator\(.*)\n\nWhile executing .*?target=torch\.ops\.([\w.]+)"
)
# Each compiled program holds memory and several memory mappings, of which a process has 65,530.
_MAX_COMPILED = 2000
# The later one wins.
_TABLES = ("_decomps", "_ops")


class Torchax(Adapter):
    import_name = "torchax"
    cure_kinds: tuple[str, ...] = ("lowering", "twin", "decomposition", "detour", "backward")
    compiles_closures = True
    export_route: str | None = "exported_program_to_jax"
    shows_lookups = True
    preloads = ("torchvision",)
    routes = "opcov.backends.jax_routes:JaxRoutes"
    scripts: tuple[str, ...] = (*Adapter.scripts, "opcov.backends.jax_gate_scripts")

    def __init__(self, name: str, settings: Settings) -> None:
        super().__init__(name, settings)
        # The lowering of nms is registered only if torchvision came first, as it does in a model.
        with contextlib.suppress(ImportError, RuntimeError):
            importlib.import_module("torchvision")
        self.package = importlib.import_module(self.import_name)
        self.libraries = [torch, jax, importlib.import_module("jaxlib")]
        for table in ("jaten", "jtorch"):
            importlib.import_module(f"{self.import_name}.ops.{table}")
        # Read now, since a maintainer may edit the files while the check runs.
        self._source = SourceTree(self.package, "ops")
        self._asked: set[Any] = set()
        self._asked_by_jax: set[Any] = set()
        self._in_jax = 0
        self._evidence = Evidence()
        self._listener: Callable[[InnerCall], None] | None = None
        # One entry for each lowering that is running.
        self._stack: list[InnerCall | None] = []
        self._by_op: dict[str, Lowering] = {}
        self._compiled = 0

    def start(self) -> None:
        if self.settings.x64:
            jax.config.update("jax_enable_x64", True)
        if self.settings.matmul_precision:
            jax.config.update("jax_default_matmul_precision", self.settings.matmul_precision)
        compile_overhead.lighten_compilation()
        # The user's own code may have changed what JAX compiles a primitive to.
        if not (self.settings.imports or interpreter_startup.patches()):
            self.heeds_precision = not compile_overhead.share_programs()
        self.narrows = not jax.config.jax_enable_x64
        self.precision = jax.config.jax_default_matmul_precision or "default"
        self.platform = jax.default_backend()
        self.device = torch.device("jax:0")
        jax.monitoring.register_event_duration_secs_listener(self._count_compilation)
        self.env = self.package.default_env()
        self._tensor_class = type(self.upload(torch.zeros(1)))
        for cure in self.settings.cures if describe(self.name).stand_ins else ():
            self._register(cure)
        for name in _TABLES:
            if hasattr(self.env, name):
                setattr(self.env, name, _Watched(getattr(self.env, name), self._note_lookup))
            for key, operator in getattr(self.env, name, {}).items():
                lowering = self._describe(operations.name_of(key), operator.func)
                self._by_op[lowering.op] = lowering
                operator.func = self._logged(key, operator.func, lowering, operator.is_jax_function)

    def effective_settings(self) -> dict[str, Setting]:
        is_on = bool(self.settings.cures and describe(self.name).stand_ins)
        return super().effective_settings() | ({"workaround": True} if is_on else {})

    def _note_lookup(self, key: Any) -> None:
        # JAX may remember what a lowering did, so that a later case depends on this unseen.
        (self._asked_by_jax if self._in_jax else self._asked).add(key)

    def take_lookups(self) -> tuple[str, ...]:
        asked, self._asked = self._asked | self._asked_by_jax, set()
        return tuple(sorted(set(map(_key_name, asked))))

    def code(self) -> Code:
        place = (str(self._source.root), [self.import_name])
        registry = self.package.ops.ops_registry
        registered = (registry.all_aten_ops, registry.all_torch_functions)
        reach, found = Reach(*place, self._opaque()), defaultdict(list)
        # The converter reads the registry, and not the environment's tables.
        for at, table in enumerate((*(getattr(self.env, n, {}) for n in _TABLES), *registered)):
            for key, operator in table.items():
                found[_key_name(key)].append((at, reach.of(operator)[0]))
        entries = {key: fingerprint.digest(parts) for key, parts in found.items()}
        shared = self._source.shared_code(Reach(*place, (*self._opaque(), *registered)))
        core = fingerprint.digest(shared.digest, self.env.config)
        whole = fingerprint.digest(self._source.whole_digest(), sorted(entries.items()))
        return Code(core, whole, entries, shared.anchors, shared.by_file)

    def _opaque(self) -> tuple[object, ...]:
        """These lead to every lowering, and what a call takes from them is noted as it runs."""
        return self.env, type(self.env).load_ops

    def outline(self, root: str, modules: Collection[str]) -> Outline:
        methods = defaultdict(list)
        for name, method in (pair for kind in self.tensor_classes() for pair in vars(kind).items()):
            if inspect.isfunction(method) and _is_operation(key := f"torch.Tensor.{name}"):
                methods[key].append(method)
        apart = [method for own in methods.values() for method in own]
        reach = Reach(root, modules, self._opaque(), apart)
        found: dict[str, tuple[Any, dict[str, bool]]] = {k: (m[0], {}) for k, m in methods.items()}
        for name in _TABLES:
            for key, operator in getattr(self.env, name, {}).items():
                found[_key_name(key)] = (operator.func.__wrapped__, _flags(operator))
        entries = {}
        for key, (function, flags) in found.items():
            own = self._describe(key, function)
            digest, lines, names = reach.of((function, flags, methods[key]))
            in_torch = not flags.get("is_jax_function", True)
            entries[key] = Entry(own.op, own.source, digest, lines, names if in_torch else ())
        digest, lines, _ = reach.of((type(self.env), self._tensor_class, self.env.config))
        return Outline(entries, Entry("", None, digest, lines), reach.files())

    def program(
        self, function: Callable[..., Any], tensors: gradients.Tensors, wrt: Sequence[int]
    ) -> Program:
        return program_of(*jax_transforms.trace(self.env, self.owns, function, tensors, wrt))

    def needs_host(self, error: BaseException) -> bool:
        is_listed = isinstance(error, jax.errors.ConcretizationTypeError) and "tolist" in str(error)
        return is_listed or isinstance(error, jax.errors.TracerArrayConversionError)

    def hardware(self) -> str:
        return jax.devices()[0].device_kind

    def support(self, op: Any) -> str:
        keys = (op, op.overloadpacket)
        operators = [getattr(self.env, name, {}).get(key) for name in _TABLES[::-1] for key in keys]
        operator = next(filter(None, operators), None)
        if operator is not None:
            source = self._describe("", operator.func).source or ""
            return "lowered" if source.startswith(f"{self.import_name}/ops/") else "decomposed"
        is_composite = op.has_kernel_for_dispatch_key(
            torch._C.DispatchKey.CompositeImplicitAutograd
        )
        return "decomposed" if is_composite else "absent"

    def lowerings(self) -> list[Lowering]:
        found = (self._describe(operations.name_of(k), op.func) for k, op in self.env._ops.items())
        return [each for each in found if (each.source or "").startswith(self.import_name)]

    def autocasting(self, dtype: torch.dtype) -> Any:
        if not hasattr(self.env, "override_property"):
            return contextlib.nullcontext()
        return self.package.amp.autocast("jax", dtype)

    def compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return jax_transforms.jit(self.env, self.owns, function)

    def convert(self, program: torch.export.ExportedProgram) -> Callable[..., Any]:
        export = importlib.import_module(f"{self.import_name}.export")
        weights, function = export.exported_program_to_jax(program)

        def run(*tensors: Any) -> Any:
            self._limit_compiled()
            moved: list[Any] = list(map(self.upload, tensors))
            return function(weights, [tensor.jax() for tensor in moved])

        return run

    def lowering_of(self, op: Any) -> Lowering:
        keys = (op, op.overloadpacket)
        for key in keys:
            self._note_lookup(key)
        table = self.package.ops.ops_registry.all_aten_ops
        found = (self._describe(operations.name_of(k), table[k].func) for k in keys if k in table)
        name = without_overload(str(op))
        return next(found, Lowering(name, name))

    def vjp(
        self,
        function: gradients.Function,
        tensors: gradients.Tensors,
        wrt: Sequence[int],
        cotangent: gradients.Cotangent,
    ) -> list[torch.Tensor]:
        def seed(position: int, output: Any) -> Any:
            made: Any = self.upload(cotangent(position, as_tensor(output)))
            return made.jax()

        return jax_transforms.vjp(self.env, self.owns, function, tensors, wrt, seed)

    def _count_compilation(self, event: str, *_: Any, **__: Any) -> None:
        self._compiled += event.endswith("/backend_compile_duration")

    def _limit_compiled(self) -> None:
        if self._compiled > _MAX_COMPILED:
            jax.clear_caches()
            self._compiled = 0

    def running(self) -> Any:
        return self.env

    def seed(self, seed: int) -> None:
        super().seed(seed)
        if hasattr(self.env, "manual_seed"):
            self.env.manual_seed(seed)

    def upload(self, tensor: torch.Tensor) -> torch.Tensor:
        # On a CPU, JAX adopts the memory that it is given.
        copy = tensor.detach().resolve_conj().resolve_neg().clone()
        with self.env, compile_overhead.placing_without_compiling():
            return copy.to("jax")

    def owns(self, tensor: torch.Tensor) -> bool:
        return hasattr(tensor, "_env")

    def download(self, tensors: Sequence[Any]) -> list[torch.Tensor]:
        # Slices are lazy views, which `jax()` evaluates. Their bounds may be tensors too.
        with self.env:
            arrays = [tensor.jax() for tensor in tensors]
        return list(map(as_tensor, arrays))

    @contextlib.contextmanager
    def observing(self) -> Iterator[Evidence]:
        self._limit_compiled()
        self._evidence = Evidence()
        try:
            yield self._evidence
        finally:
            self._evidence = Evidence()

    @contextlib.contextmanager
    def intercepting(self, listener: Callable[[InnerCall], None]) -> Iterator[None]:
        self._listener = listener
        try:
            yield
        finally:
            self._listener = None

    def widened(self) -> Any:
        return jax.enable_x64(True) if hasattr(jax, "enable_x64") else jax.experimental.enable_x64()

    def precise(self) -> Any:
        return jax.default_matmul_precision("highest")

    def missing_op(self, error: BaseException) -> str | None:
        if isinstance(error, AssertionError) and (refused := _NOT_CONVERTED.match(str(error))):
            return refused[1]
        found = _NO_LOWERING.search(str(error))
        if found is None:
            return super().missing_op(error)
        return found[1].replace("::", ".") if "::" in found[1] else f"aten.{found[1]}"

    def implementation(self, op: str, label: str, evidence: Evidence) -> Lowering:
        base = base_name(op.removesuffix(".__set__"))
        method = vars(self._tensor_class).get(base) if op.startswith("torch.Tensor.") else None
        if method is not None:
            return self._locate(label, getattr(method, "fget", method), "override")
        if len(evidence.outermost) == 1:
            only = evidence.outermost[0]
            is_unnamed = only.op.startswith("torch.")
            return Lowering(only.id, label, only.source, only.kind) if is_unnamed else only
        if not evidence.outermost and label in ("aten.to", "aten._to_copy"):
            return self._locate(label, type(self.env)._to_copy, "override")
        if not evidence.outermost and label in self._by_op:
            return self._by_op[label]
        return super().implementation(op, label, evidence)

    def dialect(self) -> Dialect:
        settings = {
            "jax_enable_x64": not self.narrows,
            "jax_default_matmul_precision": jax.config.jax_default_matmul_precision,
        }
        set_up = tuple(f"jax.config.update({k!r}, {v!r})" for k, v in settings.items() if v)
        imports = ("jax", self.import_name) if set_up else (self.import_name,)
        scope = f"{self.import_name}.default_env()"
        interop = f"{self.import_name}.interop"
        return Dialect(
            "jax",
            imports,
            set_up,
            scope,
            "test/test_misc.py",
            compiled=f"{interop}.torch_view(jax.jit({interop}.jax_view(function)))",
            gradient=f"{interop}.torch_view(jax.grad({interop}.jax_view(function), wrt))",
            autocast=f"{self.import_name}.amp.autocast(device, {{}})",
        )

    def export_dialect(self) -> Dialect:
        dialect, name = self.dialect(), self.import_name
        converter = (
            f"weights, function = {name}.export.exported_program_to_jax(program)",
            f"arrays = function(weights, [{name}.ops.mappings.t2j(each) for each in inputs])",
            f"outputs = [{name}.ops.mappings.j2t(jax.numpy.asarray(each)) for each in arrays]",
        )
        return replace(dialect, imports=(*dialect.imports, f"{name}.export"), converter=converter)

    def registration(self, op: str) -> str:
        module = importlib.import_module(f"{self.import_name}.ops.jaten")
        file, lines = (
            fingerprint.short_path(inspect.getfile(module)),
            inspect.getsource(module).splitlines(),
        )
        table = "mutation_ops_to_functional"
        start = next((n for n, line in enumerate(lines, 1) if line.startswith(table)), None)
        if start and op.endswith("_") and op[:-1] in self._by_op:
            return (
                f"Add this entry to `{table}` at `{file}:{start}`:\n\n```python\n"
                f"torch.ops.{op}: op_base.InplaceOp(torch.ops.{op[:-1]}),\n```"
            )
        packet: Any = operations.resolve(op)
        schema = getattr(packet, packet.overloads()[0])._schema
        parameters = ", ".join(
            p.name + (f"={p.default_value!r}" if p.has_default_value() else "")
            for p in schema.arguments
        )
        returns = "a tuple of jax.Arrays" if len(schema.returns) > 1 else "a jax.Array"
        needs_import = "" if op.startswith("aten.") else f" Import `{op.partition('.')[0]}` first."
        return (
            f"Add a function to `{file}`.{needs_import}\n\n```python\n@op(torch.ops.{op})\n"
            f"def _{op.replace('.', '_')}({parameters}):\n"
            f"  ...  # Tensors arrive as jax.Arrays. Return {returns}.\n```"
        )

    def bypassing(self, ops: Collection[str]) -> Any:
        packets: dict[str, Any] = {op: operations.resolve(op) for op in ops}
        overloads = [
            f"{op}.{name}" for op, packet in packets.items() for name in packet.overloads()
        ]
        return self.curing(Cure("detour", (*packets, *overloads)))

    @contextlib.contextmanager
    def curing(self, cure: Cure) -> Iterator[None]:
        ops, registry = _Watched(self.env._ops, self._note_lookup), self.package.ops.ops_registry
        try:
            with (
                restoring_members((*self.tensor_classes(), type(self.env._function_mode))),
                mock.patch.dict(registry.all_aten_ops),
                mock.patch.dict(registry.all_torch_functions),
            ):
                self._register(cure)
                yield
        finally:
            self.env._ops = ops

    def _register(self, cure: Cure) -> None:
        if cure.kind == "lowering":
            source = lowering_library.as_module(cure.ops)
            exec(compile(source, "workaround.py", "exec"), {"__name__": "workaround"})
        elif cure.kind == "backward":
            jax_autograd.enable_backward(self.package)
        else:
            for op in cure.ops:
                workaround_prelude.register(self.package, cure.kind, op)

    def tensor_classes(self) -> list[type]:
        view = getattr(sys.modules.get(f"{self.import_name}.view"), "View", None)
        return [self._tensor_class, *filter(None, [view])]

    def view_code_in(self, error: BaseException) -> Lowering | None:
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        for frame in reversed(frames):
            if frame.f_globals.get("__name__") == f"{self.import_name}.view":
                code = frame.f_code
                file = fingerprint.short_path(code.co_filename)
                name = getattr(code, "co_qualname", code.co_name)
                return Lowering(f"{file}:{name}", name, f"{file}:{code.co_firstlineno}", "override")
        return None

    def method_of(self, tensor: torch.Tensor, op: str, label: str) -> Lowering | None:
        kind, name = type(tensor), base_name(op)
        if not op.startswith("torch.Tensor.") or kind not in self.tensor_classes():
            return None
        if inspect.isfunction(method := vars(kind).get(name)):
            return self._locate(label, method, "override")
        if name not in vars(self._tensor_class):
            return None
        file, line = fingerprint.short_path(inspect.getfile(kind)), inspect.getsourcelines(kind)[1]
        return Lowering(f"{file}:{kind.__name__}.{name}", label, f"{file}:{line}", "override")

    def _describe(self, op: str, function: Any) -> Lowering:
        return self._locate(
            label(op), function, "override" if op.startswith("torch.") else "lowering"
        )

    def _locate(self, op: str, function: Any, kind: Kind) -> Lowering:
        while isinstance(function, functools.partial):
            function = function.func
        function = inspect.unwrap(function)
        shared = not inspect.isfunction(function) or "<" in function.__qualname__
        code = getattr(
            function if inspect.isroutine(function) else function.__call__, "__code__", None
        )
        if code is None:
            return Lowering(op, op, None, kind)
        file = fingerprint.short_path(code.co_filename)
        # Wrapper objects and closures serve many ops with one piece of code.
        name = op if shared else function.__qualname__
        return Lowering(f"{file}:{name}", op, f"{file}:{code.co_firstlineno}", kind)

    def _logged(
        self, key: Any, function: Any, lowering: Lowering, is_jax: bool = False
    ) -> Callable[..., Any]:
        def logged(*args: Any, **kwargs: Any) -> Any:
            self._note_lookup(key)
            evidence, is_outermost = self._evidence, not self._stack
            if lowering not in evidence.lowerings:
                evidence.lowerings.append(lowering)
            if is_outermost:
                evidence.outermost.append(lowering)
            inner = self._announce(key, lowering, args, kwargs)
            self._stack.append(inner)
            self._in_jax += is_jax
            try:
                return function(*args, **kwargs)
            except self.package.tensor.OperatorNotFound:
                # This is also how an override hands a call back to PyTorch.
                if is_outermost:
                    evidence.outermost.pop()
                if inner is not None:
                    inner.declined = True
                raise
            except Exception:
                evidence.raised_in = evidence.raised_in or lowering
                raise
            finally:
                self._in_jax -= is_jax
                self._stack.pop()

        logged.__wrapped__ = function  # type: ignore[attr-defined]
        return logged

    def _announce(self, key: Any, lowering: Lowering, args: Any, kwargs: Any) -> InnerCall | None:
        def to_host(value: Any) -> Any:
            if isinstance(value, torch.Tensor) and self.owns(value):
                value = value.jax()  # type: ignore[attr-defined]
            if not isinstance(value, jax.Array):
                return value
            tensor = as_tensor(value)
            # PyTorch wants 64-bit indices, which these were before they were narrowed.
            return tensor.long() if self.narrows and tensor.dtype == torch.int32 else tensor

        if self._listener is None:
            return None
        kwargs = {name: value for name, value in kwargs.items() if name != "env"}
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            args, kwargs = tree_map(to_host, (args, kwargs))
        inner = InnerCall(lowering, key, args, kwargs, self._stack[-1] if self._stack else None)
        self._listener(inner)
        return inner


class _Watched(dict[Any, Any]):
    """A table that reports each key that it is asked for."""

    def __init__(self, table: dict[Any, Any], note: Callable[[Any], None]) -> None:
        super().__init__(table)
        self._note = note

    def get(self, key: Any, default: Any = None) -> Any:
        self._note(key)
        return super().get(key, default)

    def __contains__(self, key: object) -> bool:
        self._note(key)
        return super().__contains__(key)

    def __getitem__(self, key: Any) -> Any:
        self._note(key)
        return super().__getitem__(key)


_key_name = functools.cache(operations.name_of)


def _flags(operator: Any) -> dict[str, bool]:
    return {name: value for name, value in vars(operator).items() if isinstance(value, bool)}


def _is_operation(name: str) -> bool:
    with contextlib.suppress(operations.UnknownOperation):
        return bool(operations.resolve(name))
    return False
