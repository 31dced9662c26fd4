"""`opcov gate`, once its arguments are parsed."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from opcov.backends.descriptors import DEFAULT_BACKEND
from opcov.checking import selection
from opcov.checking.bench import Bench, bench
from opcov.checking.tracing import refuse_bad_input
from opcov.cli import outputs
from opcov.errors import OpcovError, printable
from opcov.formats.baseline import PLATFORM, Baseline, read_baseline
from opcov.formats.files import prepare_folder
from opcov.gating import pins, remembered
from opcov.gating.gate import Models, Side
from opcov.gating.judging import compare_all, explain
from opcov.gating.recording import record
from opcov.records.modes import MODES
from opcov.records.options import Scope, Sources
from opcov.records.traces import Trace
from opcov.reports import gate as reports
from opcov.reports.gate_output import Places, as_json, deliver, say
from opcov.runtime.environments import BackendSpec, resolve_backend
from opcov.runtime.resources import Resources
from opcov.tracers import targets


@dataclass(frozen=True)
class Request:
    targets: list[str]
    backends: list[str]
    # The modes that were named, which may be none.
    modes: tuple[str, ...]
    scope: Scope
    resources: Resources
    sources: Sources
    shard: tuple[int, int] | None
    guides: bool
    places: Places
    baseline: Path | None = None
    update: bool = False
    against: str | None = None
    allow_stale: bool = False


def run_gate(request: Request) -> bool:
    """Whether the gate passes."""
    _refuse_contradictions(request)
    path = request.baseline
    is_new = path is None or (request.update and not path.exists())
    baseline = Baseline() if path is None or is_new else read_baseline(path)
    may_differ = is_new or bool(request.against) or (request.update and not request.scope.ops)
    scope = remembered.completed(request.scope, request.modes, baseline.scope, may_differ)
    specs = _backends(request, baseline, may_differ)
    if path and request.update:
        prepare_folder(path.parent, "Choose another file.")
    else:
        outputs.prepare_for_gate(request.places)

    with bench(specs, scope, request.resources) as started:
        traces, models, kept = _models(started, request, baseline, is_new)
        infos = [checker.describe() for checker in started.checkers]
        if request.against:
            remembered.require_platform(infos[0], infos[-1].platform, "the other build")
        for info in () if may_differ else infos:
            recorded = baseline.backends.get(info.name, {}).get(PLATFORM)
            way_out = ", or record the whole baseline again with --update"
            remembered.require_platform(info, recorded, "the baseline", way_out)
        sides = [Side(checker, models) for checker in started.checkers]
        other = sides.pop() if request.against else None
        result = compare_all(sides, other, models, kept, scope, is_recording=is_new and not other)
        result.stale_fails = not (request.allow_stale or request.against)
        if not request.update and request.guides:
            explain(result, sides)

    if request.update or not (result.changes or request.shard):
        _refuse_nothing(sides, traces, scope)
    if request.update:
        assert path is not None
        is_limited = bool(request.scope.ops) and not is_new
        record(path, baseline, sides, models, traces, scope, is_limited)
        text = reports.update_text(result, path)
        say(as_json(True, [], [], summary=text) if request.places.prints_json else text)
        return True
    result.refresh = None if request.against else _refresh_command(request)
    deliver(reports.output_of(result, request.places.out), request.places)
    return not result.failed


def _backends(request: Request, baseline: Baseline, may_differ: bool) -> list[BackendSpec]:
    """With `--against`, the other build comes last."""
    texts = remembered.backends_to_run(request.backends, baseline, may_differ) or [DEFAULT_BACKEND]
    if request.against:
        texts = [*(request.backends or [request.against.partition("@")[0]]), request.against]
    specs = (resolve_backend(text, bool(request.resources.scheduler)) for text in texts)
    return [replace(spec, label=spec.name) for spec in specs]


def _models(
    started: Bench, request: Request, baseline: Baseline, is_new: bool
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
    if request.against:
        pinned = traces
        baseline = Baseline(models={m: pins.pin_of(t, False) for m, t in traces.items()})
    kept = replace(baseline, models={m: pin for m, pin in baseline.models.items() if m in own})
    pinned = {model: trace for model, trace in pinned.items() if model in own}
    return traces, Models(list(traces.values()), pinned, kept, scope), kept


def _refuse_contradictions(request: Request) -> None:
    if request.baseline is None and (request.update or not request.against):
        raise OpcovError(
            "Give --base REF to test a change, --baseline FILE, or --against BACKEND@PYTHON to "
            "compare two builds."
        )
    if request.update and (request.against or request.shard):
        raise OpcovError("--update records one whole build. Leave out --against and --shard.")
    if request.against and len(request.backends) > 1:
        raise OpcovError("--against compares one backend with another build. Give one --backend.")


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
        return pins.load(request.baseline, baseline.models) if request.baseline else {}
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
