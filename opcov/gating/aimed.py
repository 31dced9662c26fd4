"""The gate on a change: from two trees of a backend to what the second does worse or better."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from opcov.backends import fingerprint
from opcov.backends.descriptors import describe
from opcov.cache.store import Store
from opcov.cache.verdicts import Cache
from opcov.checking.selection import matches
from opcov.errors import OpcovError, some
from opcov.formats.files import scratch_folder
from opcov.gating import compiled, fixes, regressions
from opcov.gating.aims import Aim, aims_of
from opcov.gating.builds import Build, start_server
from opcov.gating.checkout import Tree, write_tree
from opcov.gating.contest import Contest
from opcov.gating.diffs import Diff, diff_of
from opcov.gating.findings import Findings, Untested
from opcov.gating.library import Library
from opcov.gating.remembered import require_platform
from opcov.records.aiming import Outline, OutlineJob
from opcov.records.backends import Settings
from opcov.records.jobs import Code, Survey
from opcov.runtime.environments import BackendSpec
from opcov.runtime.local import trusted
from opcov.runtime.pool import Server
from opcov.runtime.resources import Resources

# For each second of the budget: the models' calls that an op gets, and the calls of other ops that
# go into learning which models a fix unblocks. Being counts, they leave the next edit little to do.
_CALLS_PER_OP, _CALLS_TO_UNBLOCK = 4, 12
# The seconds beyond the budget in which the base may still show what was fixed.
_GRACE = 5
_NAMED = 8
_LONGEST = 1e9


@dataclass(frozen=True)
class Change:
    # The ref as the user would recognise it, and the way from the repository's top to the trees.
    base: str
    prefix: str
    before: Tree
    after: Tree


@dataclass(frozen=True)
class Terms:
    budget: float
    repros: bool = True
    untested_fails: bool = False
    # Globs of the ops to keep to.
    ops: tuple[str, ...] = ()


@dataclass
class Stand:
    """The processes and cases that gates on one backend share. They start when first needed."""

    spec: BackendSpec
    # The interpreter that has the base, where that cannot be made from a tree.
    against: BackendSpec | None
    settings: Settings
    resources: Resources
    scratch: Path
    stack: ExitStack
    store: Store = field(default_factory=Store)
    base: Build | None = None

    @cached_property
    def servers(self) -> list[Server]:
        terms = (self.settings, self.scratch, self.resources.cache)
        started = (start_server(spec, *terms) for spec in (self.spec, self.against) if spec)
        return [self.stack.enter_context(closing(server)) for server in started]

    @cached_property
    def library(self) -> Library:
        return Library(self.resources.cache)

    @cached_property
    def plain(self) -> Build:
        return Build("in this interpreter", self.spec, self.servers[0], None, self.resources)

    def builds(self, change: Change) -> tuple[Build, Build]:
        """The base and the head. The next change to the same base finds its workers warm."""
        root = "" if self.against else self._root(change.before)
        if self.base is None or self.base.root != root:
            if self.base:
                self.base.close()
            spec = self.against or self.spec
            self.base = Build(f"at {change.base}", spec, self.servers[-1], root, self.resources)
            self.stack.callback(self.base.close)
        title, root = "from the work tree", self._root(change.after)
        return self.base, Build(title, self.spec, self.servers[0], root, self.resources)

    def _root(self, tree: Tree) -> str:
        """A copy, so that importing leaves nothing in the checkout and later edits do no harm."""
        if not describe(self.spec.name).is_python:
            return ""
        folder = self.scratch / _digest(tree)
        if not folder.exists():
            write_tree(tree, folder)
        return str(folder)


@contextmanager
def stand(
    spec: BackendSpec, against: BackendSpec | None, settings: Settings, resources: Resources
) -> Iterator[Stand]:
    with scratch_folder() as scratch, ExitStack() as stack:
        made = Stand(spec, against, settings, resources, scratch, stack)
        stack.callback(made.store.close)
        yield made


def compare(on: Stand, change: Change, terms: Terms) -> Findings:
    deadline = time.time() + terms.budget
    found = Findings(on.spec.name, change.base, on.spec.python, untested_fails=terms.untested_fails)
    is_python = describe(on.spec.name).is_python
    diff = diff_of(change.before, change.after) if is_python else Diff()
    aims, strays = ([], []) if is_python else compiled.aims_of(change.before, change.after)
    if not (diff or aims or strays):
        found.notes.append(f"No code of {on.spec.name} differs from {change.base}.")
        return found
    base, head = on.builds(change)
    contest = Contest(on.plain, base, head, on.library, diff)
    try:
        index = _prepare(on, contest, change, found)
        if is_python:
            after: Outline = head.ask(OutlineJob())
            before = base.cache.recall("outline", Outline) or base.ask(OutlineJob())
            base.cache.keep("outline", before)
            aims = aims_of(diff, before, after)
        else:
            found.notes.append("opcov cannot see which lines of compiled code ran.")
        aims = _chosen(aims, terms.ops)
        if aims:
            on.library.index(on.plain, index)
        contest.enter(aims, int(_CALLS_PER_OP * min(terms.budget, _LONGEST)))
        _contend(contest, found, change, terms, deadline)
    finally:
        head.close()
    _account(contest, found, terms)
    stretches = [(a.file, a.line, b.last) for a, b in diff.unexecuted(contest.executed)]
    if not found.cases:
        stretches = [
            (run[0].file, run[0].line, run[-1].last) for run in diff.runs if aims
        ] or stretches
    found.untested = tuple(Untested(change.prefix + f, *rest) for f, *rest in (*stretches, *strays))
    return found


def _prepare(on: Stand, contest: Contest, change: Change, found: Findings) -> Cache:
    """Start the head and give each build its cache. Returns the one for OpInfo's index."""
    base, head = contest.base, contest.head
    info, setting = head.describe(), head.setting()
    if on.against or info.platform != "cpu":
        require_platform(info, base.describe().platform, f"the build {base.title}")
    other = base.setting() if on.against else setting
    if on.against and not head.root:
        if on.against.python == on.spec.python:
            raise OpcovError(
                f"Both builds are the one in {info.folder}. Give --against an interpreter that has "
                f"the build of {change.base}, and --backend one that has this change's."
            )
        if setting and other and setting.build == other.build:
            found.notes.append(f"Both interpreters have the same files of {info.name}. Rebuild it?")
    setting = trusted(setting) if on.resources.cache else None
    if setting is None:
        return Cache(on.store, None)
    on.plain.use_cache(on.store, setting, "")
    other = trusted(other) if on.against else setting
    base.use_cache(on.store, other, _digest(change.before) if base.root else "")
    found.notes += filter(None, [base.cache.why_empty(f"base {on.spec.name}")])
    # OpInfo's index rests on these alone, and is slow to make.
    key = fingerprint.digest(setting.parts["opcov"], setting.parts["the files of torch"])
    return Cache(on.store, Survey(key, key, Code(key, key)))


def _chosen(aims: Sequence[Aim], globs: tuple[str, ...]) -> list[Aim]:
    kept = [a for a in aims if not globs or any(matches(op, globs) for op in (a.op, *a.keys))]
    if aims and not kept:
        raise OpcovError(
            f"--op {', '.join(globs)} matches none of the ops that changed. Leave it out."
        )
    return kept


def _contend(
    contest: Contest, found: Findings, change: Change, terms: Terms, deadline: float
) -> None:
    confirmed = list[regressions.Confirmed]()
    while True:
        contest.run(deadline)
        known = {id(each.lane) for each in confirmed}
        lanes = [lane for lane in contest.lanes if id(lane) not in known]
        doubted = [lane for lane in lanes if any(map(contest.is_suspect, lane.duels))]
        if not doubted:
            break
        confirmed += regressions.confirm(contest, doubted)
    if terms.repros:
        regressions.try_models(contest, [lane for lane in contest.lanes if lane.is_settled])
    found.regressions = regressions.regressions_of(contest, confirmed, change.prefix, terms.repros)
    contest.set_deadline(deadline + _GRACE)
    contest.ask_base()
    contest.set_deadline(math.inf)
    found.fixes = fixes.fixes_of(contest)
    if found.fixes and not found.regressions:
        found.unblocked, unknown = fixes.unblocked(
            contest, deadline, _CALLS_TO_UNBLOCK * terms.budget
        )
        if unknown:
            found.notes.append(f"It may also unblock {some(unknown)}. Raise --budget to check.")


def _account(contest: Contest, found: Findings, terms: Terms) -> None:
    """Say what was done, and what was not."""
    duels = {duel.case.id: duel for lane in contest.lanes for duel in lane.duels}
    found.ops = tuple(lane.aim.op for lane in contest.lanes)
    found.cases, found.run = len(duels), sum(d.after is not None for d in duels.values())
    found.unreached = tuple(
        lane.aim.op for lane in contest.lanes if not any(duel.is_telling for duel in lane.duels)
    )
    cut = [lane for lane in contest.lanes if lane.waiting and not lane.is_settled]
    found.left_out = sum(lane.waiting for lane in cut)
    if found.ops and cut and not duels:
        raise OpcovError(f"No case was tried within {terms.budget:g} s. Raise --budget.")
    if cut:
        cut.sort(key=lambda lane: -lane.waiting)
        names = ", ".join(f"{lane.aim.op} ({lane.waiting:,})" for lane in cut[:_NAMED])
        more = f" and {len(cut) - _NAMED} more ops" if len(cut) > _NAMED else ""
        found.notes.append(
            f"The budget of {terms.budget:g} s left out about {found.left_out:,} cases, for "
            f"{names}{more}. Raise it with --budget."
        )
    if any(lane.waiting and lane.is_settled for lane in contest.lanes):
        found.notes.append("Testing of an op stops at its first regression, so it may have others.")
    for lane in contest.lanes:
        excused = [d for d in lane.duels if d.is_newly_wrong and not contest.is_suspect(d)]
        if excused and not lane.is_settled and (verdicts := excused[0].verdicts):
            case = excused[0].case
            call = case.summary + (f" with {case.probe}" if case.probe else "")
            found.notes.append(
                f"{lane.aim.op} now runs {len(excused):,} cases that it gets wrong, at extreme "
                f"values or through an older fault. One is {call}: {verdicts[1].detail}"
            )
    if contest.undrawn:
        found.notes.append(f"{contest.undrawn:,} random calls were judged by shape and dtype only.")
    if contest.flaky:
        found.notes.append(f"{contest.flaky[0].summary} failed once, but not in a fresh worker.")


def _digest(tree: Tree) -> str:
    return fingerprint.digest(sorted(tree.items()))
