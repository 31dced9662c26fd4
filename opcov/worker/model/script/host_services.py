"""What opcov does for a script in a backend's place, and which of that a port has to do too."""

import io
from collections.abc import Callable, Collection, Iterator

import torch

from opcov.backends.base import Adapter
from opcov.tracers.programs.cuda import PINNING

SAVING = "saving"


def _pin(adapter: Adapter) -> None:
    list(
        torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.ones(1)), pin_memory=True)
    )


def _save(adapter: Adapter) -> None:
    torch.save(adapter.upload(torch.ones(1)), io.BytesIO())


def _empty_cache(adapter: Adapter) -> None:
    getattr(getattr(torch, "accelerator", None), "empty_cache", int)()


# For each: its names, a use of it, and what to tell those whose backend raises on that.
_SERVICES: tuple[tuple[Collection[str], Callable[[Adapter], None], str], ...] = (
    ((PINNING,), _pin, "Leave out `pin_memory`: in `Trainer`, `dataloader_pin_memory=False`."),
    (
        ("torch.cuda.empty_cache", "torch.accelerator.empty_cache"),
        _empty_cache,
        "Set `torch.accelerator.empty_cache = lambda: None`.",
    ),
    (
        (SAVING,),
        _save,
        'Save only copies on the CPU: in `Trainer`, `save_strategy="no"`, and save afterwards.',
    ),
)


def changes_for(adapter: Adapter, used: Collection[str]) -> Iterator[str]:
    """As Markdown."""
    for names, use, advice in _SERVICES:
        if any(name in used for name in names):
            try:
                with adapter.running():
                    use(adapter)
            except Exception:
                yield advice
