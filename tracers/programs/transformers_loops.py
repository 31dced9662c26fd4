"""Ending the loops of transformers' `generate` and `Trainer` early, by their own means of stopping.

Each is cut at a fixed count, so that every run of a script is cut alike.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

_NEW_TOKENS = 32
_OPTIMIZER_STEPS = 2
# An evaluation of more batches than the first number gets the second.
_MANY_BATCHES, _FEW_BATCHES = 40, 2


class Listener:
    """What a recorder wants to know of these loops."""

    def after_token(self, count: int) -> None:
        pass

    def after_generation(self, result: Any) -> None:
        pass

    def after_batch(self) -> None:
        pass


class TransformersLoops:
    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        # By the name of each loop that was ended, the note that says so.
        self.ended: dict[str, str] = {}

    @contextlib.contextmanager
    def ending(self) -> Iterator[None]:
        """The script imports the library, so its classes are looked for as modules are built."""
        pending: dict[tuple[str, str, str], Callable[..., Any]] = {
            ("generation.stopping_criteria", "MaxLengthCriteria", "__call__"): self._is_long_enough,
            ("generation.utils", "GenerationMixin", "generate"): self._generate,
            ("trainer_callback", "CallbackHandler", "on_step_end"): self._on_step_end,
            ("trainer_callback", "CallbackHandler", "on_substep_end"): self._on_substep_end,
            ("trainer", "Trainer", "_get_eval_sampler"): self._eval_sampler,
        }

        def patch(*_: Any) -> None:
            for file, kind, name in list(pending):
                owner = getattr(sys.modules.get(f"transformers.{file}"), kind, None)
                if original := getattr(owner, name, None):
                    wrapper = _around(original, pending.pop((file, kind, name)))
                    stack.enter_context(mock.patch.object(owner, name, wrapper))

        hooks = torch.nn.modules.module
        with contextlib.ExitStack() as stack:
            stack.enter_context(hooks.register_module_module_registration_hook(patch))
            stack.enter_context(hooks.register_module_forward_pre_hook(patch))
            yield

    def _is_long_enough(self, original: Any, criterion: Any, *args: Any, **kwargs: Any) -> Any:
        count = criterion.opcov_tokens = getattr(criterion, "opcov_tokens", 0) + 1
        if count == _NEW_TOKENS and criterion.max_length > (length := args[0].shape[1]):
            criterion.max_length = length
            self.ended["generate()"] = f"generation was stopped after {_NEW_TOKENS} new tokens"
        self._listener.after_token(count)
        return original(criterion, *args, **kwargs)

    def _generate(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        result = None
        try:
            return (result := original(*args, **kwargs))
        finally:
            self._listener.after_generation(result)

    def _on_substep_end(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        self._listener.after_batch()
        return original(*args, **kwargs)

    def _on_step_end(
        self, original: Any, handler: Any, options: Any, state: Any, *args: Any, **kwargs: Any
    ) -> Any:
        control = self._on_substep_end(original, handler, options, state, *args, **kwargs)
        if state.global_step >= _OPTIMIZER_STEPS and not control.should_training_stop:
            control.should_training_stop = True
            # What it does every Nth step, it does now.
            control.should_log |= options.logging_strategy == "steps"
            control.should_evaluate |= options.eval_strategy == "steps"
            control.should_save |= options.save_strategy == "steps"
            self.ended["Trainer.train()"] = f"Trainer was stopped after {_OPTIMIZER_STEPS} steps"
        return control

    def _eval_sampler(self, original: Any, trainer: Any, dataset: Any) -> Any:
        size, sampler = trainer.args.eval_batch_size, original(trainer, dataset)
        if sampler is None or len(sampler) <= _MANY_BATCHES * size:
            return sampler
        self.ended["Trainer.evaluate()"] = f"Trainer evaluated only {_FEW_BATCHES} batches"
        return range(_FEW_BATCHES * size)


def _around(original: Any, wrapper: Callable[..., Any]) -> Any:
    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    return method
