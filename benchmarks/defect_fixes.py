"""How many of torchax's listed defects `opcov fix --all` cures in one verified patch.

    python benchmarks/defect_fixes.py FOLDER

The defects are the rows of docs/defects.md, each met through the OpInfo entry that its row names.
Every step is kept in FOLDER, so a run that was stopped carries on where it was.
"""

import json
import re
import subprocess
import sys
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

from measuring import opcov

from opcov.checking.checker import cases_of
from opcov.formats.runfile import NAME, encode_run, read_run
from opcov.formats.tracefile import read_trace
from opcov.records.run import GuidanceRow, RunRecord

PAGE = Path(__file__).parent.parent / "docs" / "defects.md"
SAMPLES, MODES = 6, "eager,train"


@dataclass(frozen=True)
class Row:
    ops: tuple[str, ...]
    severity: str
    entry: str
    mode: str

    def blockers(self, run: RunRecord) -> set[str]:
        met = (e for e in run.ranking if f"opinfo:{self.entry}" in e.models and e.mode == self.mode)
        return {each.id for each in met if each.op in self.ops and each.severity == self.severity}


def listed() -> list[Row]:
    section = PAGE.read_text().partition("\n## torchax ")[2].partition("\n#")[0]
    lines = (line for line in section.splitlines() if line.startswith("| `"))
    cells = ([cell.strip(" *") for cell in re.split(r"(?<!\\)\|", line)[1:-1]] for line in lines)
    return [
        Row(tuple(re.findall("`(.+?)`", ops)), severity, entry.strip("`"), mode)
        for ops, severity, *_, entry, mode, _ in cells
    ]


def checked(folder: Path, rows: list[Row]) -> RunRecord:
    """As a check with guides leaves it, without the time that their repros take."""
    traces, out = folder / "traces", folder / "run"
    if not (out / NAME).exists():
        entries = sorted({f"opinfo:{row.entry}" for row in rows})
        opcov("trace", *entries, "--samples", SAMPLES, "--mode", MODES, "--out", traces)
        opcov("check", traces, "--mode", MODES, "--no-guides", "--out", out)
        run, cases = read_run(out), cases_of(map(read_trace, traces.glob("*.json")))
        failing = {
            key: tuple(
                {row.case: cases[row.case] for row in run.verdicts if key in row.blockers}.values()
            )
            for key in {each.id for each in run.ranking}
        }
        guidance = tuple(
            GuidanceRow(backend="torchax", id=key, explanations=(), cases=own)
            for key, own in failing.items()
        )
        (out / NAME).write_bytes(encode_run(replace(run, guidance=guidance)))
    return read_run(out)


def main(folder: Path) -> None:
    rows = listed()
    run, answer = checked(folder, rows), folder / "fix.json"
    if not answer.exists():
        command = [sys.executable, "-m", "opcov", "fix", "--all", "--json", "--run", folder / "run"]
        answer.write_bytes(subprocess.run(command, stdout=subprocess.PIPE).stdout)
    fixed = {each["id"] for each in json.loads(answer.read_text())["fixed"]}
    results = Counter[str]()
    for row in rows:
        blockers = row.blockers(run)
        result = "not met again" if not blockers else "cured" if blockers <= fixed else "not cured"
        results[result] += 1
        print(f"{result:<14}{', '.join(row.ops)} ({row.severity})")
    print(f"Of {len(rows)} defects:", ", ".join(f"{n} {what}" for what, n in results.most_common()))


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
