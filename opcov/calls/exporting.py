"""Exported programs as converters get them, and converters' results as the programs return them."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.export._trace  # In the fork server, and not in each worker.
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind
from torch.utils import _pytree as pytree

from opcov.calls.arguments import constant

# A call's positional and keyword inputs.
Inputs = tuple[tuple[Any, ...], dict[str, Any]]


def export(
    module: torch.nn.Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    dynamic_shapes: Any = None,
) -> ExportedProgram:
    # These guards need a C++ compiler and setuptools, and nothing here checks them.
    settings = {"enable_cpp_symbolic_shape_guards": False}
    known = {name: value for name, value in settings.items() if hasattr(torch._dynamo.config, name)}
    with torch.no_grad(), torch._dynamo.config.patch(known):
        return torch.export.export(
            module, args, kwargs, dynamic_shapes=dynamic_shapes, strict=False
        )


@functools.cache
def lighten_decomposing() -> None:
    """Each decomposition looks up all of PyTorch's composite ops some twenty times over.

    That is a quarter of what converting one call costs, and is needed only once they have changed.
    """
    utils: Any = torch._export.utils
    if look_up := getattr(utils, "_materialize_cpp_cia_ops", None):
        listed = torch._C._dispatch_get_registrations_for_dispatch_key
        once = functools.cache(lambda count: look_up())
        utils._materialize_cpp_cia_ops = lambda: once(len(listed("CompositeImplicitAutograd")))
        utils._collect_all_valid_cia_ops()


def flat_inputs(inputs: Inputs) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(inputs) if isinstance(leaf, torch.Tensor)]


def with_flat_inputs(inputs: Inputs, tensors: Sequence[torch.Tensor]) -> Inputs:
    remaining = iter(tensors)
    return pytree.tree_map_only(torch.Tensor, lambda _: next(remaining), inputs)


def export_flat(
    source: torch.nn.Module | ExportedProgram, inputs: Inputs, dynamic_shapes: Any = None
) -> ExportedProgram:
    """A program whose inputs are positional tensors, which is all that a converter must take."""
    is_flat = not inputs[1] and all(isinstance(each, torch.Tensor) for each in inputs[0])
    if isinstance(source, torch.nn.Module) and (is_flat or dynamic_shapes):
        source = export(source, *inputs, dynamic_shapes)
    if isinstance(source, ExportedProgram) and is_flat:
        return source
    module, dims = source, None
    if isinstance(source, ExportedProgram):
        module = source.module()
        dims = tuple(
            {axis: Dim.DYNAMIC for axis, size in enumerate(shape) if not isinstance(size, int)}
            for shape in _input_shapes(source)
        )

    class Flat(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model: Any = module

        def forward(self, *tensors: torch.Tensor) -> Any:
            args, kwargs = with_flat_inputs(inputs, tensors)
            return self.model(*args, **kwargs)

    return export(Flat(), tuple(flat_inputs(inputs)), {}, (dims,) if dims else None)


def as_returned(program: ExportedProgram, found: Any) -> Any:
    """A converter's results, in the structure in which the program returns its own.

    It may leave out those that are constants, and put the tensors that the program writes first.
    """
    specs = program.graph_signature.output_specs
    wanted = [spec.arg for spec in specs if spec.kind == OutputKind.USER_OUTPUT]
    computed = [at for at, arg in enumerate(wanted) if not isinstance(arg, ConstantArgument)]
    leaves = pytree.tree_leaves(found)
    if len(leaves) == len(wanted):
        leaves = [leaves[at] for at in computed]
    leaves = [leaf for leaf in leaves if leaf is not None]
    if len(leaves) < len(computed):
        raise ValueError(f"it gives {len(leaves)} of the program's {len(computed)} results")
    values = dict(zip(computed[::-1], map(as_tensor, leaves[::-1]), strict=False))
    every = [values.get(at, getattr(arg, "value", None)) for at, arg in enumerate(wanted)]
    return pytree.tree_unflatten(every, program.call_spec.out_spec)


def as_tensor(value: Any) -> torch.Tensor:
    """A copy on the CPU of a tensor, or of any library's array."""
    if isinstance(value, torch.Tensor):
        return value.detach().to("cpu", copy=True)
    values = np.array(value, order="C")
    if values.dtype.kind in "biufc" and not values.dtype.name.startswith("float8"):
        return torch.from_numpy(values)
    if values.dtype.kind in "OSU":
        raise TypeError(f"it gives {type(value).__name__}, and no tensor or array")
    # bfloat16 and the 8-bit floats, which torch does not take from NumPy.
    bits = torch.from_numpy(values.view(f"int{8 * values.itemsize}"))
    return bits.view(constant("dtype", values.dtype.name))


def other_sizes(program: ExportedProgram, inputs: Inputs) -> Iterator[Inputs]:
    """The inputs with the program's dynamic dims larger, and then as small as they may be.

    Values repeat along an axis that grows, so token ids stay valid. The program may refuse them.
    """
    shapes = [[getattr(size, "node", size) for size in shape] for shape in _input_shapes(program)]
    nodes = [size for shape in shapes for size in shape if not isinstance(size, int)]
    symbols = sorted({s for node in nodes for s in node.expr.free_symbols}, key=str)
    if not symbols:
        return
    tensors = flat_inputs(inputs)
    now = _solved(shapes, tensors)
    ranges = {symbol: program.range_constraints[symbol] for symbol in symbols}
    # Each grows by its own amount, so that no two can be taken for each other.
    larger = {s: min(now[s] + 3 + 2 * at, ranges[s].upper) for at, s in enumerate(symbols)}
    smallest = {symbol: max(ranges[symbol].lower, 2) for symbol in symbols}
    for sizes in (each for each in (larger, smallest) if each != now):
        wanted = [
            [size if isinstance(size, int) else int(size.expr.subs(sizes)) for size in shape]
            for shape in shapes
        ]
        yield with_flat_inputs(inputs, list(map(_resized, tensors, wanted)))


def is_dynamic(program: ExportedProgram) -> bool:
    return any(not isinstance(size, int) for shape in _input_shapes(program) for size in shape)


def _solved(shapes: list[list[Any]], tensors: list[torch.Tensor]) -> Mapping[Any, int]:
    """Each dynamic dim is a linear function of one symbol."""
    found = {}
    for shape, tensor in zip(shapes, tensors, strict=True):
        for size, length in zip(shape, tensor.shape, strict=True):
            for symbol in () if isinstance(size, int) else size.expr.free_symbols:
                offset = size.expr.subs(symbol, 0)
                found[symbol] = int((length - offset) // (size.expr.subs(symbol, 1) - offset))
    return found


def _resized(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    for axis, length in enumerate(shape):
        tensor = tensor.index_select(axis, torch.arange(length) % tensor.shape[axis])
    return tensor.clone()


def _input_shapes(program: ExportedProgram) -> list[Sequence[Any]]:
    nodes = program.graph.find_nodes(op="placeholder")
    pairs = zip(nodes, program.graph_signature.input_specs, strict=True)
    values = (node.meta.get("val") for node, spec in pairs if spec.kind == InputKind.USER_INPUT)
    return [value.shape for value in values if isinstance(value, torch.Tensor)]
