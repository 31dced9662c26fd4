"""Finding the writes that a model later reads through another view of the same tensor."""

from collections import defaultdict

from opcov.calls import operations
from opcov.calls.graph import Graph, Step, lineage
from opcov.records.op_names import base_name

# Bounds that keep loops over one buffer linear. The whole-model check sees every pair.
_RECENT_WRITES = 8
_READERS = 4


def shared_writes(graph: Graph) -> dict[int, list[tuple[int, int]]]:
    """For each writing step, pairs of the slot written and another slot that must show the write.

    A write that the model reads back only through the same tensor needs no aliasing, so a backend
    that loses it still runs the model correctly.
    """
    parents = graph.parents()
    writes: dict[int, list[tuple[int, int]]] = defaultdict(list)
    found: dict[int, list[tuple[int, int]]] = defaultdict(list)

    def read(slot: int) -> None:
        chain = lineage(slot, parents)
        for index, writer in writes[chain[-1]][-_RECENT_WRITES:]:
            if writer in chain:
                depth = chain.index(writer)
                if depth == 0 or parents[chain[depth - 1]][1] > index:
                    continue
            if (writer, slot) not in found[index] and len(found[index]) < _READERS:
                found[index].append((writer, slot))

    for index, step in enumerate(graph.steps):
        inputs = step.call.inputs
        if (restored := _assigned_back(step, graph, parents)) is not None:
            base = lineage(restored, parents)[-1]
            writes[base] = [write for write in writes[base] if write[1] != restored]
        overwrites = base_name(step.call.op) in operations.OVERWRITES
        if not step.views:
            for slot in inputs[1:] if overwrites else inputs:
                read(slot)
        for slot in step.writes:
            writes[lineage(slot, parents)[-1]].append((index, slot))
    for slot in graph.results:
        read(slot)
    return {index: pairs for index, pairs in found.items() if pairs}


def _assigned_back(step: Step, graph: Graph, parents: dict[int, tuple[int, int]]) -> int | None:
    """The view in `x[i] += y`, which Python assigns back to `x[i]` after writing to it."""
    if step.call.op != operations.SET_ITEM or not isinstance(step.call.args[2], dict):
        return None
    value = step.call.args[2].get("tensor")
    if value not in parents:
        return None
    taken = graph.steps[parents[value][1]].call
    return value if (taken.op, taken.args) == (operations.GET_ITEM, step.call.args[:2]) else None
