"""Values from inside a running program: which to take, taking them, and where their error grows.

The backend only hands them out. The CPU can then follow it, by going on from the backend's output
of each layer, so that each is compared on equal inputs and no rounding error builds up.
"""

import contextlib
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from opcov.calls import input_values
from opcov.calls.arguments import tensors_in
from opcov.records.verdicts import LayerError
from opcov.tracers.recording.builder import is_plain
from opcov.worker.model.comparison import SINGLE_STEP, Noise
from opcov.worker.model.result_keys import Key, Values

# For one run, and for a plot.
_MOST_TAPS, _MOST_ELEMENTS, _MOST_POINTS = 600, 1 << 25, 40
_LARGEST_ERROR = 1e3
OUTPUT = "(output)"


class Taps:
    """With `layers` as None, every layer is measured and none is taken."""

    def __init__(
        self, layers: Collection[str] | None, calls: Collection[str], followed: Values | None
    ) -> None:
        self.layers, self.calls, self._followed = layers, calls, followed
        # Those of calls, and those of layers. torch.compile rewrites a list that it sees changed.
        self.tensors: list[list[torch.Tensor]] = [[], []]
        self._keys: list[Key] = []
        self._paths: list[tuple[str, int, int]] = []
        self._turns = Counter[tuple[str, int]]()
        self.sizes: dict[str, list[int]] = defaultdict(list)
        self.dtypes: set[torch.dtype] = set()
        self.count_calls: Callable[[], int] = int
        self.run = 0
        self.is_open = self.is_busy = False

    def begin(self) -> None:
        for each in (*self.tensors, self._keys, self._paths, self._turns):
            each.clear()  # type: ignore[attr-defined]
        self.is_open = True

    def taken(self) -> dict[Key, torch.Tensor]:
        keys = (*self._keys, *self.layer_keys())
        tensors = (*self.tensors[0], *self.tensors[1])
        return {replace(key, run=self.run): t for key, t in zip(keys, tensors, strict=True)}

    def layer_keys(self) -> dict[Key, int]:
        """With the number of calls that came before each."""
        turns, found = Counter[tuple[str, int]](), {}
        for path, position, calls in self._paths:
            found[Key("layer", path, turns[path, position], position)] = calls
            turns[path, position] += 1
        return found

    def expose(self, key: Key, tensor: torch.Tensor) -> None:
        self._keys.append(key)
        self.tensors[0].append(tensor.detach().clone())

    def take_result(self, signature: str, result: Any) -> None:
        for position, tensor in enumerate(_floats(result)):
            key = Key("result", signature, self._turn(signature, position), position)
            self.expose(key, tensor)
            self._follow(key, tensor)

    def take_layer(self, path: str, output: Any) -> None:
        """torch.compile traces this."""
        if not self.is_open:
            return
        if torch.compiler.is_compiling():
            for position, tensor in enumerate(_floats(output)):
                self._paths.append((path, position, 0))
                self.tensors[1].append(tensor.clone())
            return
        with self._busy():
            if self.layers is None:
                self.sizes[path].append(sum(tensor.numel() for tensor in _floats(output)))
                self.dtypes.update(tensor.dtype for tensor in _floats(output))
                return
            for position, tensor in enumerate(_floats(output)):
                self._paths.append((path, position, self.count_calls()))
                self.tensors[1].append(tensor.detach().clone())
                self._follow(Key("layer", path, self._turn(path, position), position), tensor)

    def _turn(self, name: str, position: int) -> int:
        self._turns[name, position] += 1
        return self._turns[name, position] - 1

    def _follow(self, key: Key, tensor: torch.Tensor) -> None:
        """In place, since the tensor may lie in any container, and unseen by autograd."""
        found = self._followed.get(replace(key, run=self.run)) if self._followed else None
        if found is None or found.shape != tensor.shape:
            return
        if (
            is_plain(tensor)
            and input_values.is_dense(tensor)
            and tensor.untyped_storage().resizable()
        ):
            tensor.data.copy_(found)

    @contextlib.contextmanager
    def _busy(self) -> Iterator[None]:
        self.is_busy = True
        try:
            yield
        finally:
            self.is_busy = False


def _floats(value: Any) -> list[torch.Tensor]:
    return [t for t in tensors_in(value) if t.dtype.is_floating_point or t.dtype.is_complex]


def affordable(
    sizes: Mapping[str, Sequence[int]], by_depth: bool, count: int = _MOST_TAPS
) -> frozenset[str]:
    """As many as fit, given the size of each one's output each time. Outer layers come first."""
    levels, chosen, elements = defaultdict(list), list[str](), _MOST_ELEMENTS
    for name in (name for name, each in sizes.items() if any(each)):
        levels[name.count(".") * by_depth].append(name)
    for _, names in sorted(levels.items()):
        for stride in range(1, len(names) + 1):
            wanted = [size for name in names[stride - 1 :: stride] for size in sizes[name]]
            if len(wanted) <= count and sum(wanted) <= elements:
                chosen += names[stride - 1 :: stride]
                count, elements = count - len(wanted), elements - sum(wanted)
                break
    return frozenset(chosen)


def onset(errors: Mapping[Key, float], noise: Mapping[Key, Noise]) -> Key | None:
    """The layer or output where the error rises most above rounding and what came before."""
    found, steepest, before = None, 1.0, SINGLE_STEP
    for key, error in _along_the_model(errors):
        rise = min(error, _LARGEST_ERROR) / max(before, noise.get(key, Noise()).error)
        found, steepest = (key, rise) if rise > steepest else (found, steepest)
        before = max(before, min(error, _LARGEST_ERROR))
    return found


def profile(
    errors: Mapping[Key, float], noise: Mapping[Key, Noise], marked: Key | None
) -> tuple[LayerError, ...]:
    """Few enough layers to plot, in the order in which they end, with the marked one among them."""
    points: dict[tuple[str, int], LayerError] = {}
    for key, error in _along_the_model(errors):
        place = (OUTPUT, 0) if key.role == "output" else (key.name, key.turn)
        rounding = noise.get(key, Noise()).error
        point = LayerError(place[0], _rounded(error), _rounded(rounding), key == marked)
        known = points.setdefault(place, point)
        points[place] = max(known, point, key=lambda each: (each.is_onset, each.error))
    # A model that loops meets its layers again, and one pass through them tells the story.
    turn = marked.turn if marked else 0
    places = [p for p in points if p[0] != OUTPUT and (p[1] == turn or len(points) <= _MOST_POINTS)]
    shown = affordable({name: [1] for name, _ in places}, True, _MOST_POINTS)
    kept = [points[p] for p in places if p[0] in shown or points[p].is_onset]
    return (*kept, *filter(None, [points.get((OUTPUT, 0))])) if kept else ()


def _rounded(error: float) -> float:
    return float(f"{min(error, _LARGEST_ERROR):.2g}")


def _along_the_model(errors: Mapping[Key, float]) -> Iterator[tuple[Key, float]]:
    for role in ("layer", "output"):
        found = ((key, e) for key, e in errors.items() if key.role == role and key.run == 0)
        yield from ((key, error) for key, error in found if not math.isnan(error))
