"""How many of torchax's listed defects `opcov fix` cures, and what all its patches do together.

    python benchmarks/fixes.py FOLDER [TARGET]...

The defects are the rows of docs/defects.md, each met through the OpInfo entry that its row names.
The targets are the bundled models to check before and after, by default the starter set.
Every step is kept in FOLDER, so a run that was stopped carries on where it was.
It passes over a fix that it was stopped in, until that one's `.started` file is deleted.
"""

import re
import shutil
import subprocess
import sys
import time
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

from measuring import opcov

from opcov.checking.checker import cases_of
from opcov.checking.started_backends import start_backends
from opcov.formats.files import file_stem, short_hash
from opcov.formats.runfile import NAME, encode_run, read_run
from opcov.formats.tracefile import read_trace
from opcov.records.guidance import Fix, FixJob
from opcov.records.run import GuidanceRow, Ranked, RunRecord
from opcov.records.verdicts import FAILURES, Lowering
from opcov.runtime.environments import resolve_backend
from opcov.runtime.resources import Resources

PAGE = Path(__file__).parent.parent / "docs" / "defects.md"
SAMPLES = 6


@dataclass(frozen=True)
class Row:
    ops: tuple[str, ...]
    severity: str
    entry: str
    mode: str

    def blockers(self, run: RunRecord) -> list[Ranked]:
        met = (each for each in run.ranking if f"opinfo:{self.entry}" in each.models)
        return [each for each in met if each.op in self.ops and each.severity == self.severity]


def listed() -> list[Row]:
    section = PAGE.read_text().partition("\n## torchax ")[2].partition("\n#")[0]
    lines = (line for line in section.splitlines() if line.startswith("| `"))
    cells = ([cell.strip(" *") for cell in re.split(r"(?<!\\)\|", line)[1:-1]] for line in lines)
    return [
        Row(tuple(re.findall("`(.+?)`", ops)), severity, entry.strip("`"), mode)
        for ops, severity, *_, entry, mode, _ in cells
    ]


def checked(out: Path, *arguments: object, **variables: object) -> RunRecord:
    if not (out / NAME).exists():
        opcov("check", *arguments, "--no-guides", "--out", out, **variables)
    return read_run(out)


def traces_of(folder: Path, rows: list[Row], mode: str) -> list[Path]:
    entries = sorted({f"opinfo:{row.entry}" for row in rows if row.mode == mode})
    paths = [folder / "traces" / f"{file_stem(entry)}.json" for entry in entries]
    if not all(map(Path.exists, paths)):
        opcov(
            "trace",
            *entries,
            "--samples",
            SAMPLES,
            "--mode",
            "eager,train",
            "--out",
            paths[0].parent,
        )
    return paths


def with_cases(run: RunRecord, traces: list[Path]) -> RunRecord:
    """As a check with guides leaves it, without the time that their repros take."""
    cases = cases_of(map(read_trace, traces))
    rows = (
        GuidanceRow(
            backend=each.backend,
            id=each.id,
            explanations=(),
            cases=tuple(cases[row.case] for row in run.verdicts if row.blockers == (each.id,)),
        )
        for each in run.ranking
    )
    return replace(run, guidance=tuple(rows))


def screen(run: RunRecord, files: dict[Ranked, Path]) -> None:
    """Run the command's own search for all blockers in one process, to spare it most starts."""
    cases, jobs = {row.id: row.cases for row in run.guidance}, {}
    for each, file in files.items():
        if not file.with_suffix(".found").exists():
            job = FixJob(cases[each.id], (Lowering(each.id, each.op, each.source, each.kind),))
            jobs[id(job)] = job, file.with_suffix(".found")
    if jobs:
        with start_backends([resolve_backend("torchax")], run.options, Resources()) as started:
            for done in started.checkers[0].run([job] for job, _ in jobs.values()):
                is_found = done.job.cases and isinstance(done.result, Fix)
                jobs[id(done.job)][1].write_text(done.result.summary if is_found else "")


def outcome(stored: Path, blocker: Ranked, file: Path) -> str:
    patch, refusal = file.with_suffix(".patch"), file.with_suffix(".refused")
    if not file.with_suffix(".found").read_text():
        return "no fix found"
    if not (patch.exists() or refusal.exists()):
        if (mark := file.with_suffix(".started")).exists():
            return "unfinished"
        mark.touch()
        start, done = time.perf_counter(), opcov("fix", blocker.id, "--run", stored)
        (refusal if done.returncode else patch).write_text(done.stdout)
        print(f"{done.stderr}{time.perf_counter() - start:.0f} s", file=sys.stderr, flush=True)
    return "cured" if patch.exists() else "refused"


def patched_copy(package: Path, patches: list[Path], folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(package, folder / package.name, ignore=shutil.ignore_patterns("__pycache__"))
    subprocess.run(["git", "init", "-q"], cwd=folder, check=True)
    for patch in patches:
        # Two patches may add entries to one table, within each other's context.
        subprocess.run(["git", "apply", "-C1", patch], cwd=folder, check=True)


def compare(title: str, before: RunRecord, after: RunRecord) -> None:
    old, new = ({(r.mode, r.case): r.verdict for r in run.verdicts} for run in (before, after))
    right = [sum(v in ("ok", "imprecise") for v in each.values()) for each in (old, new)]
    broken = sum(old[key] not in FAILURES and new[key] in FAILURES for key in old)
    ready = [sum(row.status == "ready" for row in run.models) for run in (before, after)]
    print(
        f"{title}: {right[0]} -> {right[1]} of {len(old)} cases pass, and {broken} broke; "
        f"{ready[0]} -> {ready[1]} of {len(before.models)} ready",
        flush=True,
    )


def main(folder: Path, targets: list[str]) -> None:
    rows, results, runs = listed(), {}, {}
    traces = {mode: traces_of(folder, rows, mode) for mode in ("eager", "train")}
    (folder / "patches").mkdir(exist_ok=True)
    for mode, paths in traces.items():
        stored = folder / f"before-{mode}"
        run = runs[mode] = with_cases(checked(stored, *paths, "--mode", mode), paths)
        (stored / NAME).write_bytes(encode_run(run))
        own = {row: row.blockers(run) for row in rows if row.mode == mode}
        files = {
            each: folder / "patches" / f"{each.op.replace('.', '_')}-{short_hash(each.id)}"
            for found in own.values()
            for each in found
        }
        screen(run, files)
        for row, found in own.items():
            outcomes = [outcome(stored, each, files[each]) for each in found]
            results[row] = max(outcomes, default="not met again")
    for row in rows:
        print(f"{results[row]:<14}{', '.join(row.ops)} ({row.severity})")
    counts = Counter(results.values()).most_common()
    print(f"Of {len(rows)} defects:", ", ".join(f"{n} {what}" for what, n in counts), flush=True)

    package, copy = Path(runs["eager"].backends[0].folder), folder / "patched"
    patched_copy(package, sorted((folder / "patches").glob("*.patch")), copy)
    for mode, paths in traces.items():
        after = checked(folder / f"after-{mode}", *paths, "--mode", mode, PYTHONPATH=copy)
        compare(f"OpInfo in {mode}", runs[mode], after)
    before = checked(folder / "before-models", *targets, "--mode", "eager")
    after = checked(folder / "after-models", *targets, "--mode", "eager", PYTHONPATH=copy)
    compare("Bundled models in eager", before, after)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute(), sys.argv[2:])
