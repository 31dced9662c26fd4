"""The steps of a Graph that only repeat earlier ones, as all but the first of a stack of layers do.

Tracing a program takes time for each call and each weight, and goes by shapes, strides and
aliasing alone. It meets nothing new in a call that it has met before.
"""

from opcov.calls.graph import Graph, lineage


def repeated_steps(graph: Graph) -> set[int]:
    """What is left has each case once, and each view and write once behind each kind of call.

    A view is never parted from its base, so all that the remaining steps lack is whole tensors.
    """
    parents, steps = graph.parents(), graph.steps
    makers: dict[int, int] = {}
    writers: dict[int, int] = {}
    seen, kept = set[object](), set[int]()
    for index, step in enumerate(steps):
        # These go by the strides of their argument, which decomposing an earlier call may change.
        shared = (*step.writes, *(parent for _, parent in step.views))
        chains = [lineage(slot, parents) for slot in shared]
        found = (at for c in chains for at in (*map(makers.get, c), writers.get(c[-1])))
        feeders = [at for at in found if at is not None]
        context = (step.case, *(steps[at].signature for at in feeders))
        if context not in seen or step.reshapes or not step.case:
            seen.add(context)
            kept.update([index], feeders)
        for slot in step.call.outputs:
            if slot is not None and slot not in step.call.inputs:
                makers[slot] = index
        writers.update((lineage(slot, parents)[-1], index) for slot in step.writes)
    for index in reversed(range(len(steps))):
        if index in kept:
            step = steps[index]
            kept.update(parents[slot][1] for slot in step.call.inputs if slot in parents)
    return set(range(len(steps))) - kept
