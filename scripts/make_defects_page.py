"""Print docs/defects.md from checks of `opinfo:*` and the backends' own op tests.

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
from opcov.records.names import without_overload
from opcov.records.run import RunRecord
from opcov.reports.markdown import code
from opcov.tracers import targets

SAMPLES = 6
_WIDTH = 110
_BUNDLED = ["starter:*", "torchbench:*"]
_SEVERITIES = ("silently wrong", "crash", "error", "missing")
_HEAD = f"""# Defects in the current backends

```
opcov check 'opinfo:*' --samples {SAMPLES} --mode eager,train --backend NAME --out NAME
python scripts/make_defects_page.py NAME CHECKOUT/test/test_ops.py ... > docs/defects.md
```

The `train` rows come from two of each entry's {SAMPLES} samples, so that command may find more.

A row is one lowering, one missing op, or several lowerings that raise the same error. It is here
only if opcov ran its standalone repro and saw it fail. To get a row's test, and any fix:

```
opcov check opinfo:ENTRY --samples {SAMPLES} --mode MODE --backend NAME && opcov fix OP
```

Silently wrong results come first, since nothing tells a user of them. *Models* are the starter and
TorchBench models that call the op. Their arguments may not meet the defect:
[torchbench-state.md](torchbench-state.md) has those that are blocked. For torch_xla's *Source*,
give the check `--xla-source`. A missing op has none.

*Own tests* is read from the lists in the backend's `test/test_ops.py`. *Run* means that the file
runs this entry as one that passes, in float32 and int64 and with its own tolerances. *Skip* means
that it does not. Neither backend's file takes gradients.

Of the ops on torchax's skip list, opcov fails all but five. `byte` now passes torchax's own
comparison. `alpha_dropout`, `pca_lowrank` and `multi_head_attention_forward` are random, and that
comparison expects the CPU's draws. `special.zeta` has the right values, but with x64 on it returns
float64 for int64 inputs.
"""


def runs_entry(test_file: Path) -> Callable[[str], bool]:
    tree = ast.parse(test_file.read_text())
    allowed, skipped = set(), set()
    for node in ast.walk(tree):
        match node:
            case ast.Call(ast.Name(name), parts) if name.startswith("Allowed") and parts:
                allowed.add(".".join(p.value for p in parts if isinstance(p, ast.Constant)))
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


def _rows(run: RunRecord, is_run: Callable[[str], bool]) -> Iterator[Row]:
    failing = defaultdict(list)
    for row in run.verdicts:
        for blocker in row.blockers:
            failing[blocker, row.case].append(row)
    first = {row.id: row for row in reversed(run.ranking)}
    for guidance in run.guidance:
        blocker = first[guidance.id]
        confirmed = [found for found in guidance.explanations if found.repro]
        if blocker.advice or not confirmed:
            continue
        rows = (row for found in confirmed for row in failing[blocker.id, found.case])
        row = min(rows, key=lambda row: (row.mode != "eager", len(row.blockers)))
        entry = min(row.models, key=len).partition(":")[2]
        own = "no gradients" if row.mode == "train" else "run" if is_run(entry) else "skip"
        detail = re.sub(r"; \d+ of \d+ elements differ|(?<!\w)/\S+", "", row.detail)
        detail = detail if len(detail) <= _WIDTH else f"{detail[: _WIDTH - 3]}..."
        severity = replace(blocker, verdict=row.verdict).severity
        sources = (blocker.source,) if blocker.source else ()
        yield Row((blocker.op,), severity, detail, sources, entry, row.mode, own)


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
    for trace in targets.resolve(_BUNDLED):
        for use in (use for recording in trace.modes.values() for use in recording.uses):
            for op in use.ops:
                found[without_overload(op)].add(trace.model)
    return found


def _few(names: Iterable[str]) -> str:
    first, *rest = [*names] or [None]
    return "" if first is None else code(first) + f" and {len(rest)} more" * bool(rest)


def section(title: str, rows: list[Row], users: dict[str, set[str]]) -> Iterator[str]:
    silent = sum(row.severity == _SEVERITIES[0] for row in rows)
    hidden = sum(row.own_tests == "run" for row in rows)
    yield f"\n## {title}\n"
    yield (
        f"{len(rows)} defects, of which {silent} are silent and {hidden} are in entries that its "
        "own tests run.\n"
    )
    yield "| Op | Severity | What happens | Source | Models | Entry | Mode | Own tests |"
    yield "|---" * 8 + "|"
    for row in sorted(rows, key=lambda row: _SEVERITIES.index(row.severity)):
        cells = (
            ", ".join(map(code, row.ops)),
            f"**{row.severity}**" if row.severity == _SEVERITIES[0] else row.severity,
            code(row.detail),
            _few(row.sources),
            _few(sorted(set().union(*(users[op] for op in row.ops)))) or "none",
            *(code(row.entry), row.mode, row.own_tests),
        )
        yield "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def main(arguments: list[str]) -> None:
    print(_HEAD, end="")
    users = callers()
    for folder, test_file in zip(arguments[::2], arguments[1::2], strict=True):
        run = read_run(Path(folder))
        rows = list(_by_root_cause(sorted(_rows(run, runs_entry(Path(test_file))))))
        print(*section(f"{run.backends[0].name} {run.backends[0].version}", rows, users), sep="\n")


if __name__ == "__main__":
    main(sys.argv[1:])
