"""Writing many traces that share their cases, which are then stored once. See `tracefile`."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from opcov.formats import tracefile
from opcov.formats.files import prepare_folder
from opcov.records.traces import Trace, Use


def write_bundle(traces: Mapping[str, Trace], folder: Path) -> None:
    """By file name. Whatever traces the folder held before are removed."""
    users = Counter[tuple[str, tuple[str, ...]]]()
    shared: dict[tuple[str, tuple[str, ...]], Use] = {}
    for trace in traces.values():
        own = {_key(use): use for found in trace.modes.values() for use in found.uses}
        users.update(own.keys())
        shared |= {key: Use(use.case, ops=use.ops) for key, use in own.items() if key not in shared}
    # The common ones lie together, and so do those of one model, which then reads few parts.
    order = sorted(shared, key=lambda key: -(users[key] // 2).bit_length())
    numbers = {key: number for number, key in enumerate(order)}
    prepare_folder(tracefile.part_path(folder, 0).parent)
    written = set()
    for part, start in enumerate(range(0, len(order), tracefile.PART)):
        uses = tuple(shared[key] for key in order[start : start + tracefile.PART])
        written.add(path := tracefile.part_path(folder, part))
        tracefile.write_part(uses, path)
    for name, trace in traces.items():
        written.add(path := folder / name)
        tracefile.write_trace(trace, path, lambda use: numbers[_key(use)])
    for path in set(folder.rglob(f"*{tracefile.COMPRESSED}")) - written:
        path.unlink()


def _key(use: Use) -> tuple[str, tuple[str, ...]]:
    return use.case.id, use.ops
