"""A check's stages in order: start the backends, trace, check, rank."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from opcov.checking import selection
from opcov.checking.started_backends import Models, start_backends
from opcov.records.options import Scope, Sources
from opcov.records.run import RunRecord, Shard
from opcov.results.summary import summarise
from opcov.runtime.environments import BackendSpec
from opcov.runtime.fork_server import Handler
from opcov.runtime.resources import Resources
from opcov.tracers.targets import name_of


def run_check(
    models: Models,
    backends: Sequence[BackendSpec],
    scope: Scope,
    resources: Resources,
    sources: Sources,
    *,
    guides: bool = True,
    shard: tuple[int, int] | None = None,
    make_tracer: Callable[[], Handler] | None = None,
    if_interrupted: Callable[[RunRecord], None] | None = None,
) -> tuple[RunRecord, list[str]]:
    """The run, and what was wrong with the targets that had to be left out of it.

    After Ctrl-C or SIGTERM, `if_interrupted` is given what is known, before the exception goes on.
    """
    if scope.ops:
        scope = replace(scope, whole_model=False)
    with start_backends(backends, scope, resources) as started:
        traced = started.trace(selection.shard_of(models, name_of, shard), sources, make_tracer)
        chosen = started.select(traced, may_be_empty=shard is not None)
        checks, stop = [], None
        try:
            for checker in started.checkers:
                checks.append(checker.check(chosen, guides))
        except (KeyboardInterrupt, SystemExit) as error:
            if if_interrupted is None:
                raise
            checks += [checker.so_far(chosen) for checker in started.checkers[len(checks) :]]
            stop = error
    run = summarise([each.trace for each in chosen], checks, scope)
    if shard:
        run = replace(run, shard=Shard(*shard, tuple(map(name_of, models))))
    if stop and if_interrupted:
        if_interrupted(replace(run, interrupted=True))
        raise stop
    return run, [each.bad_input for each in traced if each.bad_input]
