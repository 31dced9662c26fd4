"""A defect's patch: a note, any edit to the backend, and a regression test in a file of its own."""

import re
import textwrap
from collections.abc import Sequence
from pathlib import PurePath

from opcov.errors import printable
from opcov.formats.files import short_hash
from opcov.records.guidance import Fix
from opcov.reports.layout import Defect, Layout
from opcov.reports.markdown import counted
from opcov.reports.repairs import where_to_edit


def patch(layout: Layout, defect: Defect, fix: Fix | None, notes: Sequence[str] = ()) -> str:
    """Without a fix, the note says where to write one. `git apply` skips the note."""
    fault, module = defect.first, regression_test(layout, defect)
    title = f"Fix {fault.op}" if fix else f"Add a failing test for {fault.op}"
    blocks = f" It blocks {counted(len(defect.models), 'model')}." * bool(defect.models)
    how = [f"The fix: {fix.summary}."] if fix else where_to_edit(defect)
    what = f"{fault.severity.capitalize()}: {fault.detail.rstrip('.')}.{blocks}"
    note = "\n\n".join((printable(what), *how, *map(printable, notes)))
    lines = (printable(line) for line in note.split("\n") if not line.startswith("```"))
    # Indented, no line of the note can pass for a part of the diff.
    text = f"{printable(title)}\n\n" + textwrap.indent("\n".join(lines), "  ") + "\n\n"
    text += fix.diff if fix else ""
    if module:
        path, added = regression_file(layout, defect), module.splitlines()
        text += f"diff --git a/{path} b/{path}\nnew file mode 100644\n"
        text += f"--- /dev/null\n+++ b/{path}\n@@ -0,0 +1,{len(added)} @@\n"
        text += "".join(f"+{line}\n" for line in added)
    return text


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
