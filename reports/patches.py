"""A patch: a note, any edits to the backend, and each defect's test in a file of its own."""

import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import PurePath

from opcov.errors import printable
from opcov.formats.files import short_hash
from opcov.reports.fix_instructions import where_to_edit
from opcov.reports.markdown import counted
from opcov.reports.run_layout import Defect, Layout


@dataclass(frozen=True)
class Offer:
    """What `opcov fix` came to."""

    # The defects that the diff cures, and those for which no fix was verified.
    fixed: tuple[Defect, ...] = ()
    unfixed: tuple[Defect, ...] = ()
    # What each of its fixes does, as Markdown.
    summaries: tuple[str, ...] = ()
    diff: str = ""
    # How many failing calls it was seen to cure.
    calls: int = 0
    # By summary, why a fix was left out.
    refused: dict[str, str] = field(default_factory=dict)
    # The gate has passed the diff.
    is_verified: bool = False

    @classmethod
    def as_checked(cls, defect: Defect) -> "Offer":
        """What a check alone has for a defect: its test, and any candidate fix."""
        fix = defect.remedy.fix
        return cls((defect,), (), (fix.summary,), fix.diff) if fix else cls(unfixed=(defect,))


def patch(layout: Layout, offer: Offer) -> str:
    """Without a fix, the note says where to write one. `git apply` skips the note."""
    defects = offer.fixed if offer.diff else offer.unfixed
    what = defects[0].first.op if len(defects) == 1 else counted(len(defects), "blocker")
    title = f"Fix {what}" if offer.diff else f"Add a failing test for {what}"
    paragraphs = [printable(_what_is_wrong(each, is_named=len(defects) > 1)) for each in defects]
    paragraphs += (f"The fix: {summary}." for summary in offer.summaries)
    if offer.is_verified:
        cures = f"cures {counted(offer.calls, 'failing call')}, and " * bool(offer.calls)
        paragraphs.append(f"It {cures}passes the gate.")
    elif offer.diff:
        paragraphs.append("It has not been through the gate. `opcov fix` puts it through.")
    else:
        paragraphs += where_to_edit(defects[0])
    paragraphs += (printable(f"Tried and left out: {s}. {why}") for s, why in offer.refused.items())
    lines = (line for line in "\n\n".join(paragraphs).split("\n") if not line.startswith("```"))
    # Indented, no line of the note can pass for a part of the diff.
    note = textwrap.indent("\n".join(map(printable, lines)), "  ")
    tests = "".join(_new_test(layout, defect) for defect in defects)
    return f"{printable(title)}\n\n{note}\n\n{offer.diff}{tests}"


def _what_is_wrong(defect: Defect, is_named: bool) -> str:
    fault = defect.first
    severity = f"{fault.op}, {fault.severity}" if is_named else fault.severity.capitalize()
    blocks = f" It blocks {counted(len(defect.models), 'model')}." * bool(defect.models)
    return f"{severity}: {fault.detail.rstrip('.')}.{blocks}"


def _new_test(layout: Layout, defect: Defect) -> str:
    if (module := regression_test(layout, defect)) is None:
        return ""
    path, added = regression_file(layout, defect), module.splitlines()
    head = f"diff --git a/{path} b/{path}\nnew file mode 100644\n"
    head += f"--- /dev/null\n+++ b/{path}\n@@ -0,0 +1,{len(added)} @@\n"
    return head + "".join(f"+{line}\n" for line in added)


def left_without_blockers(layout: Layout, offer: Offer) -> list[str]:
    """The models that, in some mode, had only blockers which the offer cures."""
    cured = {(defect.backend, defect.id) for defect in offer.fixed}
    rows = (row for row in layout.run.models if row.blockers)
    freed = (r.model for r in rows if all((r.backend, b.id) in cured for b in r.blockers))
    return list(dict.fromkeys(freed))


def outcome(layout: Layout, offer: Offer) -> Iterator[str]:
    """What `opcov fix --all` ends with."""
    if offer.is_verified:
        blockers = counted(len(offer.fixed), "blocker")
        yield f"Verified: the patch cures {blockers}, and passes the gate."
        models = counted(len(left_without_blockers(layout, offer)), "model")
        yield f"That leaves {models} with no known blocker. Apply it, and check again to confirm."
    elif offer.unfixed:
        yield "No fix was verified, so there is no patch."
    else:
        yield "No blocker of this run is left for a patch to fix."
    if ops := ", ".join(dict.fromkeys(defect.first.op for defect in offer.unfixed)):
        yield f"Not fixed: {ops}. `opcov fix OP` tries other fixes, or says what to write."


def regression_file(layout: Layout, defect: Defect) -> str:
    """A new file, so that a patch applies to any version of the suite, and beside other patches."""
    name = re.sub(r"\W+", "_", defect.first.op.rpartition(".")[2][:60], flags=re.ASCII)
    return f"test/test_{name.strip('_')}_{short_hash(defect.id)}.py"


def regression_test(layout: Layout, defect: Defect) -> str | None:
    """A module with a test for each way in which the defect was met."""
    tests = dict.fromkeys(found.test for found in defect.explanations if found.test)
    package = PurePath(layout.run.backend(defect.backend).folder).name
    imports, classes = {"import torch", *[f"import {package}"] * package.isidentifier()}, []
    for number, test in enumerate(tests, start=1):
        head, _, rest = test.partition("class ")
        imports.update(head.splitlines())
        # The suite's own base class is not at hand beside an installed backend.
        ending = f"{number if len(tests) > 1 else ''}(unittest.TestCase):"
        classes.append("class " + re.sub(r"\(.*\):", ending, rest, count=1).rstrip())
    if not classes:
        return None
    main = 'if __name__ == "__main__":\n  unittest.main()\n'
    return "\n\n\n".join(("import unittest\n\n" + "\n".join(sorted(imports)), *classes, main))
