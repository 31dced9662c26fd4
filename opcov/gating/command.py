"""`opcov gate`, once its arguments are parsed."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from opcov import environments, selection
from opcov.errors import OpcovError, printable
from opcov.files import prepare_folder, write_atomically
from opcov.gating import gate, pins, remembered
from opcov.gating.baseline import Baseline, read_baseline, with_remarks, write_baseline
from opcov.gating.changes import Change
from opcov.gating.gate import Comparison, Models, Side
from opcov.gating.result import Result
from opcov.options import Options
from opcov.pipeline import bench
from opcov.records import FAILURES, BackendInfo, Trace
from opcov.reports import gate as reports
from opcov.reports.layout import repro_file
from opcov.tracers import targets


@dataclass(frozen=True)
class Request:
    targets: list[str]
    backends: list[str]
    # The modes that were named, which may be none.
    modes: tuple[str, ...]
    options: Options
    out: Path
    baseline: Path | None = None
    update: bool = False
    against: str | None = None
    allow_stale: bool = False
    markdown: Path | None = None
    junit: Path | None = None


def run_gate(request: Request) -> bool:
    """Whether the gate passes."""
    _refuse_contradictions(request)
    path = request.baseline
    is_new = path is None or (request.update and not path.exists())
    baseline = Baseline() if path is None or is_new else read_baseline(path)
    may_differ = is_new or bool(request.against) or (request.update and not request.options.ops)
    options = remembered.completed(request.options, request.modes, baseline, may_differ)
    texts = remembered.backends_to_run(request.backends, baseline, may_differ)
    if request.against:
        texts = [*(request.backends or [request.against.partition("@")[0]]), request.against]
    specs = [
        replace(spec, label=spec.name)
        for text in texts or [""]
        for spec in environments.resolve_backends([text] if text else [], bool(options.scheduler))
    ]
    for file in filter(None, (request.markdown, request.junit, path if request.update else None)):
        prepare_folder(file.parent, "Choose another file.")

    with bench(specs, options) as started:
        pinned = _pinned(request, baseline)
        named = (
            targets.resolve(request.targets, options.torchbench)
            if request.targets or is_new
            else None
        )
        chosen = list(pinned.values()) if named is None else named
        names = sorted({*map(targets.name_of, chosen), *baseline.models})
        own = set(selection.shard_of(names, str, options.shard))
        traced = started.trace([model for model in chosen if targets.name_of(model) in own])
        if problem := next((each.bad_input for each in traced if each.bad_input), None):
            raise OpcovError(problem)
        traces = {each.trace.model: each.trace for each in traced}
        if request.against:
            baseline, pinned = (
                Baseline(models={m: pins.pin_of(t, False) for m, t in traces.items()}),
                traces,
            )
        kept = replace(baseline, models={m: pin for m, pin in baseline.models.items() if m in own})
        models = Models(
            list(traces.values()), {m: t for m, t in pinned.items() if m in own}, kept, options
        )
        sides = [Side(checker, models) for checker in started.checkers]
        other = sides.pop() if request.against else None
        result = _compare(sides, other, models, kept, options, is_recording=is_new and not other)
        result.stale_fails = not (request.allow_stale or request.against)
        if not request.update and options.guides:
            _explain(result, sides)

    if not (result.changes or options.shard):
        _refuse_nothing(sides, traces, options)
    if request.update:
        assert path is not None
        _refuse_nothing(sides, traces, options)
        _record(
            path,
            baseline,
            sides,
            models,
            traces,
            options,
            is_limited=bool(request.options.ops) and not is_new,
        )
        print(reports.update_text(result, path))
        return True
    result.refresh = None if request.against else _refresh_command(request)
    _report(result, request)
    return not result.failed


def _refuse_contradictions(request: Request) -> None:
    if request.baseline is None and (request.update or not request.against):
        raise OpcovError("Give --baseline FILE, or --against BACKEND@PYTHON to compare two builds.")
    if request.update and (request.against or request.options.shard):
        raise OpcovError("--update records one whole build. Leave out --against and --shard.")
    if request.against and len(request.backends) > 1:
        raise OpcovError("--against compares one backend with another build. Give one --backend.")


def _refuse_nothing(sides: Sequence[Side], traces: Mapping[str, Trace], options: Options) -> None:
    verdicts = [verdict for side in sides for verdict in side.verdicts.values()]
    if not verdicts and options.ops:
        raise selection.no_match(options.ops)
    if all(verdict.outcome == "unchecked" for verdict in verdicts):
        errors = (found.error for trace in traces.values() for found in trace.modes.values())
        reason = verdicts[0].detail if verdicts else next(filter(None, errors), "no call is traced")
        raise OpcovError(f"Nothing could be checked: {reason}")


def _pinned(request: Request, baseline: Baseline) -> dict[str, Trace]:
    try:
        return pins.load(request.baseline, baseline.models) if request.baseline else {}
    except OpcovError:
        # Naming the targets again is the way to mend a baseline that has lost a trace.
        if request.update and request.targets and not request.options.ops:
            return {}
        raise


def _compare(
    sides: Sequence[Side],
    other: Side | None,
    models: Models,
    baseline: Baseline,
    options: Options,
    is_recording: bool,
) -> Result:
    result = Result([side.info for side in sides])
    if other and replace(other.info, python="") == replace(sides[0].info, python=""):
        raise OpcovError(
            f"Both builds are the one in {other.info.folder}. Give --against an interpreter "
            "that has the other, and unset PYTHONPATH if it leads there."
        )
    for side in sides:
        name = side.info.name
        if other:
            baseline = replace(
                baseline, backends={name: _versions(other.info)}, entries=other.entries(name)
            )
        result.notices += _version_notices(
            side.info, baseline, "the other build" if other else "the baseline"
        )
        first = Comparison(side, name, models, baseline, options).changes()
        if is_recording:
            first = [
                change for change in first if change.after and change.after.outcome == "timeout"
            ]
        suspects = gate.changed_cases(first)
        unlike = side.run_again(suspects)
        if other:
            unlike |= other.run_again(suspects)
            baseline = replace(baseline, entries=other.entries(name))
        comparison = Comparison(side, name, models, baseline, options)
        last = [] if is_recording else comparison.changes()
        result.changes += [*last, *gate.flaky(first, last, unlike)]
        result.blocked |= comparison.blocked
        outcomes = [verdict.outcome for verdict in side.verdicts.values()]
        result.total += len(outcomes)
        result.cached += len(side.checker.cached)
        result.failing += sum(outcome in FAILURES for outcome in outcomes)
        result.unchecked += outcomes.count("unchecked")
    result.notices += _trace_notices(models, baseline)
    return result


def _versions(info: BackendInfo) -> dict[str, str]:
    return {"version": info.version, **info.libraries}


def _version_notices(info: BackendInfo, baseline: Baseline, whose: str) -> Iterator[str]:
    before = baseline.backends.get(info.name, {})
    for library, now in _versions(info).items():
        if before.get(library, now) != now:
            name = info.name if library == "version" else library
            yield f"{name} is {now} here, and {before[library]} in {whose}."


def _trace_notices(models: Models, baseline: Baseline) -> Iterator[str]:
    differing = [m for m in models.current if m in baseline.models and m not in models.same]
    if by_op := [model for model in differing if model not in models.pinned]:
        names = reports.some(by_op)
        yield f"This opcov ships other traces of {names}, so they are compared by model and op."
    if by_shape := [model for model in differing if model in models.pinned]:
        names = reports.some(by_shape)
        yield f"The traces of {names} are not the pinned ones, so they are compared by shape."


def _explain(result: Result, sides: Sequence[Side]) -> None:
    for side in sides:
        name = side.info.name
        changes: list[Change] = [c for c in result.changes if c.backend == name and result.fails(c)]
        cases = {case: side.cases[case] for case in gate.changed_cases(changes)}
        guidance = side.checker.guidance(cases, side.verdicts, with_remedies=False)
        for (blocker, case), found in sorted(
            guidance.explanations.items(), key=lambda item: not item[1].repro
        ):
            cause = next(c for c in side.verdicts[case].causes if c.lowering.id == blocker)
            op = cause.lowering.op
            result.repros.setdefault((name, op), (repro_file(name, op, blocker, case), found))
            if cause.lowering.source:
                result.sources.setdefault((name, op), cause.lowering.source)


def _record(
    path: Path,
    old: Baseline,
    sides: Sequence[Side],
    models: Models,
    traces: Mapping[str, Trace],
    options: Options,
    is_limited: bool,
) -> None:
    entries = {key: entry for side in sides for key, entry in side.entries(side.info.name).items()}
    if is_limited:
        if models.same != old.models.keys() or models.same != traces.keys():
            raise OpcovError(
                "With --op, an update cannot change the traces. Update without --op first."
            )
        checked = {(side.info.name, case) for side in sides for case in side.cases}
        others = {
            k: e
            for k, e in old.entries.items()
            if (k[0], k[2]) not in checked or k[1] not in options.modes
        }
        scope = (
            {"op": tuple(sorted({*old.options["op"], *options.ops}))} if "op" in old.options else {}
        )
        write_baseline(replace(old, entries=others | entries, options=old.options | scope), path)
        return
    new = Baseline(
        {side.info.name: _versions(side.info) for side in sides},
        options.modes,
        remembered.words_of(options) | ({"op": options.ops} if options.ops else {}),
        {model: pins.pin_of(trace, pins.is_bundled(trace)) for model, trace in traces.items()},
        entries,
    )
    pins.store(path, new.models, traces)
    write_baseline(with_remarks(new, old), path)
    pins.remove_unused(path, old.models, new.models)


def _refresh_command(request: Request) -> str:
    words = ["opcov", "gate", *request.targets, "--baseline", str(request.baseline)]
    words += [word for text in request.backends for word in ("--backend", text)]
    words += [word for glob in request.options.ops for word in ("--op", glob)]
    return printable(shlex.join([*words, "--update"]))


def _report(result: Result, request: Request) -> None:
    print(reports.as_text(result, request.out))
    for file, found in result.repros.values():
        if found.repro:
            prepare_folder((request.out / file).parent)
            write_atomically(request.out / file, found.repro.encode())
    if request.markdown:
        write_atomically(request.markdown, reports.as_markdown(result).encode())
    if request.junit:
        write_atomically(request.junit, reports.as_junit(result))
