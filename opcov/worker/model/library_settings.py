"""Settings of libraries that take a model round the calls which a backend may get wrong."""

import contextlib
import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from opcov.records.whole_model_jobs import Need
from opcov.worker.model.subject import Edit


@dataclass(frozen=True)
class Setting:
    # What to tell the user, as Markdown.
    advice: str
    # How the names begin of the files whose calls it takes away, or of those calls' ops.
    files: tuple[str, ...] = ()
    ops: tuple[str, ...] = ()
    # It is made to each module, or holds for a whole run.
    edit: Edit = lambda module: None
    within: Callable[[], AbstractContextManager[Any]] = contextlib.nullcontext

    def avoids(self, need: Need) -> bool:
        is_in_files = bool(need.sources) and all(s.startswith(self.files) for s in need.sources)
        return is_in_files or need.name.startswith(self.ops)


def _set(setter: str, value: object, module: torch.nn.Module) -> None:
    for layer in (layer for layer in module.modules() if hasattr(layer, setter)):
        getattr(layer, setter)(value)


def _of_transformers(name: str, value: object, *files: str) -> Setting:
    spelled = repr(value).replace("'", '"')
    advice = f"Give `from_pretrained` the argument `{name}={spelled}`."
    return Setting(advice, files, edit=functools.partial(_set, f"set_{name}", value))


def _step_weight_by_weight(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    for group in optimizer.param_groups:
        group.update(dict.fromkeys(group.keys() & {"fused", "foreach"}, False))


SETTINGS = (
    _of_transformers("attn_implementation", "eager", "transformers/integrations/sdpa_attention.py"),
    _of_transformers("experts_implementation", "eager", "transformers/integrations/moe.py"),
    _of_transformers("use_kernels", False, "kernels/"),
    Setting(
        'Make the optimizer without `fused` and `foreach`: in `Trainer`, `optim="adamw_torch"`.',
        ops=("aten._fused_", "aten._foreach_"),
        within=functools.partial(register_optimizer_step_pre_hook, _step_weight_by_weight),
    ),
)
