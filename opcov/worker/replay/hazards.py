"""What in a model's own calls makes it slow on a backend that compiles."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator

from opcov.calls.graph import Graph, Step
from opcov.records.names import base_name
from opcov.records.traces import Site
from opcov.records.verdicts import Hazard

_READ = "Keep the value on the device, or read it once at the end: each read cuts the graph."
_RECOMPILE = "Pad to a fixed shape, or use a static cache: each new shape is compiled again."
# So many different calls of one op, by one line of one layer, are a loop that keeps changing.
_CHANGING = 4


def hazards_of(graph: Graph, is_made: Callable[[Step], bool] = bool) -> Iterator[Hazard]:
    reads, cutting, pending = Counter[str](), set[str](), set[str]()
    by_line: dict[tuple[Site, str], list[Step]] = defaultdict(list)
    for step in (step for step in graph.steps if step.unchecked is None and is_made(step)):
        if _reads(graph, step):
            reads[step.site.source] += 1
            pending.add(step.site.source)
        elif pending:
            # A read at the very end cuts nothing.
            cutting, pending = cutting | pending, set()
        by_line[step.site, step.call.op].append(step)
    for site, count in reads.most_common():
        yield from [Hazard("host_read", count, site, _READ)] * (site in cutting)
    for steps in sorted(by_line.values(), key=lambda steps: -len({s.signature for s in steps})):
        if len({step.signature for step in steps}) < _CHANGING:
            break
        if (count := len({step.signature for step in _chained(graph, steps)})) >= _CHANGING:
            yield Hazard("recompile", count, steps[0].site.source, _RECOMPILE)
            break


def _chained(graph: Graph, steps: list[Step]) -> list[Step]:
    """The first step and those that depend on it, as a loop's do and parallel branches' do not."""
    reached = {*steps[0].call.outputs, *steps[0].writes} - {None}
    for step in graph.steps:
        if reached.intersection(step.call.inputs):
            reached.update({*step.call.outputs, *step.writes} - {None})
    return [steps[0], *(step for step in steps[1:] if reached.intersection(step.call.inputs))]


def _reads(graph: Graph, step: Step) -> bool:
    call = step.call
    if not set(call.inputs) - graph.host:
        return False
    return step.reads or call.outputs == (None,) or base_name(call.op) in ("numpy", "tolist")
