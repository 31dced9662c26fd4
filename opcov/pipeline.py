"""The stages in order: start the backends, trace, check, rank."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from opcov.checking import selection
from opcov.checking.checker import BackendChecker
from opcov.checking.tracing import Traced, trace_models
from opcov.errors import OpcovError
from opcov.formats.files import scratch_folder
from opcov.records.options import Options
from opcov.records.traces import Trace
from opcov.results.planning import with_rankings
from opcov.results.summary import summarise
from opcov.runtime.environments import BackendSpec
from opcov.runtime.server import Handler
from opcov.tracers.messages import Target
from opcov.tracers.targets import name_of

Models = Sequence[Target | Trace]


@dataclass(frozen=True)
class Outcome:
    document: dict[str, Any]
    # What was wrong with targets that had to be left out of the check.
    bad_inputs: list[str]


@dataclass(frozen=True)
class Bench:
    """Backends that are starting or have started, and the folder that the run may write to."""

    checkers: list[BackendChecker]
    options: Options
    scratch: Path

    def trace(
        self, models: Models, make_tracer: Callable[[], Handler] | None = None
    ) -> list[Traced]:
        if sum(isinstance(model, Target) for model in models) > self.options.worker_count():
            # Tracing will take a while, so first find out whether it is for nothing.
            self._await_backends()
        traced = trace_models(models, self.options, self.scratch, make_tracer)
        if traced and all(each.bad_input for each in traced):
            raise OpcovError(traced[0].bad_input)
        self._await_backends()
        return traced

    def select(self, traced: Sequence[Traced]) -> list[Traced]:
        """The models as the run checks them."""
        options = self.options
        models = [replace(each, trace=selection.as_checked(each.trace, options)) for each in traced]
        if not options.ops:
            return models
        traces = (
            selection.limited(m.trace, lambda use: selection.reaches(use, options.ops))
            for m in models
        )
        kept = [trace for trace in traces if any(found.uses for found in trace.modes.values())]
        if not kept and not options.shard:
            raise selection.no_match(options.ops)
        return [
            Traced(t, dict.fromkeys(("eager", "export", "train"), "--op leaves out calls"))
            for t in kept
        ]

    def _await_backends(self) -> None:
        for checker in self.checkers:
            checker.describe()


@contextmanager
def bench(backends: Sequence[BackendSpec], options: Options) -> Iterator[Bench]:
    with scratch_folder() as scratch, ExitStack() as stack:
        checkers = [
            stack.enter_context(closing(BackendChecker(spec, options, scratch)))
            for spec in backends
        ]
        yield Bench(checkers, options, scratch)


def run_check(
    models: Models,
    backends: Sequence[BackendSpec],
    options: Options,
    make_tracer: Callable[[], Handler] | None = None,
) -> Outcome:
    if options.ops:
        options = replace(options, whole_model=False)
    with bench(backends, options) as started:
        traced = started.trace(selection.shard_of(models, name_of, options.shard), make_tracer)
        chosen = started.select(traced)
        checks = [checker.check(chosen) for checker in started.checkers]
    document = summarise([each.trace for each in chosen], checks, options.modes)
    document["options"] = {name: getattr(options, name) for name in _RECORDED}
    if options.shard:
        index, count = options.shard
        document["shard"] = {"index": index, "count": count, "models": list(map(name_of, models))}
    bad_inputs = [each.bad_input for each in traced if each.bad_input]
    return Outcome(with_rankings(document, options.weights), bad_inputs)


_RECORDED = ("dtype", "samples", "full_size", "probe", "ops", "whole_model")
