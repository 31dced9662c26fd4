"""How often `opcov gate --base` is right about a change to torchax.

python benchmarks/gate_change.py mutants LOG            faults in lowerings drawn at random
python benchmarks/gate_change.py slips LOG              edits that are wrong for few inputs
python benchmarks/gate_change.py rewrites LOG           harmless rewrites
python benchmarks/gate_change.py commits LOG CHECKOUT   commits of torchax that touch lowerings
python benchmarks/gate_change.py upstream LOG CHECKOUT  torchax's own op tests on the first mutants

Each result is added to LOG as it comes, and a second run goes on from there. The gates run at their
default options, but share one fork server, and only those of commits look for repros.
"""

import argparse
import importlib.util
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import mutants
import rewrites
import slips

from opcov.errors import OpcovError
from opcov.gating.aimed import Change, Stand, Terms, compare, stand
from opcov.gating.checkout import Repository, write_tree
from opcov.records.backends import Settings
from opcov.records.options import GATE_BUDGET
from opcov.records.stems import stem
from opcov.runtime.environments import resolve_backend
from opcov.runtime.resources import Resources

SEED = 14
Row = dict[str, Any]
Trials = Iterator[tuple[str, Callable[[], Row]]]


def installed() -> dict[str, bytes]:
    package = Path(importlib.util.find_spec("torchax").origin).parent
    files = sorted(package.rglob("*.py"))
    return {str(file.relative_to(package.parent)): file.read_bytes() for file in files}


def gate(on: Stand, before: Any, after: Any, repros: bool = False, **facts: object) -> Row:
    try:
        found = compare(on, Change("base", "", before, after), Terms(GATE_BUDGET, repros))
    except OpcovError as error:
        return {**facts, "failed": None, "error": str(error)}
    more = {name: getattr(found, name) for name in ("failed", "cases", "unreached", "notes")}
    lists = {name: list(map(vars, getattr(found, name))) for name in ("regressions", "fixes")}
    return {**facts, **more, **lists, "untested": [each.source for each in found.untested]}


def drawn(options: Any) -> dict[str, mutants.Mutant]:
    """Drawing imports OpInfo, so it is done once."""
    path = options.log.with_name("mutants-drawn.json")
    if not path.exists():
        path.write_text(json.dumps(list(map(vars, mutants.draw(installed(), SEED)))))
    found = (mutants.Mutant(**row) for row in json.loads(path.read_text())[: options.count])
    return {f"{each.function}:{each.first}": each for each in found}


def mutant_trials(on: Stand, options: Any) -> Trials:
    tree = installed()
    for name, each in drawn(options).items():
        after = tree | {each.file: each.applied(tree[each.file])}
        yield name, partial(gate, on, tree, after, kind=each.kind, change=each.change)


def slip_trials(on: Stand, options: Any) -> Trials:
    tree = installed()
    for name, edited in slips.draw(tree).items():
        yield name, partial(gate, on, tree, tree | edited)


def rewrite_trials(on: Stand, options: Any) -> Trials:
    tree = installed()
    for name, content in rewrites.draw(tree, SEED).items():
        yield name, partial(gate, on, tree, tree | {rewrites.FILE: content})


def commit_trials(on: Stand, options: Any) -> Trials:
    """The latest first. Each repro is run as a plain script at the commit and at its parent."""
    repository, package = Repository(options.checkout), options.checkout / "torchax"
    command = ["git", "log", "--format=%h", f"-{options.count}", "--", *mutants.FILES]

    def trial(commit: str) -> Row:
        trees = [repository.trees(package, ref)[0] for ref in (f"{commit}^", commit)]
        row = gate(on, *trees, repros=True)
        for each in row.get("regressions", ()):
            if each["script"]:
                each["exits"] = [_python(tree, "-c", each["script"]).returncode for tree in trees]
        return row

    for commit in subprocess.check_output(command, cwd=options.checkout, text=True).split():
        yield commit, partial(trial, commit)


def upstream_trials(on: Stand, options: Any) -> Trials:
    """The tests whose names hold the op's, and that pass without the fault."""
    tree = installed()
    files = [options.checkout / "test" / f"test_{name}.py" for name in ("ops", "core_aten_ops")]

    def failures(tree: dict[str, bytes], op: str) -> set[str]:
        flags = ("-q", "--tb=no", "-p", "no:cacheprovider", "--import-mode=importlib")
        done = _python(tree, "-m", "pytest", *flags, *files, "-k", stem(op), path=files[0].parent)
        assert done.returncode in (0, 1, 5), done.stdout
        # torchax compares inside subtests, which pytest reports under a word of their own.
        failing = set(re.findall(r"(?m)^(?:SUB)?FAILED.*?(::\S+)", done.stdout))
        assert bool(failing) == (done.returncode == 1), done.stdout
        return failing

    def trial(each: mutants.Mutant) -> Row:
        failing = failures(tree | {each.file: each.applied(tree[each.file])}, each.op)
        failing -= failures(tree, each.op) if failing else set()
        return {"kind": each.kind, "failed": bool(failing)}

    for name, each in drawn(options).items():
        yield name, partial(trial, each)


def _python(tree: Any, *arguments: Any, path: object = "") -> Any:
    with tempfile.TemporaryDirectory() as folder:
        write_tree(tree, Path(folder))
        variables = os.environ | {"PYTHONPATH": f"{folder}{os.pathsep}{path}"}
        command = [sys.executable, *arguments]
        return subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)


_TRIALS = {
    "mutants": (mutant_trials, 160),
    "slips": (slip_trials, None),
    "rewrites": (rewrite_trials, 40),
    "commits": (commit_trials, 10),
    "upstream": (upstream_trials, 20),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=_TRIALS)
    parser.add_argument("log", type=Path)
    parser.add_argument("checkout", type=lambda text: Path(text).resolve(), nargs="?")
    parser.add_argument("--count", type=int)
    parser.add_argument("--seconds", type=float, default=float("inf"), help="then begin no more")
    options = parser.parse_args()
    trials, count = _TRIALS[options.what]
    options.count, began = options.count or count, time.monotonic()
    options.log.touch()
    rows = {row["name"]: row for row in map(json.loads, options.log.read_text().splitlines())}
    with stand(resolve_backend("torchax"), None, Settings(), Resources()) as on:
        for name, trial in trials(on, options):
            if name not in rows and (start := time.monotonic()) < began + options.seconds:
                rows[name] = {"name": name, **trial(), "seconds": round(time.monotonic() - start)}
                with options.log.open("a") as log:
                    print(json.dumps(rows[name]), file=log)
    if options.what in ("mutants", "upstream"):
        same = [name for name in rows if name.partition(":")[0] in mutants.EQUIVALENT]
        print(f"{len(same)} of {len(rows)} are equivalent, and left out below")
        rows = {name: row for name, row in rows.items() if name not in same}
    for name, row in rows.items():
        if row["failed"] != (options.what in ("mutants", "slips", "upstream")):
            print("fails:" if row["failed"] else "passes:", name, row.get("change", ""))
    totals = Counter(row.get("kind", "all") for row in rows.values())
    for kind, total in sorted(totals.items()):
        failed = sum(bool(row["failed"]) for row in rows.values() if row.get("kind", "all") == kind)
        print(f"{kind}: {failed} of {total} fail")


if __name__ == "__main__":
    main()
