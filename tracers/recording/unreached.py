"""The parts of a module that its inputs never reach, and of which a check so shows nothing."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from types import CodeType

import torch

from opcov.calls.graph import Graph

_NAMED = 3
_CONTAINERS = (torch.nn.Sequential, torch.nn.ModuleList, torch.nn.ModuleDict)


def note_unreached(
    graph: Graph, module: torch.nn.Module, is_read: Callable[[torch.Tensor], bool]
) -> None:
    """A recording with gaps may have missed the very calls that read a weight."""
    graph.unreached = [] if graph.gaps else list(_unread(module, "", is_read))


def gaps_of(graph: Graph, module: torch.nn.Module, train: Callable[[], object]) -> list[str]:
    """Another layer of a kind that ran, such as an expert that got no token, leaves no gap.

    Nor does one that no code names, which no input could reach, or one that runs only in training,
    which has a mode of its own. `train` calls the module.
    """
    inside = tuple(f"{path}." for path in graph.unreached)
    layers = dict(module.named_modules(remove_duplicate=False))
    tried = {type(layer) for path, layer in layers.items() if not f"{path}.".startswith(inside)}
    tried |= {*_CONTAINERS, torch.nn.Identity}
    paths = [p for p in graph.unreached if not tried.issuperset(map(type, layers[p].modules()))]
    paths = [path for path in paths if _is_named(path, layers)]
    if paths and not module.training:
        trained = _called_in_training(module, train)
        paths = [path for path in paths if trained.isdisjoint(map(id, layers[path].modules()))]
    more = f" and {len(paths) - _NAMED} more" * (len(paths) > _NAMED)
    names = ", ".join(f"`{path}`" for path in paths[:_NAMED])
    return [f"the inputs never reach {names}{more}"] * bool(paths)


def _is_named(path: str, layers: Mapping[str, torch.nn.Module]) -> bool:
    """By a method of a module above it. A container's items count as named with the container."""
    parts = path.split(".")
    for depth, name in enumerate(parts):
        holder = layers[".".join(parts[:depth])]
        if not isinstance(holder, _CONTAINERS):
            above = (layers[".".join(parts[:count])] for count in range(depth + 1))
            kinds = {kind for each in above for kind in type(each).__mro__} - {torch.nn.Module}
            methods = (m for kind in kinds for n, m in vars(kind).items() if n != "__init__")
            codes = (getattr(inspect.unwrap(m), "__code__", None) for m in methods if callable(m))
            if not {name, "getattr", "children"} & {n for code in codes for n in _names_in(code)}:
                return False
    return True


def _names_in(code: object) -> Iterator[str]:
    if isinstance(code, CodeType):
        yield from code.co_names
        yield from (name for inner in code.co_consts for name in _names_in(inner))


def _unread(
    module: torch.nn.Module, prefix: str, is_read: Callable[[torch.Tensor], bool]
) -> Iterator[str]:
    for name, child in module.named_children():
        weights = list(child.parameters())
        if weights and not any(map(is_read, (*weights, *child.buffers()))):
            yield prefix + name
        else:
            yield from _unread(child, f"{prefix}{name}.", is_read)


def _called_in_training(module: torch.nn.Module, call: Callable[[], object]) -> set[int]:
    called, modes = set[int](), [(layer, layer.training) for layer in module.modules()]
    hooks = torch.nn.modules.module
    try:
        module.train()
        # A model may need labels or a larger batch to train, and is then taken as far as it got.
        with (
            hooks.register_module_forward_pre_hook(lambda layer, _: called.add(id(layer))),
            contextlib.suppress(Exception),
            torch.no_grad(),
        ):
            call()
    finally:
        for layer, was_training in modes:
            layer.training = was_training
    return called
