"""A few cases to try the moment that a file is saved, before the gate has worked out its plan.

They can only show a failure sooner. The gate follows in any case, and its result is what counts.
"""

import difflib
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing

from opcov.gate.by_diff.builds import Build
from opcov.gate.by_diff.change import Change
from opcov.gate.by_diff.session import Session
from opcov.gate.group_findings import call_of, size_of
from opcov.gate.policy import Comparison
from opcov.records.cases import Case
from opcov.records.gate import SampleJob
from opcov.records.op_stems import stem

# Of the edited ops so many are looked at, each with so many samples and so many models' calls.
_OPS, _SAMPLES, _CALLS = 4, 6, 2
_AT_ONCE = 2
_NAMED = re.compile(rb"\btorch\.(?:ops\.)?([\w.]+)")


def first_look(
    session: Session, change: Change, earlier: Sequence[Case], tell: Callable[[Comparison], None]
) -> None:
    """Tell of the first case that was right at the base and is not now. `earlier` go first."""
    base, head = session.builds(change)
    with closing(head):
        for cases in (earlier, _samples(session, change)):
            if found := _first_regression(base, head, list(cases)):
                tell(found)
                return


def _first_regression(base: Build, head: Build, cases: list[Case]) -> Comparison | None:
    for at in range(0, len(cases), _AT_ONCE):
        some = cases[at : at + _AT_ONCE]
        new = head.examine(some, "glance")
        for case in (case for case in some if case.id in new):
            after = new[case.id].verdict
            if after and after.outcome != "ok" and (old := base.examine([case], "glance")):
                found = Comparison(case.call.op, call_of(case), case, old[case.id].verdict, after)
                found.cpu_is_unreliable = new[case.id].cpu_is_unreliable
                if found.change == "broken":
                    return found
    return None


def _samples(session: Session, change: Change) -> Iterator[Case]:
    corpus = session.corpus
    for name in list(dict.fromkeys(_edited_ops(change)))[:_OPS]:
        stems = frozenset([name])
        for entry in corpus.entries_of(stems)[0][:1]:
            parts = -(-corpus.entries[entry][0] // _SAMPLES) or 1
            (made,) = session.plain.make([SampleJob(entry, "float32", (), 0, parts)])
            yield from sorted(made.cases if made else (), key=size_of)
        for kind in corpus.kinds_of(stems)[:1]:
            yield from sorted(corpus.cases(kind, _SAMPLES), key=size_of)[:_CALLS]


def _edited_ops(change: Change) -> Iterable[str]:
    """Those that the decorators above each edit name. This reads lines, since parsing is slow."""
    for file, content in change.after.items():
        if file.endswith(".py") and content != change.before.get(file):
            old, new = change.before.get(file, b"").splitlines(), content.splitlines()
            for tag, _, _, start, _ in difflib.SequenceMatcher(None, old, new).get_opcodes():
                if tag != "equal":
                    yield from _decorated(new, min(start, len(new) - 1))


def _decorated(lines: Sequence[bytes], at: int) -> Iterator[str]:
    head = next((n for n in range(at, -1, -1) if lines[n].startswith((b"def ", b"@"))), 0)
    top = next((n for n in range(head, -1, -1) if not lines[n].strip()), 0)
    names = _NAMED.findall(b" ".join(lines[top : head + 1]))
    return (stem(n if (n := name.decode()).startswith("aten.") else f"torch.{n}") for name in names)
