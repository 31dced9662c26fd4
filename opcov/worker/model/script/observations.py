"""The values of a running script that are compared. They are copied as it goes, and kept small."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import torch

from opcov.worker.model.result_keys import Key, Role, Values, named_values
from opcov.worker.trial import densified

# The elements that are kept of a tensor: of a result, and of a weight or its gradient.
_OF_A_RESULT, _OF_A_WEIGHT = 1 << 17, 1 << 12
# Past so many elements or tensors, a value is kept only the 2ⁿth time that it occurs.
_MOST_ELEMENTS, _MOST_TENSORS = 1 << 24, 4000


class Observations:
    def __init__(self, download: Callable[[Any], Any]) -> None:
        self._download = download
        self.values: Values = {}
        self._turns = Counter[str]()
        self._elements = 0

    def turn(self, name: str) -> int | None:
        """Which time this occurs, from 1, if its values are to be kept."""
        self._turns[name] += 1
        turn = self._turns[name]
        has_room = self._elements < _MOST_ELEMENTS and len(self.values) < _MOST_TENSORS
        return turn if has_room or turn.bit_count() == 1 else None

    def keep_result(self, role: Role, name: str, result: Any) -> Values:
        if not (turn := self.turn(name)):
            return {}
        found = {n: v for n, v in named_values(result, "") if isinstance(v, torch.Tensor)}
        # What objects such as a cache hold shows in the later results.
        found = {path: tensor for path, tensor in found.items() if "." not in path} or found
        when = f", the {_ordinal(turn)} time," * (turn > 1)
        named = {Key(role, f"{name}{path}{when}"): tensor for path, tensor in found.items()}
        self.keep(kept := self.samples(named, _OF_A_RESULT))
        return kept

    def samples(
        self, tensors: Mapping[Key, torch.Tensor], limit: int = _OF_A_WEIGHT
    ) -> dict[Key, torch.Tensor]:
        """Of a large tensor, elements from all over it."""
        found = {}
        for key, tensor in zip(tensors, self._download(list(tensors.values())), strict=True):
            plain = densified(tensor)
            if plain.numel() > limit:
                generator = torch.Generator().manual_seed(0)
                plain = plain.flatten()[torch.randint(plain.numel(), (limit,), generator=generator)]
            found[key] = plain.clone()
        return found

    def keep(self, values: Values) -> None:
        self.values |= values
        self._elements += sum(tensor.numel() for tensor in values.values())


def _ordinal(number: int) -> str:
    suffixes = {} if 10 < number % 100 < 14 else {1: "st", 2: "nd", 3: "rd"}
    return f"{number}{suffixes.get(number % 10, 'th')}"
