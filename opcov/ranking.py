"""The order of fixes that makes most models ready soonest."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import networkx as nx

# This many of the first fixes, where the order matters most, are put in the best possible order.
_REFINED = 12


@dataclass(frozen=True)
class Rank:
    blocker: str
    models_blocked: int
    # The models that this fix completes, given those before it.
    models_unblocked: int


def rank(failing_calls: Iterable[tuple[str, str, str]]) -> list[Rank]:
    """Order the blockers, given triples of a model, one of its calls and that call's blocker."""
    graph: nx.DiGraph[tuple[str, str]] = nx.DiGraph()
    for model, call, blocker in failing_calls:
        nx.add_path(graph, [("model", model), ("call", call), ("blocker", blocker)])
    needs = Counter(
        frozenset(name for kind, name in nx.descendants(graph, node) if kind == "blocker")
        for node in graph
        if node[0] == "model"
    )
    blocked = Counter[str]()
    for need, models in needs.items():
        blocked.update(dict.fromkeys(need, models))
    order = fix_order(needs, blocked)
    return [
        Rank(blocker, blocked[blocker], unblocked)
        for blocker, unblocked in zip(order, _completions(order, needs), strict=True)
    ]


def fix_order(needs: Mapping[frozenset[str], int], blocked: Mapping[str, int]) -> list[str]:
    """`needs` counts the models that wait for each set of blockers."""
    order: list[str] = []
    waiting = Counter(needs)
    while waiting:
        bundle = _best_bundle(waiting, blocked)
        order += sorted(bundle, key=lambda blocker: (-blocked[blocker], blocker))
        remaining = Counter[frozenset[str]]()
        for need, models in waiting.items():
            remaining[need - bundle] += models
        del remaining[frozenset()]
        waiting = remaining
    return _refine(order, needs)


def _best_bundle(
    waiting: Mapping[frozenset[str], int], blocked: Mapping[str, int]
) -> frozenset[str]:
    """The fixes of one model that complete most models for each fix made."""
    by_member: dict[str, list[frozenset[str]]] = {}
    for need in waiting:
        by_member.setdefault(min(need, key=blocked.__getitem__), []).append(need)

    def worth(bundle: frozenset[str]) -> tuple[float, int, int, list[str]]:
        inside = (need for member in bundle for need in by_member.get(member, ()) if need <= bundle)
        completed = sum(waiting[need] for need in inside)
        reach = sum(blocked[blocker] for blocker in bundle)
        return -completed / len(bundle), len(bundle), -reach, sorted(bundle)

    return min(waiting, key=worth)


def _refine(order: list[str], needs: Mapping[frozenset[str], int]) -> list[str]:
    """Reorder the first fixes optimally, by dynamic programming over the sets already made."""
    head, tail = order[:_REFINED], order[_REFINED:]
    bits = {blocker: 1 << position for position, blocker in enumerate(head)}
    ready = [0] * (1 << len(head))
    for need, models in needs.items():
        if need <= bits.keys():
            ready[sum(bits[blocker] for blocker in need)] += models
    for bit in bits.values():
        for made in range(len(ready)):
            if made & bit:
                ready[made] += ready[made ^ bit]
    best: list[tuple[int, list[str]]] = [(0, [])]
    for made in range(1, len(ready)):
        # Among equals, the blocker that came last stays last.
        last = (blocker for blocker in reversed(head) if made & bits[blocker])
        blocker = max(last, key=lambda candidate: best[made ^ bits[candidate]][0])
        area, before = best[made ^ bits[blocker]]
        best.append((area + ready[made], [*before, blocker]))
    return best[-1][1] + tail


def _completions(order: Sequence[str], needs: Mapping[frozenset[str], int]) -> list[int]:
    positions = {blocker: position for position, blocker in enumerate(order)}
    counts = [0] * len(order)
    for need, models in needs.items():
        counts[max(positions[blocker] for blocker in need)] += models
    return counts
