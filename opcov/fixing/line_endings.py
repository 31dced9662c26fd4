"""Fitting a diff to files whose lines end in CRLF, as they do under git's `core.autocrlf`."""

import re

from opcov.gate.by_diff.checkout import Tree

_HUNK = re.compile(r"@@ -(\d+)(?:,(\d+))? \+\d+(?:,(\d+))? @@")


def fitted(diff: str, tree: Tree) -> str:
    """Each line ends as it does in its file of the tree, and a new one as the line before it.

    `git apply` takes such a diff whether git or an editor wrote the endings.
    """
    result, is_crlf = [], list[bool]()
    at = old_left = new_left = 0
    for line in diff.split("\n"):
        if (old_left or new_left) and not line.startswith("\\"):
            is_old, is_new = not line.startswith("+"), not line.startswith("-")
            at, old_left, new_left = at + is_old, old_left - is_old, new_left - is_new
            line += "\r" * is_crlf[min(max(at - 1, 0), len(is_crlf) - 1)]
        elif hunk := _HUNK.match(line):
            at, old_left, new_left = int(hunk[1]) - 1, int(hunk[2] or 1), int(hunk[3] or 1)
        elif line.startswith("--- a/"):
            content = tree[line.removeprefix("--- a/")]
            is_crlf = [each.endswith(b"\r") for each in content.split(b"\n")]
        result.append(line)
    return "\n".join(result)
