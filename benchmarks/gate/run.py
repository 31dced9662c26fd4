"""How often `opcov gate --base` is right about a change to torchax.

python benchmarks/gate/run.py mutants LOG          faults in lowerings drawn at random
python benchmarks/gate/run.py outside LOG          faults outside the lowerings
python benchmarks/gate/run.py rare LOG             edits that are wrong for few inputs
python benchmarks/gate/run.py rewrites LOG         harmless rewrites
python benchmarks/gate/run.py undone LOG CHECKOUT  real fixes, undone
python benchmarks/gate/run.py good LOG CHECKOUT    real commits

Trials come in a seeded order. Each result is added to LOG as it comes, and a second run goes on
from there. The gates run the default plan, but share one fork server and credit no models. Only
those of real commits look for repros, which are then run as plain scripts on both sides.
"""

import argparse
import importlib.util
import io
import json
import math
import os
import random
import subprocess
import sys
import tarfile
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import history
import mutants
import outside
import rare_inputs
import rewrites
from combining import Edit, Tree, applied, in_groups

from opcov.errors import OpcovError
from opcov.gate.by_diff.change import Change
from opcov.gate.by_diff.checkout import write_tree
from opcov.gate.by_diff.run import ByDiff
from opcov.gate.by_diff.session import Session, session
from opcov.gate.result import GateResult
from opcov.records.backends import Settings
from opcov.records.op_stems import stem
from opcov.runtime.environments import resolve_backend
from opcov.runtime.resources import Resources

SEED = 14
Row = dict[str, Any]
# The names of some trials, and the function that gives their rows.
Trials = Iterator[tuple[list[str], Callable[[], dict[str, Row]]]]


@dataclass(frozen=True)
class Fault:
    edit: Edit
    # The op that it is in, where that is known, and what to log of it.
    op: str = ""
    facts: Row = field(default_factory=dict)


def installed() -> Tree:
    package = Path(importlib.util.find_spec("torchax").origin).parent
    files = sorted(package.rglob("*.py"))
    return {str(file.relative_to(package.parent)): file.read_bytes() for file in files}


def gate(
    on: Session, before: Tree, after: Tree, repros: bool = False, budget: float = math.inf
) -> GateResult:
    result, change = GateResult(), Change("base", "", before, after)
    ByDiff(on, change, time.time() + budget, repros, credits=False).compare(result)
    return result


def row_of(result: GateResult, **facts: object) -> Row:
    found = [
        {key: getattr(each, key) for key in ("op", "kind", "source", "call", "detail")}
        for each in result.regressions
    ]
    gaps, cases = [vars(gap) for gap in result.gaps], sum(each.cases for each in result.tested)
    return {"result": result.answer, "cases": cases, "regressions": found, "gaps": gaps, **facts}


def is_at(source: str | None, file: str, lines: range) -> bool:
    name, _, line = (source or "").rpartition(":")
    return name == file and int(line) in lines


def mutant_trials(on: Session, options: Any) -> Trials:
    tree, path = installed(), options.log.with_name("mutants-drawn.json")
    if not path.exists():
        # Drawing imports OpInfo, so it is done once.
        path.write_text(json.dumps(list(map(vars, mutants.draw(tree, SEED)))))
    drawn = mutants.chosen([mutants.Mutant(**row) for row in json.loads(path.read_text())])
    drawn = [e for e in drawn[: options.count] if e.edit.name not in mutants.EQUIVALENT]
    faults = [Fault(e.edit, e.op, {"kind": e.kind, "change": e.change}) for e in drawn]
    return fault_trials(faults, on, options)


def edit_trials(faults: dict[str, list[tuple[str, str, str]]], on: Session, options: Any) -> Trials:
    tree = installed()
    edits = [
        Edit.of(name, tree, file, tree[file].replace(old.encode(), new.encode(), 1))
        for file, own in faults.items()
        for name, old, new in own
    ]
    return fault_trials([Fault(each) for each in _sample(edits, options)], on, options)


def fault_trials(faults: list[Fault], on: Session, options: Any) -> Trials:
    """With --together, so many are in one change. One that this does not name is tried alone.

    One fault may keep another from running, and many share the work of fewer plans.
    """
    tree, by_edit = installed(), {fault.edit: fault for fault in faults}

    def trial(some: list[Edit]) -> dict[str, Row]:
        after, places = applied(tree, some)
        result, rows = gate(on, tree, after, budget=options.budget), {}
        for edit, lines in zip(some, places, strict=True):
            fault = by_edit[edit]
            own = [
                found
                for found in result.regressions
                if is_at(found.source, edit.file, lines) or stem(found.op) == stem(fault.op)
            ]
            if own or not some[1:]:
                shown = GateResult(own, tested=result.tested) if some[1:] else result
                rows[edit.name] = row_of(shown, named=bool(own), among=len(some), **fault.facts)
        return rows

    waiting = [edit for edit in by_edit if edit.name not in options.known]
    groups = [some for some in in_groups(waiting, options.together) if some[1:]]
    alone = [[edit] for edit in waiting if not options.no_retries]
    for some in (*groups, *alone):
        yield [edit.name for edit in some], partial(trial, some)


def rewrite_trials(on: Session, options: Any) -> Trials:
    """With --together, what the gate places at none of the rewrites counts against them all."""

    def trial(some: list[Edit]) -> dict[str, Row]:
        after, places = applied(tree, some)
        result = gate(on, tree, after)

        def concerns(source: str | None, own: range) -> bool:
            at = [lines for lines in places if is_at(source, rewrites.FILE, lines)]
            return own in at or not at

        return {
            each.name: row_of(
                replace(
                    result,
                    regressions=[r for r in result.regressions if concerns(r.source, own)],
                    gaps=[gap for gap in result.gaps if concerns(gap.source, own)],
                )
            )
            for each, own in zip(some, places, strict=True)
        }

    tree = installed()
    drawn = rewrites.draw(tree, SEED).items()
    edits = [Edit.of(name, tree, rewrites.FILE, content) for name, content in drawn]
    for some in in_groups(_sample(edits, options), options.together):
        yield [each.name for each in some], partial(trial, some)


def commit_trials(is_undone: bool, on: Session, options: Any) -> Trials:
    def trial(commit: str) -> dict[str, Row]:
        trees = [_tree_at(options.checkout, ref) for ref in (f"{commit}^", commit)]
        before, after = trees[::-1] if is_undone else trees
        result = gate(on, before, after, repros=not is_undone, budget=options.budget)
        row = row_of(result, named=bool(result.regressions))
        for each, found in zip(row["regressions"], result.regressions, strict=True):
            each["exits"] = found.script and [_exit_of(t, found.script) for t in (before, after)]
        return {commit: row}

    for commit in _sample(history.FIXES if is_undone else history.GOOD, options):
        yield [commit], partial(trial, commit)


def _sample(trials: Any, options: Any) -> list[Any]:
    return random.Random(SEED).sample(trials, len(trials))[: options.count]


def _tree_at(checkout: Path, ref: str) -> Tree:
    archive = subprocess.check_output(["git", "archive", ref, "torchax"], cwd=checkout)
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        return {each.name: files.extractfile(each).read() for each in files if each.isfile()}


def _exit_of(tree: Tree, script: str) -> int:
    with tempfile.TemporaryDirectory() as folder:
        write_tree(tree, Path(folder))
        variables = os.environ | {"PYTHONPATH": folder}
        command = [sys.executable, "-c", script]
        return subprocess.run(command, cwd=folder, env=variables, capture_output=True).returncode


_TRIALS = {
    "mutants": mutant_trials,
    "outside": partial(edit_trials, outside.FAULTS),
    "rare": partial(edit_trials, rare_inputs.FAULTS),
    "rewrites": rewrite_trials,
    "undone": partial(commit_trials, True),
    "good": partial(commit_trials, False),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=_TRIALS)
    parser.add_argument("log", type=Path)
    parser.add_argument("checkout", type=Path, nargs="?")
    parser.add_argument("--count", type=int, help="only the first so many")
    parser.add_argument("--together", type=int, default=1, help="edits in one change")
    parser.add_argument("--budget", type=float, default=math.inf, help="seconds for each gate")
    parser.add_argument("--no-retries", action="store_true", help="of faults, each alone")
    parser.add_argument("--only", nargs="+", help="the names of the trials to run")
    parser.add_argument("--workers", type=int)
    parser.add_argument("--seconds", type=float, default=float("inf"), help="then begin no more")
    options, began = parser.parse_args(), time.monotonic()
    options.log.touch()
    rows = {row["name"]: row for row in map(json.loads, options.log.read_text().splitlines())}
    options.known = rows
    with session(resolve_backend("torchax"), None, Settings(), Resources(options.workers)) as on:
        for names, trial in _TRIALS[options.what](on, options):
            start, is_wanted = time.monotonic(), not options.only or names[0] in options.only
            if names[0] in rows or not is_wanted or start > began + options.seconds:
                continue
            try:
                found = trial()
            except OpcovError as error:
                found = {name: {"result": "refused", "error": str(error)} for name in names}
            with options.log.open("a") as log:
                for name, row in found.items():
                    rows[name] = {"name": name, **row, "seconds": round(time.monotonic() - start)}
                    print(json.dumps(rows[name]), file=log)
    _summarise(rows, is_faulty=options.what not in ("rewrites", "good"))


def _summarise(rows: dict[str, Row], is_faulty: bool) -> None:
    counts: dict[str, Counter[str]] = {"all": Counter()}
    for name, row in rows.items():
        answer = row["result"]
        if is_faulty and answer == "failed" and not row["named"]:
            answer = "failed elsewhere"
        if answer != ("failed" if is_faulty else "passed"):
            print(f"{answer}: {name} {row.get('change', '')}")
        for kind in {"all", row.get("kind", "all")}:
            counts.setdefault(kind, Counter())[answer] += 1
    for kind, own in sorted(counts.items()):
        print(f"{kind}, of {own.total()}:", ", ".join(f"{n} {a}" for a, n in own.most_common()))


if __name__ == "__main__":
    main()
