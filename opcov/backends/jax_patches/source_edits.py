"""Each kind of candidate fix as an edit to the source of torchax or torch_xla2."""

import ast
import inspect
import keyword
import pkgutil
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch._decomp
from torch._prims.context import torch_to_refs_map

from opcov.backends import lowering_library
from opcov.backends.jax_patches.draft import (
    DECOMPOSITIONS,
    LOWERINGS,
    OVERRIDES,
    Draft,
    end_of,
    wrapped,
)
from opcov.backends.jax_patches.shipped import with_shipped
from opcov.calls import operations
from opcov.records.guidance import FixTarget
from opcov.records.op_names import without_overload

# Arguments that say how to store a result, or give its size ahead. They change no value.
_HINTS = ("layout", "pin_memory", "memory_format", "non_blocking", "output_size", "implicit")
_AFFIXES = re.compile(r"^_*(unsafe_|special_|linalg_|native_)?|(_copy|_functional|_forward)$")
_JAX_MODULES = ("numpy", "scipy.special", "nn", "lax", "numpy.linalg", "lax.linalg", "numpy.fft")
_JAX_NAMES = {"dim": "axis", "keepdim": "keepdims", "weight": "weights"}
_TWINS, _OUT_VARIANTS = "mutation_ops_to_functional", "_out_variant_to_functional"
_TO_DEVICE = """\
  # PyTorch takes these from the CPU beside a device's tensors.
  {name} = torch.utils._pytree.tree_map_only(
    torch.Tensor, lambda t: {env}.to_xla(t) if t.device.type == "cpu" else t, {name}
  )
"""


@dataclass(frozen=True)
class Target:
    """What is to be fixed."""

    # The aten overloads that the failing calls reach on the CPU.
    overloads: tuple[Any, ...]
    # The table's keys for the broken code. A missing op has none.
    keys: tuple[Any, ...] = ()
    # The torch functions that the models call, by name, and where they pass tensors on the CPU.
    calls: tuple[str, ...] = ()
    host_positions: tuple[int, ...] = ()
    # The tensor class's own methods that may be at fault.
    methods: tuple[str, ...] = ()
    # The sets of ops in opcov's own library of lowerings that may be the cure.
    shipped: tuple[tuple[str, ...], ...] = ()

    @classmethod
    def of(cls, named: FixTarget) -> "Target":
        overloads, keys = (tuple(map(_callable, names)) for names in (named.overloads, named.keys))
        return cls(overloads, keys, named.calls, named.host_positions, named.methods, named.shipped)


def _callable(name: str) -> Any:
    return pkgutil.resolve_name(name if name.startswith("torch.") else f"torch:ops.{name}")


# What it does, and the source with it made.
Proposal = tuple[str, Draft]


def use_shipped_lowering(draft: Draft, target: Target) -> Iterator[Proposal]:
    for ops in target.shipped if draft.folder.name == lowering_library.BACKEND else ():
        names = _spans(dict.fromkeys(map(without_overload, ops)))
        yield f"use opcov's lowering of {names}", with_shipped(draft, ops)


def accept_storage_hints(draft: Draft, target: Target) -> Iterator[Proposal]:
    names = dict.fromkeys(p.name for op in target.overloads for p in op._schema.arguments)
    for found in filter(None, map(draft.registration, target.keys)):
        function, arguments = found.function, found.function.args
        own = [each.arg for each in (*arguments.args, *arguments.kwonlyargs)]
        lacking = [name for name in names if name in _HINTS and name not in own]
        if lacking and not arguments.kwarg:
            items = [*ast.unparse(arguments).split(", "), *(f"{name}=None" for name in lacking)]
            tail = f" -> {ast.unparse(function.returns)}:" if function.returns else ":"
            text = wrapped(f"def {function.name}", items, tail) + "\n"
            edited = draft.replaced(found.file, function.lineno, _header_end(draft, found), text)
            yield f"accept {_spans(lacking)}, on which no value depends", edited


def _header_end(draft: Draft, found: Any) -> int:
    lines = draft.text(found.file).split("\n")
    numbers = range(found.function.lineno, found.function.body[0].lineno)
    return next(n for n in numbers if re.search(r"\)( -> .*)?:( +#.*)?$", lines[n - 1]))


def move_host_tensors(draft: Draft, target: Target) -> Iterator[Proposal]:
    if not target.host_positions:
        return
    summary = "move the tensors that are on the CPU to the device first"
    for found in filter(None, map(draft.registration, target.keys)):
        names = [each.arg for each in found.function.args.args]
        moved = [name for at, name in enumerate(names) if at in target.host_positions]
        kept = [name for name in names if name not in moved]
        # JAX's lowerings get arrays, and a CPU tensor is refused before it reaches them.
        if moved and kept and not found.flag("is_jax_function", True):
            env = "env" if "env" in names else f"{kept[0]}._env"
            text = "".join(_TO_DEVICE.format(name=name, env=env) for name in moved)
            has_docstring = ast.get_docstring(found.function) is not None
            last = end_of(found.function.body[0]) if has_docstring else _header_end(draft, found)
            yield summary, draft.replaced(found.file, last + 1, last, text)
    functions = {call: pkgutil.resolve_name(call) for call in target.calls}
    if functions and not any(map(draft.registration, functions.values())):
        for call in functions:
            body = _TO_DEVICE.format(name="args", env="env") + f"  return {call}(*args, **kwargs)"
            draft = _with_override(draft, call, body, needs_env=True)
        yield summary, draft


def _with_override(draft: Draft, call: str, body: str, needs_env: bool = False) -> Draft:
    name = "_" + call.replace(".", "_").lower()
    flags = ["is_jax_function=False", *["needs_env=True"] * needs_env]
    head = f"def {name}(*args, {'env, ' * needs_env}**kwargs):"
    source = "\n".join((wrapped("@register_function", [call, *flags]), head, body))
    return draft.with_function(OVERRIDES, name, source)


def _in_place_packet(target: Target) -> Any:
    packets = {op.overloadpacket for op in target.overloads}
    packet = packets.pop() if len(packets) == 1 else None
    return packet if packet and re.search(r"[^_]_$", packet.__name__) else None


def _wraps_twins(draft: Draft) -> bool:
    """Whether the table holds `InplaceOp`s. An older one holds the out-of-place ops themselves."""
    table = draft.table(LOWERINGS, _TWINS)
    return isinstance(table, ast.Dict) and isinstance(table.values[0], ast.Call)


def write_result_back(draft: Draft, target: Target) -> Iterator[Proposal]:
    """An in-place op's JAX lowering can only return its result."""
    is_possible = _in_place_packet(target) and _wraps_twins(draft) and len(target.keys) == 1
    found = draft.registration(target.keys[0]) if is_possible else None
    if found and found.flag("is_jax_function", True) and not found.flag("needs_env", False):
        reshapes = any(torch.Tag.inplace_view in op.tags for op in target.overloads)
        options = f"{found.function.name}, {'replace=True, ' * reshapes}is_jax_func=True"
        entry = f"{ast.unparse(found.argument)}: op_base.InplaceOp({options})"
        edited = draft.without(found.key, keep_function=True).with_entry(LOWERINGS, _TWINS, entry)
        yield f"write the result of `{found.function.name}` back to its argument", edited


def use_out_of_place_twin(draft: Draft, target: Target) -> Iterator[Proposal]:
    if (packet := _in_place_packet(target)) and draft.table(LOWERINGS, _TWINS):
        for name in (packet.__name__[:-1], f"{packet.__name__}functional"):
            if hasattr(torch.ops.aten, name):
                twin = f"torch.ops.aten.{name}"
                value = f"op_base.InplaceOp({twin})" if _wraps_twins(draft) else twin
                entry = f"torch.ops.{packet}: {value}"
                yield (
                    f"run the out-of-place twin of `{packet}`, and copy the result",
                    _cleared(draft, target).with_entry(LOWERINGS, _TWINS, entry),
                )
    outs = [op for op in target.overloads if any(p.name == "out" for p in op._schema.arguments)]
    if outs and draft.table(LOWERINGS, _OUT_VARIANTS):
        for op in outs:
            entry = f"torch.ops.{op}: op_base.OutVariant(torch.ops.{op.overloadpacket})"
            draft = draft.without(op).with_entry(LOWERINGS, _OUT_VARIANTS, entry)
        yield f"run {_spans(outs)} without `out`, and copy the result", draft


def _stem(op: Any) -> str:
    return _AFFIXES.sub("", getattr(op, "overloadpacket", op).__name__)


def share_sibling_lowering(draft: Draft, target: Target) -> Iterator[Proposal]:
    """The lowering of another overload, or of the same op under another name."""
    if target.keys or not target.overloads:
        return
    stems = set(map(_stem, target.overloads))
    lowerings = (f for f in draft.registrations() if f.file == LOWERINGS and f.key is not None)
    for found in {f.function: f for f in lowerings if _stem(f.key) in stems}.values():
        flags, line = list(map(ast.unparse, found.decorator.keywords)), found.decorator.lineno
        text = "".join(
            wrapped("@op", [f"torch.ops.{op}", *flags]) + "\n" for op in target.overloads
        )
        summary = f"let the lowering of `{found.key}` serve {_spans(target.overloads)} too"
        yield summary, draft.replaced(LOWERINGS, line, line - 1, text)


def _cleared(draft: Draft, target: Target) -> Draft:
    for key in target.keys:
        draft = draft.without(key)
    return draft


def delete_override(draft: Draft, target: Target) -> Iterator[Proposal]:
    for name in target.methods:
        summary = f"delete the tensor class's own `{name}`, since PyTorch's is right"
        yield summary, draft.without_method(name)
    if (edited := _cleared(draft, target)).texts != draft.texts:
        names = _spans(map(operations.name_of, target.keys))
        yield f"delete the backend's own {names}, since PyTorch's decomposition is right", edited


def use_decomposition(draft: Draft, target: Target) -> Iterator[Proposal]:
    known = torch._decomp.decomposition_table
    names = (
        name for name in ("DECOMPOSITIONS", "EXTRA_DECOMP") if draft.table(DECOMPOSITIONS, name)
    )
    table = next(names, None)
    if not (table and target.overloads and all(op in known for op in target.overloads)):
        return
    draft = _cleared(draft, target)
    # A lowering of the whole packet served its other overloads too.
    listed = (
        op.overloadpacket if op.overloadpacket in target.keys else op for op in target.overloads
    )
    for op in dict.fromkeys(listed):
        draft = draft.with_entry(DECOMPOSITIONS, table, f"torch.ops.{op}")
    for op in target.overloads:
        if op._schema.is_mutable and draft.table(DECOMPOSITIONS, "MUTABLE_DECOMPOSITION"):
            draft = draft.with_entry(DECOMPOSITIONS, "MUTABLE_DECOMPOSITION", f"torch.ops.{op}")
    yield f"use PyTorch's decomposition of {_spans(target.overloads)}", draft


def _with_lowering(
    draft: Draft, op: Any, flags: list[str], parameters: list[str], body: str
) -> Draft:
    name = "_" + str(op).removesuffix(".default").replace(".", "_").lower()
    lines = (wrapped("@op", [f"torch.ops.{op}", *flags]), wrapped(f"def {name}", parameters, ":"))
    return draft.without(op).with_function(LOWERINGS, name, "\n".join((*lines, body)))


def use_composite_kernel(draft: Draft, target: Target) -> Iterator[Proposal]:
    """For an overload that a lowering of its whole packet catches, and was not written for."""
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    composites = [op for op in target.overloads if op.has_kernel_for_dispatch_key(key)]
    for op in composites:
        body = wrapped(f"return torch.ops.{op}.decompose", ["*args", "**kwargs"], indent=2)
        draft = _with_lowering(draft, op, ["is_jax_function=False"], ["*args", "**kwargs"], body)
    if composites:
        yield f"let PyTorch build {_spans(composites)} from other ops", draft


def use_jax_namesake(draft: Draft, target: Target) -> Iterator[Proposal]:
    """JAX's function of the same name. An argument that it lacks is refused, never ignored."""
    if len(target.overloads) != 1 or target.overloads[0]._schema.is_mutable:
        return
    (op,) = target.overloads
    for module in _JAX_MODULES:
        function = getattr(pkgutil.resolve_name(f"jax.{module}"), _stem(op), None)
        if not callable(function) or inspect.isclass(function):
            continue
        theirs, parameters, given = inspect.signature(function).parameters, [], []
        for p in op._schema.arguments:
            name, their_name = (
                p.name + "_" * keyword.iskeyword(p.name),
                _JAX_NAMES.get(p.name, p.name),
            )
            if not p.has_default_value():
                parameters.append(name)
                given.append(name)
            elif their_name in theirs:
                parameters.append(f"{name}={p.default_value!r}")
                given.append(f"{their_name}={name}")
            elif not p.kwarg_only:
                break
        spelt = f"jax.{module}.{_stem(op)}".replace("jax.numpy", "jnp")
        body = wrapped(f"return {spelt}", given, indent=2)
        yield f"lower `{op}` to `{spelt}`", _with_lowering(draft, op, [], parameters, body)


def use_python_reference(draft: Draft, target: Target) -> Iterator[Proposal]:
    """PyTorch's Python reference for the function that the models call, where that is this op."""
    stems = set(map(_stem, target.overloads))
    for call in target.calls:
        function = pkgutil.resolve_name(call)
        reference = torch_to_refs_map().get(function)
        if inspect.isfunction(reference) and reference.__name__ in stems:
            name = f"{reference.__module__}.{reference.__name__}"
            body = wrapped(f"return {name}", ["*args", "**kwargs"], indent=2)
            yield f"use `{name}` for `{call}`", _with_override(draft.without(function), call, body)


def _spans(names: Any) -> str:
    return ", ".join(f"`{name}`" for name in names)
