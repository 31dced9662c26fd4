"""The gradients of one run on the CPU, which the other runs go on from after each backward pass.

Two right runs of a training loop drift apart. Adam, for one, makes a whole step of a gradient that
is only rounding error. On equal gradients they stay together, and every step can be compared.
"""

import os
import pickle
import tempfile
from collections.abc import Iterator

import torch

Gradients = dict[str, torch.Tensor]


class GradientFile:
    """They are as large as the model each time, and so are not kept in memory."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(dir=os.environ.get("OPCOV_SCRATCH"))  # noqa: SIM115

    def append(self, gradients: Gradients) -> None:
        pickle.dump(gradients, self._file, pickle.HIGHEST_PROTOCOL)

    def __iter__(self) -> Iterator[Gradients]:
        end = self._file.seek(0, os.SEEK_END)
        self._file.seek(0)
        while self._file.tell() < end:
            yield pickle.load(self._file)
