"""Print docs/defects.md from a folder of runs for each backend, and its own op tests.

make_defects_page.py FOLDER TEST_OPS_PY [FOLDER TEST_OPS_PY]...
"""

import ast
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from opcov.formats.runfile import read_run
from opcov.formats.tracefile import read_trace
from opcov.records.op_names import without_overload
from opcov.records.run import RunRecord
from opcov.reports.markdown import code
from opcov.tracers.target_kinds import bundled_files

SAMPLES = 6
_WIDTH = 110
_SEVERITIES = ("silently wrong", "crash", "error", "missing")
_HEAD = f"""# Defects in the current backends

A row is one lowering, one missing op, or several lowerings that raise the same error. It is here
only if opcov ran its standalone repro and saw it fail. To get a row's test, and any fix:

```
opcov check opinfo:ENTRY --samples {SAMPLES} --mode MODE --backend NAME && opcov fix OP
```

Silently wrong results come first, since nothing tells a user of them. *Models* are the bundled
models that call the op, though their arguments may not meet the defect. A missing op has no
*Source*. *Own tests* says whether the backend's `test/test_ops.py` runs the entry or skips it.
Neither backend's file takes gradients. Of the ops on torchax's skip list, opcov fails all but five:
`byte` now passes, three are random and expected to draw as the CPU does, and `special.zeta` returns
float64 for int64 inputs only with x64 on.

For torchax and torch_xla, the first table comes from {SAMPLES} samples of entries that failed in a
check of `'opinfo:*'`. The second has the further defects that `--dtype int64`, `--dtype bool` and
`--probe` find in one sample of every thirtieth entry (`--shard 1/30`), so expect far more in all.
Add the option under *With* to the command above. ONNX's table comes from 2 samples of every eighth
entry, and its own tests are onnxscript's `ops_test_data.py`. To write this page from a folder of
such runs:

```
python scripts/make_defects_page.py FOLDER CHECKOUT/test/test_ops.py ... > docs/defects.md
```
"""


def runs_entry(test_file: Path) -> Callable[[str], bool]:
    tree = ast.parse(test_file.read_text())
    allowed, skipped = set(), set()
    for node in ast.walk(tree):
        match node:
            case ast.Call(ast.Name(name), parts) if name.startswith("Allowed") and parts:
                allowed.add(".".join(p.value for p in parts if isinstance(p, ast.Constant)))
            case ast.Call(ast.Name("TorchLibOpInfo"), [ast.Constant(entry), *_]):
                allowed.add(entry)
            case ast.Assign([ast.Name("skiplist" | "not_support_ops_list")], names):
                skipped.update(ast.literal_eval(names))
    if allowed:
        return allowed.__contains__
    return lambda entry: not {entry, entry.rpartition(".")[0]} & skipped


@dataclass(frozen=True, order=True)
class Row:
    ops: tuple[str, ...]
    severity: str
    detail: str
    sources: tuple[str, ...]
    entry: str
    mode: str
    own_tests: str
    # The option that it takes to meet it.
    option: str


def _rows(run: RunRecord, is_run: Callable[[str], bool]) -> Iterator[Row]:
    failing = defaultdict(list)
    for row in run.verdicts:
        for blocker in row.blockers:
            failing[blocker, row.case].append(row)
    first = {row.id: row for row in reversed((*run.ranking, *run.latent))}
    for guidance in run.guidance:
        blocker = first[guidance.id]
        confirmed = [found for found in guidance.explanations if found.repro]
        if blocker.advice or not confirmed:
            continue
        rows = (row for found in confirmed for row in failing[blocker.id, found.case])
        row = min(rows, key=lambda r: (bool(r.probe), r.mode != "eager", len(r.blockers)))
        entry = min(row.models or blocker.models, key=len).partition(":")[2]
        own = "no gradients" if row.mode == "train" else "run" if is_run(entry) else "skip"
        detail = re.sub(r"; \d+ of \d+ elements differ|(?<!\w)/\S+", "", row.detail)
        detail = detail if len(detail) <= _WIDTH else f"{detail[: _WIDTH - 3]}..."
        severity = replace(blocker, verdict=row.verdict).severity
        sources = (blocker.source,) if blocker.source else ()
        option = f"--dtype {run.options.dtype}" if run.options.dtype else ""
        option = f"--probe: {row.probe}" if row.probe else option
        if option or not run.options.probe:
            yield Row((blocker.op,), severity, detail, sources, entry, row.mode, own, option)


def _distinct(rows: Iterable[Row]) -> list[Row]:
    """Each defect once, as it is most plainly met."""
    found: dict[object, Row] = {}
    for row in sorted(rows, key=lambda row: (bool(row.option), row.mode != "eager", row)):
        found.setdefault((row.ops, row.sources, row.severity), row)
    return sorted(found.values())


def _by_root_cause(rows: list[Row]) -> Iterator[Row]:
    """Lowerings that raise one error, numbers aside, most likely do so from one helper."""
    groups = defaultdict(list)
    for row in rows:
        groups[re.sub(r"-?\d+", "", row.detail) if row.severity == "error" else row].append(row)
    for group in groups.values():
        ops, sources = (sum((getattr(row, key) for row in group), ()) for key in ("ops", "sources"))
        yield replace(group[0], ops=ops, sources=tuple(dict.fromkeys(sources)))


def callers() -> dict[str, set[str]]:
    """For each op, the bundled models that call it."""
    found = defaultdict(set)
    for trace in map(read_trace, bundled_files().values()):
        for use in (use for recording in trace.modes.values() for use in recording.uses):
            for op in use.ops:
                found[without_overload(op)].add(trace.model)
    return found


def _few(names: Iterable[str]) -> str:
    first, *rest = [*names] or [None]
    return "" if first is None else code(first) + f" and {len(rest)} more" * bool(rest)


def table(rows: list[Row], users: dict[str, set[str]], is_plain: bool) -> Iterator[str]:
    silent = sum(row.severity == _SEVERITIES[0] for row in rows)
    hidden = sum(row.own_tests == "run" for row in rows)
    tested = f" and {hidden} are in entries that its own tests run" * is_plain
    yield f"{len(rows)} defects, of which {silent} are silent{tested}.\n"
    last = "Mode | Own tests" if is_plain else "With"
    yield f"| Op | Severity | What happens | Source | Models | Entry | {last} |"
    yield "|---" * (7 + is_plain) + "|"
    for row in sorted(rows, key=lambda row: _SEVERITIES.index(row.severity)):
        option, _, probe = row.option.partition(": ")
        cells = (
            ", ".join(map(code, row.ops)),
            f"**{row.severity}**" if row.severity == _SEVERITIES[0] else row.severity,
            code(row.detail),
            _few(row.sources),
            _few(sorted(set().union(*(users[op] for op in row.ops)))) or "none",
            code(row.entry),
            *((row.mode, row.own_tests) if is_plain else (f"{code(option)} {probe}".strip(),)),
        )
        yield "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def main(arguments: list[str]) -> None:
    print(_HEAD, end="")
    users = callers()
    for folder, test_file in zip(arguments[::2], arguments[1::2], strict=True):
        runs = [read_run(path) for path in sorted(Path(folder).glob("*/run.json"))]
        is_run, info = runs_entry(Path(test_file)), runs[0].backends[0]
        rows = _distinct(row for run in runs for row in _rows(run, is_run))
        titles = {True: f"## {info.name} {info.version}", False: "### Other dtypes and values"}
        for is_plain, title in titles.items():
            own = list(_by_root_cause([row for row in rows if bool(row.option) != is_plain]))
            if own:
                print(f"\n{title}\n", *table(own, users, is_plain), sep="\n")


if __name__ == "__main__":
    main(sys.argv[1:])
