"""Print docs/defects.md from checks of `opinfo:*` and the backends' own op tests.

make_defects_page.py FOLDER TEST_OPS_PY [FOLDER TEST_OPS_PY]...
"""

import ast
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

from opcov.formats.runfile import read_run
from opcov.records.run import RunRecord
from opcov.reports.guides import code

SAMPLES = 6
_WIDTH = 110
_HEAD = f"""# Defects in the current backends

```
opcov check 'opinfo:*' --samples {SAMPLES} --mode eager,train --backend NAME --out NAME
python scripts/make_defects_page.py NAME CHECKOUT/test/test_ops.py ... > docs/defects.md
```

The `train` rows come from two of each entry's {SAMPLES} samples, so that command may find more.

A row is one lowering, one missing op, or several lowerings that raise the same error. It is here
only if opcov ran its standalone repro and saw it fail. To see a row's repro:

```
opcov check opinfo:ENTRY --samples {SAMPLES} --mode MODE --backend NAME && opcov guide ENTRY
```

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


def _rows(run: RunRecord, is_run: Callable[[str], bool]) -> Iterator[tuple[str, ...]]:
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
        cells = (code(blocker.op), row.verdict, code(detail), code(entry), row.mode, own)
        yield tuple(cell.replace("|", "\\|") for cell in cells)


def _by_root_cause(rows: list[tuple[str, ...]]) -> list[tuple[str, ...]]:
    """Lowerings that raise one error, numbers aside, most likely do so from one helper."""
    groups = defaultdict(list)
    for row in rows:
        groups[re.sub(r"-?\d+", "", row[2]) if row[1] == "error" else row].append(row)
    return [(", ".join(row[0] for row in group), *group[0][1:]) for group in groups.values()]


def main(arguments: list[str]) -> None:
    print(_HEAD, end="")
    for folder, test_file in zip(arguments[::2], arguments[1::2], strict=True):
        run = read_run(Path(folder))
        rows = _by_root_cause(sorted(_rows(run, runs_entry(Path(test_file)))))
        info, hidden = run.backends[0], sum(row[-1] == "run" for row in rows)
        print(f"\n## {info.name} {info.version}\n")
        print(f"{len(rows)} defects, of which {hidden} are in entries that its own tests run.\n")
        print(
            "| Op | Verdict | What happens | Entry | Mode | Own tests |\n|---|---|---|---|---|---|"
        )
        print(*(f"| {' | '.join(row)} |" for row in rows), sep="\n")


if __name__ == "__main__":
    main(sys.argv[1:])
