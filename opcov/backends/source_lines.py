"""Where a definition lies in its file."""

import ast


def start_of(node: ast.stmt | ast.Lambda) -> int:
    """Its first decorator's line, which is also the one that its code object gives."""
    return min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
