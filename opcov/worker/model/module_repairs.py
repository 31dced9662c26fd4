"""Changes to a module, once it has been moved, that undo what moving it did."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from opcov.calls.arguments import tensors_in
from opcov.calls.nested_tensors import with_tensors
from opcov.worker.model.result_keys import registered_tensors
from opcov.worker.model.subject import Edit


@dataclass(frozen=True)
class Repair:
    edit: Edit
    # That of the blocker which it cures, and the first attribute that it changes.
    name: str
    attribute: str
    advice: str


def repairs_of(module: torch.nn.Module, device: torch.device | str) -> list[Repair]:
    return [*_ties(module), *_leftovers(module, device)]


def both(first: Edit | None, second: Edit) -> Edit:
    def edit(module: torch.nn.Module) -> None:
        for each in filter(None, (first, second)):
            each(module)

    return edit


def _ties(module: torch.nn.Module) -> Iterator[Repair]:
    owners: dict[int, str] = {}
    tied = {
        name: first
        for name, tensor in registered_tensors(module).items()
        if (first := owners.setdefault(id(tensor), name)) != name
        and _holder(module, name)[0] is not _holder(module, first)[0]
    }

    def edit(moved: torch.nn.Module) -> None:
        for name, first in tied.items():
            setattr(*_holder(moved, name), getattr(*_holder(moved, first)))

    for name, first in list(tied.items())[:1]:
        others = f", and likewise {len(tied) - 1} more" * (len(tied) > 1)
        advice = f"Re-tie `{name}` after moving the module: set it to `{first}` again{others}."
        yield Repair(edit, "tied weights", name, advice)


def _leftovers(module: torch.nn.Module, device: torch.device | str) -> Iterator[Repair]:
    """Tensors in plain attributes, which `to` leaves where they are."""
    names = [
        f"{path}.{key}".lstrip(".")
        for path, layer in module.named_modules()
        for key, value in vars(layer).items()
        if key not in vars(torch.nn.Module()) and tensors_in(value)
    ]

    def edit(moved: torch.nn.Module) -> None:
        for holder, key in (_holder(moved, name) for name in names):
            pairs = [(t, t.to(device)) for t in tensors_in(vars(holder)[key])]
            vars(holder)[key] = with_tensors(vars(holder)[key], pairs)

    for name in names[:1]:
        advice = (
            f"Register `{name}` as a buffer or a parameter, or build it after moving the "
            "module: `to` leaves a plain attribute on the CPU."
        )
        yield Repair(edit, "a tensor left on the CPU", name, advice)


def _holder(module: torch.nn.Module, name: str) -> tuple[torch.nn.Module, str]:
    path, _, attribute = name.rpartition(".")
    return module.get_submodule(path), attribute
