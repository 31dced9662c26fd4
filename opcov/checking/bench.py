"""One command's backends, which start while its models are traced."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from opcov.checking import selection
from opcov.checking.checker import BackendChecker
from opcov.checking.tracing import Traced, each_traced
from opcov.errors import OpcovError
from opcov.formats.files import scratch_folder
from opcov.records.modes import MODES
from opcov.records.options import Scope, Sources
from opcov.records.traces import Trace
from opcov.runtime.environments import BackendSpec
from opcov.runtime.resources import Resources
from opcov.runtime.server import Handler
from opcov.tracers.messages import Target
from opcov.tracers.targets import name_of

Models = Sequence[Target | Trace]


@dataclass(frozen=True)
class Bench:
    checkers: list[BackendChecker]
    scope: Scope
    resources: Resources
    # The folder that the run may write to.
    scratch: Path

    def trace(
        self, models: Models, sources: Sources, make_tracer: Callable[[], Handler] | None = None
    ) -> list[Traced]:
        if sum(isinstance(model, Target) for model in models) > self.resources.worker_count():
            # Tracing will take a while, so first find out whether it is for nothing.
            self._await_backends()
        found = each_traced(models, self.scope, sources, self.resources, self.scratch, make_tracer)
        by_name = {each.trace.model: each for each in found}
        traced = [by_name[name_of(model)] for model in models]
        if self.checkers and traced and all(each.bad_input for each in traced):
            raise OpcovError(traced[0].bad_input)
        self._await_backends()
        return traced

    def select(self, traced: Sequence[Traced], may_be_empty: bool = False) -> list[Traced]:
        """The models as the run checks them."""
        scope = self.scope
        models = [replace(each, trace=selection.as_checked(each.trace, scope)) for each in traced]
        if not scope.ops:
            return models
        traces = (
            selection.limited(m.trace, lambda use: selection.reaches(use, scope.ops))
            for m in models
        )
        kept = [trace for trace in traces if any(found.uses for found in trace.modes.values())]
        if not (kept or may_be_empty):
            raise selection.no_match(scope.ops)
        return [Traced(trace, dict.fromkeys(MODES, "--op leaves out calls")) for trace in kept]

    def _await_backends(self) -> None:
        for checker in self.checkers:
            checker.describe()


@contextmanager
def bench(backends: Sequence[BackendSpec], scope: Scope, resources: Resources) -> Iterator[Bench]:
    with scratch_folder() as scratch, ExitStack() as stack:
        checkers = [
            stack.enter_context(closing(BackendChecker(spec, scope, resources, scratch)))
            for spec in backends
        ]
        yield Bench(checkers, scope, resources, scratch)
