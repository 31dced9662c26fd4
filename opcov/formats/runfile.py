"""run.json, which every report is made from."""

import codecs
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import msgspec

from opcov.errors import OpcovError
from opcov.formats.files import refuse_large
from opcov.records.run import FORMAT, RunRecord, by_view

NAME = "run.json"
MAX_BYTES = 1 << 30
_BULKY = ("verdicts", "guidance")


class _Header(msgspec.Struct):
    format: int


def read_run(location: Path) -> RunRecord:
    """The run in a folder, or in the file itself."""
    path = location / NAME if location.is_dir() else location
    try:
        refuse_large(path, MAX_BYTES, "run")
        content = path.read_bytes()
    except OSError as error:
        raise OpcovError(
            f"Cannot read {path}: {error.strerror}. Name the output folder of `opcov check`."
        ) from None
    return decode_run(content.removeprefix(codecs.BOM_UTF8), str(path))


def decode_run(content: bytes, origin: str) -> RunRecord:
    try:
        is_newer = msgspec.json.decode(content, type=_Header).format > FORMAT
        run = None if is_newer else msgspec.json.decode(content, type=RunRecord)
        problem = run and next(_contradictions(run), None)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError, OpcovError) as error:
        problem = f"{error!s:.300}"
    if problem:
        raise OpcovError(f"{origin} is damaged or is not a run ({problem}). Check again.")
    if run is None:
        raise OpcovError(f"{origin} was written by a newer opcov. Upgrade to read it.")
    # Older files have the modes at the top alone, and say of a replay only how it ended.
    models = (
        replace(row, evidence="replay")
        if row.evidence == "calls" and row.whole_model in ("passed", "failed")
        else row
        for row in run.models
    )
    options = replace(run.options, modes=run.modes)
    return replace(run, options=options, models=tuple(models), private={})


def _contradictions(run: RunRecord) -> Iterator[str]:
    """Where one table needs of another what that does not hold."""
    for at, info in enumerate(run.backends):
        for name in {"x64", "matmul_precision"}.difference(info.settings):
            yield f"`$.backends[{at}].settings` lacks `{name}`"
    ranked = {(row.view, row.id) for row in run.ranking}
    known = {
        "backend": ("backends", {info.name for info in run.backends}),
        "mode": ("modes", set(run.modes)),
        "model": ("traces", {trace.model for trace in run.traces}),
    }
    for at, row in enumerate(run.models):
        for key, (table, names) in known.items():
            if getattr(row, key) not in names:
                yield f"`$.models[{at}].{key}` is not in `{table}`"
        if any((row.view, blocker.id) not in ranked for blocker in row.blockers):
            yield f"an `id` of `$.models[{at}].blockers` is not in `ranking`"
        if row.status != row.status_with(row.blockers):
            yield f"`$.models[{at}].status` does not fit its `blockers` and `unchecked`"
    if len({tuple(row.model for row in rows) for rows in by_view(run.models).values()}) > 1:
        yield "`models` lacks a model in some backend or mode"
    for at, fix in enumerate(run.ranking):
        if not fix.models:
            yield f"`$.ranking[{at}].models` is empty"
    if run.shard and not known["model"][1] <= set(run.shard.models):
        yield "`$.shard.models` lacks a model of `traces`"


def encode_run(run: RunRecord, briefly: bool = False) -> bytes:
    """`briefly` leaves out the tables with a row for each case."""
    left_out = ("private", *_BULKY * briefly, *("shard",) * (run.shard is None))
    return msgspec.json.encode({k: v for k, v in vars(run).items() if k not in left_out}) + b"\n"
