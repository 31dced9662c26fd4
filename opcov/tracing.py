"""Tracing targets, each in a process of its own, so that a model's failure is its alone."""

import sys
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

from opcov.errors import OpcovError
from opcov.options import Options
from opcov.pool import Done, Limits, Lost, Pool, Server, StartError
from opcov.records import Recording, Trace
from opcov.reports.progress import progress
from opcov.server import Handler
from opcov.tracers.messages import Job, Progress
from opcov.tracers.targets import Target

_STORED = "a stored trace holds no dataflow"


@dataclass(frozen=True)
class Traced:
    trace: Trace
    # By mode, the stored Graph or why there is none.
    graphs: dict[str, Path | str] = field(default_factory=dict)
    # Set when the target itself is at fault, as with an unknown name.
    bad_input: str | None = None

    def graph(self, mode: str) -> Path | str:
        return self.graphs.get(mode, _STORED)


def trace_models(
    models: Sequence[Target | Trace],
    options: Options,
    scratch: Path,
    make_tracer: Callable[[], Handler] | None = None,
) -> list[Traced]:
    """`make_tracer` runs in a copy of this process, for a model that exists only here."""
    targets = [model for model in models if isinstance(model, Target)]
    traced: dict[str, Traced] = {}
    if targets:
        graphs = scratch if options.whole_model else None
        jobs = [[Job(target, options.modes, options.pretrained, graphs)] for target in targets]
        workers = min(options.worker_count(), len(jobs))
        limits = Limits(workers, options.trace_timeout, options.memory_bytes(workers))
        with closing(Server(scratch)) as server, progress("tracing", len(jobs)) as advance:
            if make_tracer is None:
                # Scripted functions would hide their calls from both tracers.
                server.execute(sys.executable, {"PYTORCH_JIT": "0"}, "opcov.tracers.job:Tracer")
            else:
                server.fork(make_tracer)
            try:
                for done in Pool(server, limits).run(jobs, single_use=True):
                    traced[done.job.target.name] = _assemble(done)
                    advance()
            except StartError as error:
                raise OpcovError(
                    f"The tracer did not start: {error}. Check that torch imports."
                ) from None
    return [traced[model.name] if isinstance(model, Target) else Traced(model) for model in models]


def _assemble(done: Done) -> Traced:
    job: Job = done.job
    built: Progress = done.notes[0] if done.notes else Progress()
    by_mode: dict[str, Progress] = {note.mode: note for note in done.notes[1:]}
    error = built.error
    if isinstance(done.result, Lost):
        error = f"the process that traced it {done.result.detail}"
    modes, graphs = {}, dict[str, Path | str]()
    for mode in job.modes:
        note = by_mode.get(mode, Progress())
        modes[mode] = note.recording or Recording(error=error)
        graphs[mode] = note.graph or note.error or "it was turned off"
    trace = Trace(job.target.name, modes, built.versions, built.notes)
    return Traced(trace, graphs, built.error if built.bad_input else None)
