"""The order of fixes that makes most models ready soonest."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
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


def rank(
    failing_calls: Iterable[tuple[str, str, str]],
    weights: Mapping[str, float] | None = None,
    unfixable: Collection[str] = (),
) -> list[Rank]:
    """Order the blockers, given triples of a model, one of its calls and that call's blocker.

    A model's weight is 1 unless given. Unfixable blockers come last, and their models count for
    nothing in ordering the others.
    """
    graph: nx.DiGraph[tuple[str, str]] = nx.DiGraph()
    for model, call, blocker in failing_calls:
        nx.add_path(graph, [("model", model), ("call", call), ("blocker", blocker)])
    needs = Counter[frozenset[str]]()
    worth: dict[frozenset[str], float] = defaultdict(float)
    for node in sorted(node for node in graph if node[0] == "model"):
        need = frozenset(name for kind, name in nx.descendants(graph, node) if kind == "blocker")
        needs[need] += 1
        fixable = need.difference(unfixable)
        worth[fixable] += (weights or {}).get(node[1], 1) if fixable == need else 0
    worth.pop(frozenset(), None)
    blocked = Counter[str]()
    for need, models in needs.items():
        blocked.update(dict.fromkeys(need, models))
    last = sorted(blocked.keys() & unfixable, key=lambda blocker: (-blocked[blocker], blocker))
    order = _fix_order(worth, blocked) + last
    return [
        Rank(blocker, blocked[blocker], unblocked)
        for blocker, unblocked in zip(order, _completions(order, needs), strict=True)
    ]


def _fix_order(needs: Mapping[frozenset[str], float], blocked: Mapping[str, int]) -> list[str]:
    """`needs` holds the weight of the models that wait for each set of blockers."""
    order: list[str] = []
    waiting = dict(needs)
    while waiting:
        bundle = _best_bundle(waiting, blocked)
        order += sorted(bundle, key=lambda blocker: (-blocked[blocker], blocker))
        remaining: dict[frozenset[str], float] = defaultdict(float)
        for need, weight in waiting.items():
            remaining[need - bundle] += weight
        del remaining[frozenset()]
        waiting = remaining
    return _refine(order, needs)


def _best_bundle(
    waiting: Mapping[frozenset[str], float], blocked: Mapping[str, int]
) -> frozenset[str]:
    """The fixes of one model that complete most models for each fix made."""
    by_member: dict[str, list[frozenset[str]]] = {}
    for need in waiting:
        by_member.setdefault(min(sorted(need), key=blocked.__getitem__), []).append(need)

    def worth(bundle: frozenset[str]) -> tuple[float, int, int, list[str]]:
        inside = (need for member in bundle for need in by_member.get(member, ()) if need <= bundle)
        # Rounded, so that thirds of a family add up to a tie with a whole one.
        completed = round(sum(waiting[need] for need in inside), 9)
        reach = sum(blocked[blocker] for blocker in bundle)
        return -completed / len(bundle), len(bundle), -reach, sorted(bundle)

    return min(waiting, key=worth)


def _refine(order: list[str], needs: Mapping[frozenset[str], float]) -> list[str]:
    """Reorder the first fixes optimally, by dynamic programming over the sets already made."""
    head, tail = order[:_REFINED], order[_REFINED:]
    bits = {blocker: 1 << position for position, blocker in enumerate(head)}
    ready = [0.0] * (1 << len(head))
    for need, models in needs.items():
        if need <= bits.keys():
            ready[sum(bits[blocker] for blocker in need)] += models
    for bit in bits.values():
        for made in range(len(ready)):
            if made & bit:
                ready[made] += ready[made ^ bit]
    best: list[tuple[float, list[str]]] = [(0, [])]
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
