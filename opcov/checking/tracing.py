"""Tracing targets, each in a process of its own, so that a model's failure is its alone."""

import tempfile
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path

from opcov.errors import OpcovError, encodable
from opcov.records.cases import Case
from opcov.records.modes import GENERATE, MODES, recording_of
from opcov.records.options import Scope, Sources
from opcov.records.redaction import redacted_text
from opcov.records.traces import Recording, Trace
from opcov.records.whole_model_jobs import ModelSource
from opcov.runtime.fork_server import Handler
from opcov.runtime.progress import progress
from opcov.runtime.resources import Resources
from opcov.runtime.worker_pool import Done, Limits, Lost, Pool, Server, StartError
from opcov.tracers.messages import Job, Progress, Target
from opcov.tracers.target_kinds import KINDS, Script, Unreadable

OFF = "it was turned off"
STORED = "a stored trace has the model's calls, and not the model"


@dataclass(frozen=True)
class Traced:
    trace: Trace
    # By mode, the stored Graph or why there is none.
    graphs: dict[str, Path | str] = field(default_factory=dict)
    # Set when the target itself is at fault, as with an unknown name.
    bad_input: str | None = None
    # How to build it beside a backend, or why that cannot be.
    model_source: ModelSource | str = STORED
    # False when tracing was cut short, and might go otherwise another time.
    is_repeatable: bool = True
    # What the cache knows a library's model by.
    key: str | None = None
    # For a trace that holds stand-ins, the same with the user's own values. It is never stored.
    original: Trace | None = None
    # The recordings that were to have a graph, and have none.
    lost: frozenset[str] = frozenset()

    def originals(self) -> Iterator[tuple[str, Case]]:
        """The id of each stand-in, with the case that it stands for."""
        for mode, real in self.original.modes.items() if self.original else ():
            for shared, own in zip(self.trace.modes[mode].uses, real.uses, strict=True):
                if shared.case != own.case:
                    yield shared.case.id, own.case

    def graph(self, mode: str) -> Path | str:
        return self.graphs.get(recording_of(self.trace.model, mode), STORED)


def refuse_bad_input(traced: Sequence[Traced]) -> None:
    if problem := next((each.bad_input for each in traced if each.bad_input), None):
        raise OpcovError(problem)


def each_traced(
    models: Sequence[Target | Trace],
    scope: Scope,
    sources: Sources,
    resources: Resources,
    scratch: Path,
    make_tracer: Callable[[], Handler] | None = None,
    meanwhile: Callable[[Collection[str]], None] = lambda _: None,
) -> Iterator[Traced]:
    """The models in the order in which their traces are finished.

    `make_tracer` runs in a copy of this process, for a model that exists only here.
    `meanwhile` runs while a tracer starts, and is given the libraries that its models import.
    """
    yield from (Traced(model) for model in models if isinstance(model, Trace))
    groups = defaultdict(list)
    for target in (model for model in models if isinstance(model, Target)):
        if target.kind == Unreadable.name:
            modes = dict.fromkeys(MODES, Recording(error=encodable(target.if_absent)))
            yield Traced(Trace(target.name, modes), bad_input=target.if_absent)
        else:
            groups[KINDS[target.kind].interpreter(sources)].append(target)
    with progress("tracing", sum(map(len, groups.values()))) as advance:
        for (python, variables), group in groups.items():
            workers = min(resources.worker_count(), len(group))
            limits = Limits(workers, resources.trace_timeout, resources.memory_bytes(workers))
            # Tracers are killed, so they cannot remove their own temporary files. The path is
            # short, since a data loader's sockets lie there.
            server = Server(scratch, has_input=any(each.kind == Script.name for each in group))
            with tempfile.TemporaryDirectory() as temporary, closing(server):
                if make_tracer is None:
                    needed = {name for each in group for name in KINDS[each.kind].preloads(each)}
                    # Scripted functions would hide their calls from both tracers.
                    environment = dict(variables, PYTORCH_JIT="0", TMPDIR=temporary)
                    server.execute(python, environment, "opcov.tracers.job:Tracer")
                    server.preload(needed if len(group) > 1 else ())
                    meanwhile(needed)
                else:
                    server.fork(make_tracer)
                # The slowest go first, so that no core is left alone with one at the end.
                group.sort(key=lambda each: each.function != GENERATE)
                terms = (scope, scratch, limits.seconds, resources.memory_for_a_model())
                jobs = [[KINDS[each.kind].job(each, *terms)] for each in group]
                try:
                    for done in Pool(server, limits).run(jobs, single_use=True):
                        advance()
                        if not (done.notes and done.notes[0].is_left_out):
                            yield _assemble(done)
                except StartError as error:
                    raise OpcovError(
                        f"The tracer did not start: {error}. Check that torch imports."
                    ) from None


def _assemble(done: Done) -> Traced:
    job: Job = done.job
    built: Progress = done.notes[0] if done.notes else Progress()
    by_mode: dict[str, Progress] = {note.mode: note for note in done.notes[1:]}
    error = built.error
    if isinstance(done.result, Lost):
        error = f"the process that traced it {done.result.detail}"
        error = redacted_text(error) if job.is_private else error
    modes, graphs = {}, dict[str, Path | str]()
    for mode in job.modes:
        note = by_mode.get(mode, Progress())
        modes[mode] = note.recording or Recording(error=error)
        graphs[mode] = note.graph or note.error or OFF
    trace = replace(built.head or Trace(job.target.name, {}), modes=modes)
    kind, versions = KINDS[job.target.kind], tuple(trace.versions.items())
    is_part = bool(built.part)
    model_source = ModelSource(
        built.part or job, kind.is_users_code, versions, is_part, built.rerun
    )
    obstacle = kind.not_live or error or (not job.scope.whole_model and OFF)
    bad_input = built.error if built.bad_input else None
    is_repeatable = error is None and all(n.graph or not n.error for n in by_mode.values())
    finished = kind.finished(trace, job.target)
    real = {mode: by_mode.get(mode, Progress()).original or modes[mode] for mode in modes}
    original = replace(finished, modes=real) if job.is_private else None
    lost = frozenset(mode for mode, note in by_mode.items() if note.is_lost)
    live = obstacle or model_source
    return Traced(finished, graphs, bad_input, live, is_repeatable, original=original, lost=lost)
