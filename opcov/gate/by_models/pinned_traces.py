"""The traces that a baseline pins. Traced floats differ between machines, so CI reuses these."""

import contextlib
import hashlib
import itertools
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from opcov.errors import OpcovError
from opcov.formats.baseline import Pin
from opcov.formats.files import file_stem, prepare_folder
from opcov.formats.tracefile import read_trace, write_trace
from opcov.records.modes import recording_of
from opcov.records.traces import Trace
from opcov.tracers.target_kinds import bundled_files


def digest_of(trace: Trace) -> str:
    """Of what is checked, and not of the file, whose line ends git may change."""
    parts = [
        (mode, found.error is None, found.gaps, [use.case.id for use in found.uses])
        for mode, found in sorted(trace.modes.items())
    ]
    return hashlib.sha256(repr((trace.dtype, parts)).encode()).hexdigest()[:16]


def is_pinned(trace: Trace, pin: Pin, modes: Iterable[str]) -> bool:
    """A later release may add recordings to a bundled trace, which other modes do not read."""
    unread = trace.modes.keys() - {recording_of(trace.model, mode) for mode in modes}
    sizes = range(len(unread) * pin.bundled + 1)
    return any(
        digest_of(replace(trace, modes={m: r for m, r in trace.modes.items() if m not in added}))
        == pin.digest
        for size in sizes
        for added in itertools.combinations(unread, size)
    )


def load(baseline: Path, pins: Mapping[str, Pin]) -> dict[str, Trace]:
    """The pinned traces. A bundled one is as this opcov ships it, and absent if it ships none."""
    traces, bundled = dict[str, Trace](), bundled_files()
    for model, pin in pins.items():
        if pin.bundled:
            traces |= {model: read_trace(bundled[model])} if model in bundled else {}
            continue
        path = _file(baseline, model, pin)
        way_out = "Restore it, or name the targets again with --update."
        if not path.exists():
            raise OpcovError(f"{baseline} pins the trace {path}, which is missing. {way_out}")
        traces[model] = read_trace(path)
        if (traces[model].model, digest_of(traces[model])) != (model, pin.digest):
            raise OpcovError(f"{path} is not the trace that {baseline} pins. {way_out}")
    return traces


def pin_of(trace: Trace, is_bundled: bool) -> Pin:
    calls = {
        mode: tuple(sorted({use.case.call.op for use in found.uses}))
        for mode, found in trace.modes.items()
        if is_bundled and found.uses
    }
    return Pin(digest_of(trace), is_bundled, calls)


def is_bundled(trace: Trace) -> bool:
    path = bundled_files().get(trace.model)
    return path is not None and read_trace(path) == trace


def store(baseline: Path, pins: Mapping[str, Pin], traces: Mapping[str, Trace]) -> None:
    for model, pin in pins.items():
        if not pin.bundled:
            path = _file(baseline, model, pin)
            prepare_folder(path.parent, "Choose another with --baseline.")
            write_trace(traces[model], path)


def remove_unused(baseline: Path, old: Mapping[str, Pin], new: Mapping[str, Pin]) -> None:
    """Only files that the old baseline named. Whatever else is in the folder is not opcov's."""
    for model, pin in old.items():
        if not pin.bundled and new.get(model) != pin:
            with contextlib.suppress(OSError):
                _file(baseline, model, pin).unlink()


def folder_of(baseline: Path) -> Path:
    return baseline.with_name(f"{baseline.name}.traces")


def _file(baseline: Path, model: str, pin: Pin) -> Path:
    return folder_of(baseline) / f"{file_stem(model)}-{pin.digest[:8]}.json"
