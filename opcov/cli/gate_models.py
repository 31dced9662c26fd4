"""`opcov gate` on the calls of some models: tracing them, and reading or recording a baseline."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace

from opcov.backends.registry import DEFAULT_BACKEND
from opcov.checking import selection
from opcov.checking.started_backends import StartedBackends, start_backends
from opcov.checking.tracing import refuse_bad_input
from opcov.cli.gate_request import Request
from opcov.errors import OpcovError, printable
from opcov.formats.baseline import PLATFORM, Baseline, read_baseline
from opcov.gate.by_models import options, pinned_traces
from opcov.gate.by_models.models import Models, Side
from opcov.gate.by_models.recording import record
from opcov.gate.by_models.run import ByModels
from opcov.gate.platforms import require_platform
from opcov.gate.result import GateResult
from opcov.records.modes import MODES
from opcov.records.options import Scope
from opcov.records.traces import Trace
from opcov.runtime.environments import BackendSpec, resolve_backend
from opcov.tracers import targets


def compare_models(request: Request, result: GateResult) -> None:
    path = request.baseline
    is_new = path is None or (request.update and not path.exists())
    baseline = Baseline() if path is None or is_new else read_baseline(path)
    may_differ = is_new or bool(request.against) or (request.update and not request.scope.ops)
    scope = options.completed(request.scope, request.modes, baseline.scope, may_differ)
    count = len(result.regressions)
    with start_backends(
        _backends(request, baseline, may_differ), scope, request.resources
    ) as started:
        traces, models, kept = _models(started, request, baseline, is_new)
        infos = [checker.describe() for checker in started.checkers]
        if request.against:
            require_platform(infos[0], infos[-1].platform, "the other build")
        for info in () if may_differ else infos:
            recorded = baseline.backends.get(info.name, {}).get(PLATFORM)
            way_out = ", or record the whole baseline again with --update"
            require_platform(info, recorded, "the baseline", way_out)
        sides = [Side(checker, models, request.deadline) for checker in started.checkers]
        expected = sides.pop() if request.against else kept
        repros = request.guides and not request.update
        for side in sides:
            if is_new and request.update:
                side.run_again([c for c, v in side.verdicts.items() if v.outcome == "timeout"])
            else:
                ByModels(models, scope.modes, expected, repros, request.allow_stale).compare(
                    side, result
                )
    if request.update or not (result.regressions[count:] or result.gaps or request.shard):
        _refuse_nothing(sides, traces, scope)
    if path and request.update:
        record(path, baseline, sides, models, traces, scope, bool(request.scope.ops) and not is_new)
    result.refresh = None if request.against else _refresh_command(request)


def _backends(request: Request, baseline: Baseline, may_differ: bool) -> list[BackendSpec]:
    """With `--against`, the other build comes last."""
    # `@PYTHON` names the interpreter of them all.
    names = list(baseline.backends) or [DEFAULT_BACKEND]
    given = [n + text for text in request.backends for n in (names if text[:1] == "@" else [""])]
    texts = options.backends_to_run(given, baseline, may_differ) or [DEFAULT_BACKEND]
    if request.against:
        texts = [*(given or [request.against.partition("@")[0]]), request.against]
    specs = (resolve_backend(text, bool(request.resources.scheduler)) for text in texts)
    return [replace(spec, label=spec.name) for spec in specs]


def _models(
    started: StartedBackends, request: Request, baseline: Baseline, is_new: bool
) -> tuple[dict[str, Trace], Models, Baseline]:
    """This shard's traces, whole and as they are checked, and its part of the baseline."""
    scope, pinned = started.scope, _pinned(request, baseline)
    is_named = request.targets or is_new
    chosen = targets.resolve(request.targets, request.sources) if is_named else [*pinned.values()]
    names = sorted({*map(targets.name_of, chosen), *baseline.models})
    own = set(selection.shard_of(names, str, request.shard))
    traced = started.trace(
        [model for model in chosen if targets.name_of(model) in own], request.sources
    )
    refuse_bad_input(traced)
    traces = {each.trace.model: each.trace for each in traced}
    kept = replace(baseline, models={m: pin for m, pin in baseline.models.items() if m in own})
    pinned = {model: trace for model, trace in pinned.items() if model in own}
    return traces, Models(list(traces.values()), pinned, kept, scope), kept


def _refuse_nothing(sides: Sequence[Side], traces: Mapping[str, Trace], scope: Scope) -> None:
    verdicts = [verdict for side in sides for verdict in side.verdicts.values()]
    if not verdicts and scope.ops:
        raise selection.no_match(scope.ops)
    for mode in scope.modes:
        errors = [selection.recording_for(trace, mode).error for trace in traces.values()]
        # Many models do not export, and that mode is on without being asked for.
        if errors and all(errors) and (not MODES[mode].exports or not verdicts):
            raise OpcovError(f"Nothing could be checked in {mode} mode: {errors[0]}")
    if all(verdict.outcome == "unchecked" for verdict in verdicts):
        reason = verdicts[0].detail if verdicts else "no model makes a call on the backend"
        raise OpcovError(f"Nothing could be checked: {reason}")


def _pinned(request: Request, baseline: Baseline) -> dict[str, Trace]:
    try:
        return pinned_traces.load(request.baseline, baseline.models) if request.baseline else {}
    except OpcovError:
        # Naming the targets again is the way to mend a baseline that has lost a trace.
        if request.update and request.targets and not request.scope.ops:
            return {}
        raise


def _refresh_command(request: Request) -> str:
    words = ["opcov", "gate", *request.targets, "--baseline", str(request.baseline)]
    words += [word for text in request.backends for word in ("--backend", text)]
    words += [word for glob in request.scope.ops for word in ("--op", glob)]
    return printable(shlex.join([*words, "--update"]))
