"""Writing a baseline from what the backends did."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from opcov.errors import OpcovError
from opcov.formats.baseline import Baseline, with_remarks, write_baseline
from opcov.gate.by_models import pinned_traces
from opcov.gate.by_models.models import Models, Side
from opcov.records.options import Scope
from opcov.records.traces import Trace


def record(
    path: Path,
    old: Baseline,
    sides: Sequence[Side],
    models: Models,
    traces: Mapping[str, Trace],
    scope: Scope,
    is_limited: bool,
) -> None:
    entries = {key: entry for side in sides for key, entry in side.entries(side.info.name).items()}
    if is_limited:
        if models.same != old.models.keys() or models.same != traces.keys():
            raise OpcovError(
                "With --op, an update cannot change the traces. Update without --op first."
            )
        checked = {(s.info.name, case.baseline_id) for s in sides for case in s.cases.values()}
        others = {
            k: e
            for k, e in old.entries.items()
            if (k[0], k[2]) not in checked or k[1] not in scope.modes
        }
        ops = tuple(sorted({*old.scope.ops, *scope.ops})) if old.scope.ops else ()
        write_baseline(
            replace(old, entries=others | entries, scope=replace(old.scope, ops=ops)), path
        )
        return
    new = Baseline(
        {side.info.name: side.versions for side in sides},
        scope,
        {
            model: pinned_traces.pin_of(trace, pinned_traces.is_bundled(trace))
            for model, trace in traces.items()
        },
        entries,
    )
    pinned_traces.store(path, new.models, traces)
    write_baseline(with_remarks(new, old), path)
    pinned_traces.remove_unused(path, old.models, new.models)
