"""Putting the shards of a run together again."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from opcov.errors import OpcovError
from opcov.formats.runfile import Row
from opcov.results.planning import with_rankings

_SAME_BUILD = ("name", "version", "commit", "platform", "libraries", "settings")


def merge(shards: Mapping[str, Row]) -> Row:
    """One run from all the shards of it, given by where they came from."""
    documents = _complete_set(shards)
    first = documents[0]
    order = {model: position for position, model in enumerate(first["shard"]["models"])}
    backends = [info["name"] for info in first["backends"]]

    def place(row: Row) -> tuple[int, int, int]:
        return (
            backends.index(row["backend"]),
            first["modes"].index(row["mode"]),
            order[row["model"]],
        )

    def rows(table: str) -> list[Row]:
        return [row for document in documents for row in document[table]]

    verdicts = _united(rows("verdicts"), lambda r: (r["backend"], r["mode"], r["case"]), "models")
    cached = sum(row["cached"] for row in verdicts)
    merged = {key: value for key, value in first.items() if key != "shard"} | {
        "traces": sorted(rows("traces"), key=lambda row: order[row["model"]]),
        "models": sorted(rows("models"), key=place),
        "verdicts": verdicts,
        "guidance": _united(rows("guidance"), lambda r: (r["backend"], r["id"]), "explanations"),
        "latent": _united(
            rows("latent"), lambda r: (r["backend"], r["mode"], r["id"]), "models", "probes"
        ),
        "cases": {"total": len(verdicts), "run": len(verdicts) - cached, "cached": cached},
    }
    return with_rankings(merged, first["weights"])


def _complete_set(shards: Mapping[str, Row]) -> list[Row]:
    by_index: dict[int, str] = {}
    first = next(iter(shards))
    for name, document in shards.items():
        if "shard" not in document:
            raise OpcovError(f"{name} is not a shard. Make each with `opcov check --shard I/N`.")
        for what, value in _identity(document).items():
            if value != _identity(shards[first])[what]:
                raise OpcovError(
                    f"{first} and {name} differ in their {what}. Run all shards alike."
                )
        index = document["shard"]["index"]
        if by_index.setdefault(index, name) != name:
            raise OpcovError(
                f"{by_index[index]} and {name} are both shard {index}. Give each once."
            )
    count = shards[first]["shard"]["count"]
    if missing := [str(index) for index in range(1, count + 1) if index not in by_index]:
        raise OpcovError(
            f"The set is incomplete: of {count} shards, it lacks {', '.join(missing[:10])}. "
            "Run those, and merge again."
        )
    return [shards[by_index[index]] for index in sorted(by_index)]


def _identity(document: Row) -> dict[str, Any]:
    return {
        "number of shards": document["shard"]["count"],
        "targets": sorted(document["shard"]["models"]),
        "backends": [[info[key] for key in _SAME_BUILD] for info in document["backends"]],
        "modes": document["modes"],
        "options": document["options"],
        "version of opcov": document["opcov"],
    }


def _united(rows: Sequence[Row], key: Callable[[Row], Hashable], *lists: str) -> list[Row]:
    """One row for each key, with the items of its lists from all the rows that have that key."""
    found: dict[Hashable, Row] = {}
    for row in rows:
        kept = found.setdefault(key(row), dict(row))
        for name in lists:
            kept[name] = kept[name] + [item for item in row[name] if item not in kept[name]]
    return list(found.values())
