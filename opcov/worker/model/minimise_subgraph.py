"""Finding the few recorded calls that fail together, by replaying ever smaller parts of a Graph.

A part hands out only the values that the rest would read, so a compiler fuses it as it would there.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass

from opcov.calls.graph import Graph
from opcov.worker.model.replay import layer_ends, sliced
from opcov.worker.model.route_comparison import Growth, Report

# The search ends after so many replays, or when they have run the graph this many times over.
_MOST_REPLAYS, _MOST_PASSES, _LEAST_STEPS = 60, 5, 600
# Fused calls need not lie on one side of a layer's end.
_MARGIN, _BEFORE_A_CALL = 4, 24


@dataclass(frozen=True)
class Piece:
    graph: Graph
    report: Report


class Shrinker:
    def __init__(self, graph: Graph, failure_of: Callable[[Graph], Report | None]) -> None:
        self._graph, self._failure_of = graph, failure_of
        self._replays, self._steps = _MOST_REPLAYS, _MOST_PASSES * len(graph.steps) + _LEAST_STEPS

    def smallest(self, hints: Iterable[range], avoided: Collection[int]) -> Piece | None:
        """None if the recorded calls do not fail. The hints are tried before all of them."""
        windows = dict.fromkeys((*hints, range(len(self._graph.steps))))
        tries = (self._try(self._graph, [i for i in w if i not in avoided]) for w in windows)
        if (piece := next(filter(None, tries), None)) is None:
            return None
        while smaller := self._first(piece, _halves(len(piece.graph.steps))):
            piece = smaller
        size = len(piece.graph.steps) // 2
        while size:
            start = 0
            while start < (count := len(piece.graph.steps)) and size < count:
                smaller = self._try(piece.graph, [*range(start), *range(start + size, count)])
                piece, start = smaller or piece, start if smaller else start + size
            size //= 2
        return piece

    def _first(self, piece: Piece, parts: Iterable[range]) -> Piece | None:
        return next(filter(None, (self._try(piece.graph, part) for part in parts)), None)

    def _try(self, graph: Graph, kept: Collection[int]) -> Piece | None:
        if not kept or not self._replays or self._steps < len(kept):
            return None
        self._replays, self._steps = self._replays - 1, self._steps - len(kept)
        try:
            part = sliced(graph, kept)
        except (RuntimeError, IndexError, ValueError):
            # Its calls may rest on strides or values that an earlier cut took away.
            return None
        report = self._failure_of(part)
        return Piece(part, report) if report else None


def _halves(count: int) -> list[range]:
    half, quarter = (count + 1) // 2, count // 4
    found = [range(count - half, count), range(half), range(quarter, quarter + half)]
    return list(dict.fromkeys(found)) if count > 2 else []


def around_call(graph: Graph, index: int) -> range:
    return range(max(index - _BEFORE_A_CALL, 0), min(index + 2, len(graph.steps)))


def around_onset(graph: Graph, growth: Growth) -> Iterator[range]:
    """The steps from the last layer that is right to the first that is not."""
    ends = [(path, index) for index, paths in layer_ends(graph).items() for path in paths]

    def end_of(name: str, turn: int) -> int | None:
        return next(iter([index for path, index in ends if path == name][turn:]), None)

    onset, before, count = growth.onset, growth.before, len(graph.steps)
    if onset is not None:
        start = end_of(before.name, before.turn) if before else 0
        end = end_of(onset.name, onset.turn) if onset.role == "layer" else count
        if start is not None and end is not None and start <= end:
            yield range(max(start - _MARGIN, 0), min(end + 1 + _MARGIN, count))
