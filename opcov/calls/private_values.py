"""Telling which integers are a user's data, such as token ids, so that they can be kept back."""

from collections.abc import Iterable
from functools import cached_property

import torch

from opcov.calls import input_values
from opcov.records.cases import Case


class PrivateIntegers:
    """The elements of the integer tensors among these, without their signs, and more numbers."""

    def __init__(self, tensors: Iterable[torch.Tensor], numbers: Iterable[float] = ()) -> None:
        self._tensors, self._numbers = tensors, numbers

    @classmethod
    def of_cases(cls, cases: Iterable[Case]) -> "PrivateIntegers":
        specs = (spec for case in cases for spec in case.tensors)
        return cls(input_values.build(spec) for spec in specs if "int" in spec.dtype)

    def __contains__(self, number: object) -> bool:
        return number in self._all

    @cached_property
    def _all(self) -> set[float]:
        found = set(map(abs, self._numbers))
        for tensor in self._tensors:
            if tensor.dtype in (torch.int16, torch.int32, torch.int64) and not tensor.is_sparse:
                found.update(tensor.abs().unique().tolist())
        return found
