"""The first token of a generation that the backend would choose otherwise, and why.

Both sides go on from the CPU's tokens, so each step's logits can be compared. If those are right,
another token is a near tie.
"""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace

import torch

from opcov.calls.call_keys import op_of
from opcov.records.op_names import base_name
from opcov.records.verdicts import TokenCause, Tokens
from opcov.worker.model.comparison import Comparison, Grade
from opcov.worker.model.result_keys import Key, Values

_CHOOSERS = frozenset(("argmax", "max", "topk", "multinomial"))
# By the grade of a step's logits.
_CAUSES: dict[Grade, TokenCause] = {"right": "near tie", "wrong": "fault", "undecided": "undecided"}


def vocabularies(module: torch.nn.Module) -> set[int]:
    return {m.num_embeddings for m in module.modules() if isinstance(m, torch.nn.Embedding)}


def compare_tokens(
    expected: Values, found: Values, comparison: Comparison, sizes: Collection[int]
) -> Tokens | None:
    """`sizes` are those of the model's vocabularies. None if it generates nothing."""
    scores = [key for key, tensor in expected.items() if _is_of_tokens(key, tensor, sizes)]
    if not scores:
        return None
    chooser, count = Counter(key.name for key in scores).most_common(1)[0]
    steps = [key for key in scores if key.name == chooser and key in found]
    if count < 2 or not steps:
        return None
    is_sampled = _op(chooser) == "multinomial"
    odd = {replace(each.key, role="given", position=0) for each in comparison.differences}
    for key in steps:
        own = replace(key, role="chosen", position=int(_op(chooser) != "argmax"))
        if is_sampled or own not in expected or own not in found:
            continue
        wanted, chosen = (
            side[own].reshape(-1, _width(side[own], key)) for side in (expected, found)
        )
        if wanted.shape == chosen.shape and len(places := (wanted != chosen).nonzero()):
            row, column = places[0].tolist()
            logits = expected[key].reshape(len(wanted), -1)[row].double()
            first, second = logits[
                [int(wanted[row, column]), int(chosen[row, column]) % len(logits)]
            ]
            gap = float((first - second).abs().nan_to_num(0))
            cause: Grade = comparison.grade if key in odd else "right"
            return Tokens(len(steps), False, key.turn + 1, row, _CAUSES[cause], float(f"{gap:.2g}"))
    return Tokens(len(steps), is_sampled)


def _width(indices: torch.Tensor, key: Key) -> int:
    """How many tokens are chosen from one row of scores."""
    return indices.shape[-1] if _op(key.name) == "topk" else 1


def _is_of_tokens(key: Key, scores: torch.Tensor, sizes: Collection[int]) -> bool:
    op = _op(key.name)
    if key.role != "given" or key.position or key.run or op not in _CHOOSERS or not scores.dim():
        return False
    width = scores.shape[-1]
    if op == "topk":
        # Beams are chosen from all their continuations at once. Any other is a filter.
        return any(width > size > 1 and width % size == 0 for size in sizes)
    return width in sizes and (scores.dim() < 3 or scores.shape[-2] == 1)


def _op(signature: str) -> str:
    return base_name(op_of(signature))
