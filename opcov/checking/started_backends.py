"""One command's backends, which start while its models are traced."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from opcov.backends.registry import describe
from opcov.cache.traces import KeptTraces
from opcov.checking import selection
from opcov.checking.checker import BackendChecker
from opcov.checking.tracing import OFF, STORED, Traced, each_traced
from opcov.errors import OpcovError
from opcov.formats.files import scratch_folder
from opcov.records.modes import MODES
from opcov.records.options import Scope, Sources
from opcov.records.traces import Trace
from opcov.runtime.environments import BackendSpec
from opcov.runtime.fork_server import Handler
from opcov.runtime.resources import Resources
from opcov.tracers.messages import Target
from opcov.tracers.targets import name_of

Models = Sequence[Target | Trace]


@dataclass(frozen=True)
class StartedBackends:
    checkers: list[BackendChecker]
    scope: Scope
    resources: Resources
    # The folder that the run may write to.
    scratch: Path

    def trace(
        self, models: Models, sources: Sources, make_tracer: Callable[[], Handler] | None = None
    ) -> list[Traced]:
        with closing(KeptTraces(self.scope, self.resources.memory_for_a_model())) as kept:
            targets = (m for m in models if isinstance(m, Target) and self.resources.cache)
            keys = {target.name: key for target in targets if (key := kept.key(target))}
            by_name = {n: t for n, key in keys.items() if (t := self._recalled(kept, key))}
            rest = [model for model in models if name_of(model) not in by_name]
            for each in self._traced(rest, sources, make_tracer):
                key = keys.get(each.trace.model) if each.is_repeatable else None
                by_name[each.trace.model] = replace(each, key=key)
                if key:
                    kept.keep(key, each.trace)
        traced = [by_name[name] for name in map(name_of, models) if name in by_name]
        if self.checkers and traced and all(each.bad_input for each in traced):
            raise OpcovError(traced[0].bad_input)
        self._await_backends()
        return traced

    def _recalled(self, kept: KeptTraces, key: str) -> Traced | None:
        """Its dataflow is too large to keep, so a whole model that must run is traced again."""
        if (trace := kept.recall(key)) is None:
            return None
        if not self.scope.whole_model:
            return Traced(trace, dict.fromkeys(MODES, OFF), model_source=OFF)
        is_known = all(checker.knows_whole(key) for checker in self.checkers)
        return Traced(trace, key=key) if is_known else None

    def _traced(
        self, models: Models, sources: Sources, make_tracer: Callable[[], Handler] | None
    ) -> Iterator[Traced]:
        def meanwhile(libraries: Collection[str]) -> None:
            if sum(isinstance(model, Target) for model in models) > self.resources.worker_count():
                # Tracing will take a while, so first find out whether it is for nothing.
                self._await_backends()
            for checker in self.checkers if self.scope.whole_model and libraries else ():
                checker.preload(libraries)

        return each_traced(
            models, self.scope, sources, self.resources, self.scratch, make_tracer, meanwhile
        )

    def select(self, traced: Sequence[Traced], may_be_empty: bool = False) -> list[Traced]:
        """The models as the run checks them."""
        scope = self.scope

        def selected(trace: Trace, model: Traced) -> Trace:
            # A library's trace comes from the cache with a key, and its live result with it.
            is_stored = model.model_source == STORED and not model.key
            trace = selection.as_checked(trace, scope, is_stored)
            if not scope.ops:
                return trace
            return selection.limited(trace, lambda use: selection.reaches(use, scope.ops))

        models = [
            replace(m, trace=selected(m.trace, m), original=m.original and selected(m.original, m))
            for m in traced
        ]
        if not scope.ops:
            return models
        kept = [m for m in models if any(found.uses for found in m.trace.modes.values())]
        if not (kept or may_be_empty):
            raise selection.no_match(scope.ops)
        graphs = dict.fromkeys(MODES, "--op leaves out calls")
        return [Traced(m.trace, {**graphs}, original=m.original) for m in kept]

    def _await_backends(self) -> None:
        for checker in self.checkers:
            checker.describe()


@contextmanager
def start_backends(
    backends: Sequence[BackendSpec], scope: Scope, resources: Resources
) -> Iterator[StartedBackends]:
    converters = [spec.name for spec in backends if describe(spec.name).is_converter]
    if converters and (others := [mode for mode in scope.modes if not MODES[mode].exports]):
        raise OpcovError(
            f"{converters[0]} runs exported programs, and so has no {others[0]} mode. "
            "Check a module on it with `opcov check`, and leave out --mode."
        )
    with scratch_folder() as scratch, ExitStack() as stack:
        checkers = [
            stack.enter_context(closing(BackendChecker(spec, scope, resources, scratch)))
            for spec in backends
        ]
        yield StartedBackends(checkers, scope, resources, scratch)
