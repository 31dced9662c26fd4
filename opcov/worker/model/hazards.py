"""What in a model's own calls makes it slow on a backend that compiles."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator

from opcov.calls import operations
from opcov.calls.graph import Graph, Step, lineage
from opcov.records.modes import Mode
from opcov.records.op_names import base_name
from opcov.records.traces import Site
from opcov.records.verdicts import Hazard

_READ = "Keep the value on the device, or read it once at the end: each read cuts the graph."
_PAD = "Pad to a fixed shape, or use a static cache: each new shape or index is compiled again."
_SYNC = (
    "End each step with the backend's sync(): a read computes only its own value, so the next "
    "step compiles all the steps before it again."
)
# So many different programs, from one line of one layer, are a loop that keeps changing.
_CHANGING = 4
_SHAPES = re.compile(r"\w+\[[\d, ]*\]")
_FLOATS = re.compile(r"\d*\.\d+(e[+-]\d+)?|\d+e[+-]\d+")
_COPIES = ("cpu", "to", "numpy", "tolist")


def hazards_of(
    graph: Graph, mode: Mode, is_lazy: bool, is_made: Callable[[Step], bool] = bool
) -> Iterator[Hazard]:
    steps = [step for step in graph.steps if step.unchecked is None and is_made(step)]
    yield from _host_reads(graph, steps)
    if not (is_lazy or mode.compiles):
        yield from filter(None, [_changing_line(graph, steps)])
        return
    # Such a backend compiles whatever lies between two reads as one program.
    site, count = _programs(graph, steps, keeps_history=not mode.compiles)
    if count < _CHANGING:
        return
    if not mode.compiles and _programs(graph, steps, keeps_history=False)[1] < _CHANGING:
        yield Hazard("recompile", count, site.source, _SYNC)
    else:
        changing = _changing_line(graph, steps)
        yield Hazard("recompile", count, changing.site if changing else site.source, _PAD)


def _host_reads(graph: Graph, steps: list[Step]) -> Iterator[Hazard]:
    reads, cutting, pending = Counter[str](), set[str](), set[str]()
    for step in steps:
        if _reads(graph, step):
            reads[step.site.source] += 1
            pending.add(step.site.source)
        elif pending:
            # A read at the very end cuts nothing.
            cutting, pending = cutting | pending, set()
    for site, count in reads.most_common():
        yield from [Hazard("host_read", count, site, _READ)] * (site in cutting)


def _changing_line(graph: Graph, steps: list[Step]) -> Hazard | None:
    """The line that makes the most programs, where each call is compiled by itself."""
    by_line: dict[tuple[Site, str], list[Step]] = defaultdict(list)
    for step in steps:
        by_line[step.site, step.call.op].append(step)
    for calls in sorted(by_line.values(), key=lambda calls: -len(set(map(_compiled, calls)))):
        if len(set(map(_compiled, calls))) < _CHANGING:
            break
        if (count := len(set(map(_compiled, _chained(graph, calls))))) >= _CHANGING:
            return Hazard("recompile", count, calls[0].site.source, _PAD)
    return None


def _programs(graph: Graph, steps: list[Step], keeps_history: bool) -> tuple[Site, int]:
    """The read that needs the most different programs, and how many."""
    parents = graph.parents()
    # By tensor, a hash of the calls that have yet to run for it.
    pending: dict[int | None, int] = {}
    programs: dict[Site, set[int]] = defaultdict(set)
    for step in steps:
        inputs = [slot for given in step.call.inputs for slot in lineage(given, parents)]
        history = tuple(map(pending.get, inputs))
        program = hash((_compiled(step), history))
        if not _reads(graph, step):
            written = (lineage(slot, parents)[-1] for slot in step.writes)
            pending |= dict.fromkeys({*step.call.outputs, *written} - {None}, program)
            continue
        if any(history):
            programs[step.site].add(program)
        if not keeps_history:
            pending.clear()
        elif base_name(step.call.op) in _COPIES:
            pending.pop(step.call.inputs[0], None)
    counts = ((site, len(found)) for site, found in programs.items())
    return max(counts, key=lambda pair: pair[1], default=(Site(), 0))


def _compiled(step: Step) -> str:
    """What a program is compiled for. Operands and floats reach it as data, unlike indices."""
    if step.ops and operations.takes_values(step.ops[0]):
        return " ".join((step.call.op, *_SHAPES.findall(step.signature)))
    return _FLOATS.sub("", step.signature)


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
