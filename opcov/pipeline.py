"""The stages in order: start the backends, trace, check, rank."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

from opcov.checking import BackendChecker
from opcov.environments import BackendSpec
from opcov.errors import OpcovError
from opcov.files import scratch_folder
from opcov.options import Options
from opcov.planning import with_rankings
from opcov.records import Trace
from opcov.server import Handler
from opcov.summary import summarise
from opcov.tracers.targets import Target
from opcov.tracing import trace_models


@dataclass(frozen=True)
class Outcome:
    document: dict[str, Any]
    # What was wrong with targets that had to be left out of the check.
    bad_inputs: list[str]


def run_check(
    models: Sequence[Target | Trace],
    backends: Sequence[BackendSpec],
    options: Options,
    make_tracer: Callable[[], Handler] | None = None,
) -> Outcome:
    with scratch_folder() as scratch, ExitStack() as stack:
        checkers = [
            stack.enter_context(closing(BackendChecker(spec, options, scratch)))
            for spec in backends
        ]
        if len(models) > options.worker_count():
            # Tracing will take a while, so first find out whether it is for nothing.
            for checker in checkers:
                checker.describe()
        traced = trace_models(models, options, scratch, make_tracer)
        bad_inputs = [each.bad_input for each in traced if each.bad_input]
        if len(bad_inputs) == len(traced):
            raise OpcovError(bad_inputs[0])
        for checker in checkers:
            checker.describe()
        checks = [checker.check(traced) for checker in checkers]
    document = summarise([each.trace for each in traced], checks, options.modes)
    return Outcome(with_rankings(document, options.weights), bad_inputs)
