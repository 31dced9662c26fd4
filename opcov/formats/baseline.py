"""The baseline file: sorted lines of words, with one line for each case that does not pass."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, get_args
from urllib.parse import quote, unquote

from opcov.errors import OpcovError
from opcov.formats.files import prepare_folder, write_atomically
from opcov.records.modes import MODES
from opcov.records.options import Scope, parse_dtype
from opcov.records.verdicts import Outcome, State

FORMAT = 1
MAX_BYTES = 64 << 20
# Its key on a `backend` line. Older baselines have none.
PLATFORM = "platform"
_HEADER = (
    "# An opcov baseline. `opcov gate --baseline THIS_FILE --update` rewrites it.",
    "# A case with no `known` line passes. Give a reason after `#` on any line; updates keep it.",
    "# known BACKEND MODE CAUSES VERDICT CASE CALL SHAPES MODELS",
)
_CONFLICT = re.compile(r"<{7}|={7}|>{7}|\|{7}")
_NONE = "-"
# The backend, the mode and the case's id.
Key = tuple[str, str, str]


@dataclass(frozen=True)
class Pin:
    """A model's trace, which is either bundled with opcov or stored beside the baseline."""

    digest: str
    bundled: bool
    # For a bundled trace, the ops of each mode. They outlive the trace itself.
    calls: dict[str, tuple[str, ...]] = field(default_factory=dict)


@dataclass(frozen=True)
class Entry:
    state: State
    op: str
    shapes: str
    models: tuple[str, ...]


@dataclass
class Baseline:
    # For each backend, its platform, its own version and those of its libraries.
    backends: dict[str, dict[str, str]] = field(default_factory=dict)
    scope: Scope = field(default_factory=lambda: Scope(modes=(), whole_model=False))
    models: dict[str, Pin] = field(default_factory=dict)
    entries: dict[Key, Entry] = field(default_factory=dict)
    # By a line's identity, the comment lines above it and the reason at its end.
    remarks: dict[tuple[str, ...], tuple[tuple[str, ...], str]] = field(default_factory=dict)


def read_baseline(path: Path) -> Baseline:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise OpcovError(f"{path} is over the limit of {MAX_BYTES >> 20} MiB for a baseline.")
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except FileNotFoundError:
        raise OpcovError(f"There is no baseline {path}. Add --update to record one.") from None
    except OSError as error:
        raise OpcovError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise OpcovError(f"{path} is not UTF-8. Save it as UTF-8, or restore it.") from None
    baseline, above, kinds = Baseline(), list[str](), list[str]()
    for number, line in enumerate(map(str.strip, lines), start=1):
        if _CONFLICT.match(line):
            raise OpcovError(
                f"{path}, line {number}: a merge conflict. Keep either side, then add --update."
            )
        text, _, reason = line.partition("#")
        if not (words := text.split()):
            above += [line] if line and line not in _HEADER else []
            continue
        try:
            _take(baseline, words, path)
        except (ValueError, KeyError):
            raise _damaged(path, f"line {number} is not understood") from None
        kinds.append(words[0])
        if above or reason.strip():
            baseline.remarks[_identity(words)] = (tuple(above), reason.strip())
        above = []
    if kinds[:1] != ["format"] or kinds[-1:] != ["end"] or kinds.count("end") > 1:
        raise _damaged(path, "it does not run from a `format` line to an `end` line")
    if not (baseline.backends and baseline.scope.modes and baseline.models):
        raise _damaged(path, "it lacks its backend, modes or models")
    for (backend, mode, _), entry in baseline.entries.items():
        if (
            backend not in baseline.backends
            or mode not in baseline.scope.modes
            or not baseline.models.keys() >= set(entry.models)
        ):
            raise _damaged(
                path, f"an entry for {entry.op} names a backend, mode or model that it lacks"
            )
    if above:
        before, reason = baseline.remarks.get(("end",), ((), ""))
        baseline.remarks["end",] = ((*before, *above), reason)
    return baseline


def _damaged(path: Path, why: str) -> OpcovError:
    return OpcovError(
        f"{path} is damaged or is not a baseline: {why}. Restore it, or delete it and add --update."
    )


def _take(baseline: Baseline, words: list[str], path: Path) -> None:
    match [unquote(word) for word in words]:
        case ["format", version]:
            if int(version) > FORMAT:
                raise OpcovError(f"{path} was written by a newer opcov. Upgrade to read it.")
        case ["backend", name, *versions]:
            baseline.backends[name] = dict(pair.split("=", 1) for pair in versions)
        case ["modes", *modes] if set(modes) <= MODES.keys():
            baseline.scope = replace(baseline.scope, modes=tuple(modes))
        case ["option", name, *values]:
            baseline.scope = with_option(baseline.scope, name, tuple(values))
        case ["model", name, ("bundled" | "stored") as where, digest] if re.fullmatch(
            r"[0-9a-f]{16}", digest
        ):
            baseline.models[name] = Pin(digest, where == "bundled")
        case ["calls", name, mode, *ops]:
            baseline.models[name].calls[mode] = tuple(ops)
        case ["known", backend, mode, causes, verdict, case, op, shapes, *models] if (
            verdict in get_args(Outcome) and models
        ):
            outcome: Any = verdict
            state = State(outcome, () if causes == _NONE else tuple(causes.split(",")))
            entry = Entry(state, op, shapes, tuple(models))
            if baseline.entries.setdefault((backend, mode, case), entry) != entry:
                raise ValueError
        case ["end"]:
            pass
        case _:
            raise ValueError


def options_of(scope: Scope) -> dict[str, tuple[str, ...]]:
    """The options that are set, by the names of their flags."""
    settings = scope.settings
    switches = {"x64": settings.x64, "probe": scope.probe, "full-size": scope.full_size}
    values = {
        "dtype": scope.dtype,
        "samples": scope.samples,
        "matmul-precision": settings.matmul_precision,
    }
    lists = {"import": settings.imports, "op": scope.ops}
    words: dict[str, tuple[str, ...]] = {name: () for name, is_on in switches.items() if is_on}
    words |= {name: (str(value),) for name, value in values.items() if value}
    return words | {name: items for name, items in lists.items() if items}


def with_option(scope: Scope, name: str, values: tuple[str, ...]) -> Scope:
    """The inverse of `options_of`. Raises ValueError for what that would not write."""
    match name, values:
        case "x64", ():
            return replace(scope, settings=replace(scope.settings, x64=True))
        case "matmul-precision", (precision,):
            return replace(scope, settings=replace(scope.settings, matmul_precision=precision))
        case "import", _:
            return replace(scope, settings=replace(scope.settings, imports=values))
        case "probe", ():
            return replace(scope, probe=True)
        case "full-size", ():
            return replace(scope, full_size=True)
        case "dtype", (dtype,):
            return replace(scope, dtype=parse_dtype(dtype))
        case "samples", (count,):
            return replace(scope, samples=int(count))
        case "op", _:
            return replace(scope, ops=values)
    raise ValueError(name)


def _identity(words: list[str]) -> tuple[str, ...]:
    """What stays the same about a line when an update rewrites it."""
    if words[0] == "known":
        return (*words[:3], words[5])
    return tuple(words[: {"backend": 2, "model": 2, "option": 2, "calls": 3}.get(words[0], 1)])


def with_remarks(new: Baseline, old: Baseline) -> Baseline:
    """Carry people's remarks over, also to a case that has another id since it was traced again."""
    by_call = {}
    for key, entry in old.entries.items():
        if remark := old.remarks.get(_known_identity(key)):
            by_call[key[:2], entry] = remark
    moved = {
        _known_identity(key): by_call[key[:2], entry]
        for key, entry in new.entries.items()
        if key not in old.entries and (key[:2], entry) in by_call
    }
    return replace(new, remarks=moved | old.remarks)


def _known_identity(key: Key) -> tuple[str, ...]:
    return ("known", *map(_word, key))


def write_baseline(baseline: Baseline, path: Path) -> None:
    lines = list(_HEADER)
    for section in filter(None, _sections(baseline)):
        lines.append("")
        for words in ([_word(text) for text in line] for line in section):
            above, reason = baseline.remarks.get(_identity(words), ((), ""))
            lines += [*above, " ".join(words) + (f"  # {reason}" if reason else "")]
    prepare_folder(path.parent, "Choose another with --baseline.")
    write_atomically(path, "\n".join([*lines, ""]).encode())


def _sections(baseline: Baseline) -> Iterator[list[list[str]]]:
    models = sorted(baseline.models.items())
    yield [
        ["format", str(FORMAT)],
        *(
            ["backend", name, *map("=".join, sorted(v.items()))]
            for name, v in sorted(baseline.backends.items())
        ),
        ["modes", *baseline.scope.modes],
        *(["option", name, *values] for name, values in sorted(options_of(baseline.scope).items())),
    ]
    yield sorted(
        [
            "known",
            backend,
            mode,
            ",".join(e.state.causes) or _NONE,
            e.state.outcome,
            case,
            e.op,
            e.shapes,
            *e.models,
        ]
        for (backend, mode, case), e in baseline.entries.items()
    )
    yield [
        ["model", name, "bundled" if pin.bundled else "stored", pin.digest] for name, pin in models
    ]
    yield [
        ["calls", name, mode, *ops]
        for name, pin in models
        for mode, ops in sorted(pin.calls.items())
    ]
    yield [["end"]]


def _word(text: str) -> str:
    return quote(text, safe=":/@,[]()*?=+", errors="backslashreplace")
