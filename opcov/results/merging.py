"""Putting the shards of a run together again."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from opcov.errors import OpcovError
from opcov.records.run import CaseRow, Counts, GuidanceRow, Latent, ModelRow, RunRecord, Shard
from opcov.results.what_ifs import with_rankings

_Row = TypeVar("_Row", CaseRow, GuidanceRow, Latent)


def merge(shards: Mapping[str, RunRecord]) -> RunRecord:
    """One run from all the shards of it, given by where they came from."""
    shard, runs = _complete_set(shards)
    first, order = runs[0], {model: position for position, model in enumerate(shard.models)}
    backends = [info.name for info in first.backends]

    def place(row: ModelRow) -> tuple[int, int, int]:
        return backends.index(row.backend), first.modes.index(row.mode), order[row.model]

    verdicts = _united([run.verdicts for run in runs], lambda r: (r.view, r.case), "models")
    merged = replace(
        first,
        shard=None,
        traces=tuple(sorted((t for run in runs for t in run.traces), key=lambda t: order[t.model])),
        models=tuple(sorted((row for run in runs for row in run.models), key=place)),
        verdicts=verdicts,
        cases=Counts.of(verdicts),
        guidance=_united(
            [run.guidance for run in runs], lambda r: (r.backend, r.id), "explanations"
        ),
        latent=_united([run.latent for run in runs], lambda r: (r.view, r.id), "models", "probes"),
    )
    return with_rankings(merged, first.weights)


def _complete_set(shards: Mapping[str, RunRecord]) -> tuple[Shard, list[RunRecord]]:
    by_index: dict[int, str] = {}
    first, expected = next(iter(shards)), dict[str, object]()
    for name, run in shards.items():
        if (shard := run.shard) is None:
            raise OpcovError(f"{name} is not a shard. Make each with `opcov check --shard I/N`.")
        identity = {
            "number of shards": shard.count,
            "targets": sorted(shard.models),
            "backends": [replace(info, folder="", python="") for info in run.backends],
            "modes": run.modes,
            "options": run.options,
            "version of opcov": run.opcov,
        }
        for what, value in identity.items():
            if expected.setdefault(what, value) != value:
                raise OpcovError(
                    f"{first} and {name} differ in their {what}. Run all shards alike."
                )
        if by_index.setdefault(shard.index, name) != name:
            raise OpcovError(
                f"{by_index[shard.index]} and {name} are both shard {shard.index}. Give each once."
            )
    assert shard is not None
    indices = range(1, min(shard.count, len(by_index) + 10) + 1)
    if missing := [str(index) for index in indices if index not in by_index]:
        raise OpcovError(
            f"The set is incomplete: of {shard.count} shards, it lacks {', '.join(missing)}. "
            "Run those, and merge again."
        )
    return shard, [shards[by_index[index]] for index in sorted(by_index)]


def _united(
    tables: Sequence[Sequence[_Row]], key: Callable[[_Row], Hashable], *lists: str
) -> tuple[_Row, ...]:
    """One row for each key, with the items of its lists from all the rows that have that key."""
    found: dict[Hashable, _Row] = {}
    for row in (row for table in tables for row in table):
        if (kept := found.setdefault(key(row), row)) is not row:
            both: Any = {n: tuple(dict.fromkeys(getattr(kept, n) + getattr(row, n))) for n in lists}
            found[key(row)] = replace(kept, **both)
    return tuple(found.values())
