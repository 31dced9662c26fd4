"""From what a program did to a recording for each mode."""

import os
import pickle
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch

from opcov.calls.graph import Graph
from opcov.records.modes import MODES, Mode
from opcov.records.redaction import redacted_text
from opcov.records.traces import Recording, Trace
from opcov.records.whole_model_jobs import Rerun
from opcov.tracers.job import cut_into_cases, library_versions
from opcov.tracers.loading.loaders import Model
from opcov.tracers.messages import Job, Progress
from opcov.tracers.recording import training


@dataclass
class Captured:
    graph: Graph
    # The slots that it called `backward` on.
    losses: list[int] = field(default_factory=list)
    # Its largest module with the first inputs, pickled, or why there is none.
    module: bytes | str = "the program calls no module that has weights"
    notes: list[str] = field(default_factory=list)
    # Why it did not run to its end.
    ending: str | None = None
    # The tensor work that no run of it reaches, since its loops are cut.
    unreached: list[str] = field(default_factory=list)
    # The number of that module's weights.
    size: int = -1

    def extend(self, child: "Captured") -> None:
        """With what another process did, whose slots are its own."""
        for name, value in vars(child.graph).items():
            own = getattr(self.graph, name)
            (own.extend if isinstance(own, list) else own.update)(value)
        self.graph.gaps[:] = dict.fromkeys(filter(None, (*self.graph.gaps, child.ending)))
        self.losses += child.losses
        self.unreached += child.unreached
        self.notes[:] = dict.fromkeys((*self.notes, *child.notes))
        if child.size > self.size:
            self.module, self.size = child.module, child.size


def trace_block(job: Job, notify: Callable[[Progress], None]) -> None:
    with open(job.target.location, "rb") as file:
        report(pickle.load(file), job, notify)


def report(
    captured: Captured, job: Job, notify: Callable[[Progress], None], rerun: Rerun | str = ""
) -> None:
    if isinstance(captured.module, str):
        target = replace(job.target, location="", if_absent=captured.module)
    else:
        (path := job.scratch / f"{os.getpid()}-module.pt").write_bytes(captured.module)
        target = replace(job.target, location=str(path))
    head = Trace(job.target.name, {}, library_versions(), tuple(captured.notes))
    notify(Progress(head=head, part=replace(job, target=target), rerun=rerun))
    graph = captured.graph
    # What the program leaves is not known, so only an output that it never reads is a result.
    read = {slot for step in graph.steps for slot in step.call.inputs}
    firsts = (step.call.outputs[0] for step in graph.steps if step.call.outputs)
    graph.results = [*captured.losses, *(s for s in firsts if s is not None and s not in read)]
    # How weights are marked for differentiation is up to each backend.
    tracked, graph.requires_grad = graph.requires_grad, set()
    gaps = [*filter(None, [captured.ending]), *graph.gaps]
    graph.open_gaps += captured.unreached
    for mode in map(MODES.__getitem__, job.modes):
        if error := _obstacle(captured, mode):
            notify(Progress(mode.name, Recording(error=redacted_text(error))))
            continue
        graph.gaps = [gap for gap in gaps if mode.differentiates or training.CUSTOM not in gap]
        if mode.differentiates:
            graph.requires_grad = tracked
            training.mark_differentiated(graph, captured.losses)
        notify(cut_into_cases(mode.name, graph, Model(torch.nn.Module()), job))


def _obstacle(captured: Captured, mode: Mode) -> str | None:
    if not captured.graph.steps:
        return captured.ending or "the program calls no module, and tracks no gradient"
    if mode.exports:
        return "a program is no one module to export; give `opcov check` the module"
    return (
        "the program never calls backward()"
        if mode.differentiates and not captured.losses
        else None
    )
