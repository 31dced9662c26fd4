"""Tracing targets, each in a process of its own, so that a model's failure is its alone."""

import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path

from opcov.errors import OpcovError
from opcov.records.options import Options
from opcov.records.traces import Recording, Trace
from opcov.runtime.environments import find_python
from opcov.runtime.pool import Done, Limits, Lost, Pool, Server, StartError
from opcov.runtime.progress import progress
from opcov.runtime.server import Handler
from opcov.tracers.messages import OPINFO_MODULE, TORCHBENCH, Job, Progress, Target
from opcov.tracers.torchbench import suite

_STORED = "a stored trace holds no dataflow"
# By the library that a target needs, the slow part of importing it.
_SLOW_IMPORTS = {
    "torchvision": "torchvision",
    "timm": "timm",
    "transformers": "transformers.modeling_utils",
    "opinfo": OPINFO_MODULE,
}
_NEEDS = {"hf": ["transformers"], TORCHBENCH: ["torchvision", "timm", "transformers"]}


@dataclass(frozen=True)
class Traced:
    trace: Trace
    # By mode, the stored Graph or why there is none.
    graphs: dict[str, Path | str] = field(default_factory=dict)
    # Set when the target itself is at fault, as with an unknown name.
    bad_input: str | None = None

    def graph(self, mode: str) -> Path | str:
        return self.graphs.get(recorded_mode(mode), _STORED)


def refuse_bad_input(traced: Sequence[Traced]) -> None:
    if problem := next((each.bad_input for each in traced if each.bad_input), None):
        raise OpcovError(problem)


def recorded_mode(mode: str) -> str:
    """The recording that a mode takes its calls from."""
    return "eager" if mode == "jit" else mode


def trace_models(
    models: Sequence[Target | Trace],
    options: Options,
    scratch: Path,
    make_tracer: Callable[[], Handler] | None = None,
) -> list[Traced]:
    """`make_tracer` runs in a copy of this process, for a model that exists only here."""
    traced = {t.trace.model: t for t in each_traced(models, options, scratch, make_tracer)}
    return [traced[model.name if isinstance(model, Target) else model.model] for model in models]


def each_traced(
    models: Sequence[Target | Trace],
    options: Options,
    scratch: Path,
    make_tracer: Callable[[], Handler] | None = None,
) -> Iterator[Traced]:
    """The models in the order in which their traces are finished."""
    yield from (Traced(model) for model in models if isinstance(model, Trace))
    targets = [model for model in models if isinstance(model, Target)]
    wanted = set(map(recorded_mode, options.modes))
    modes = tuple(mode for mode in ("eager", "export", "train") if mode in wanted)
    graphs = scratch if options.whole_model else None
    settings = (modes, options.pretrained, graphs, options.dtype, options.samples, scratch)
    with progress("tracing", len(targets)) as advance:
        for of_suite in (False, True):
            group = [target for target in targets if (target.kind == TORCHBENCH) == of_suite]
            if not group:
                continue
            workers = min(options.worker_count(), len(group))
            limits = Limits(workers, options.trace_timeout, options.memory_bytes(workers))
            with closing(Server(scratch)) as server:
                if make_tracer is None:
                    _start(server, group, options)
                else:
                    server.fork(make_tracer)
                jobs = [[Job(target, *settings)] for target in group]
                try:
                    for done in Pool(server, limits).run(jobs, single_use=True):
                        advance()
                        yield _assemble(done)
                except StartError as error:
                    raise OpcovError(
                        f"The tracer did not start: {error}. Check that torch imports."
                    ) from None


def _start(server: Server, targets: Sequence[Target], options: Options) -> None:
    # Scripted functions would hide their calls from both tracers.
    python, environment = sys.executable, {"PYTORCH_JIT": "0"}
    if targets[0].kind == TORCHBENCH:
        python = find_python(options.torchbench_python or python, "--torchbench-python")
        environment["HF_HUB_OFFLINE"] = "1"
    needed = {library for target in targets for library in _libraries(target)}
    preload = [module for library, module in _SLOW_IMPORTS.items() if library in needed]
    shared = preload if len(targets) > 1 else []
    server.execute(python, environment, "opcov.tracers.job:Tracer", None, shared)


def _libraries(target: Target) -> list[str]:
    if target.kind != "file":
        return _NEEDS.get(target.kind, [target.kind])
    source = Path(target.location).read_text(errors="replace")
    # A file that sets up its own path or environment may mean another copy of a library.
    if re.search(r"sys\.path|environ", source):
        return []
    names = re.findall(r"^(?:from|import) (\w+)", source, re.MULTILINE)
    return [name for name in names if not any(Path(target.location).parent.glob(f"{name}*"))]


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
    trace = replace(built.head or Trace(job.target.name, {}), modes=modes)
    if job.target.kind == TORCHBENCH:
        trace = suite.with_ledger_entry(trace, job.target)
    return Traced(trace, graphs, built.error if built.bad_input else None)
