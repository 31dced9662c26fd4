"""Writing functions of opcov's lowering library into torchax's source."""

import ast
import pkgutil
import sys
import textwrap
from collections.abc import Collection

from opcov.backends import lowering_library
from opcov.backends.jax_patches.draft import CLASSES, LOWERINGS, OVERRIDES, Draft, end_of
from opcov.backends.lowering_library import Definition

_FILES = {"op": LOWERINGS, "register_function": OVERRIDES}


def with_shipped(draft: Draft, ops: Collection[str]) -> Draft:
    """With the library's lowerings of these ops in place of the backend's own."""
    for definition in lowering_library.implementing(ops):
        for owner in definition.classes:
            draft = _with_method(draft, owner, definition)
        if definition.decorator in _FILES:
            draft = _with_lowering(draft, definition)
    return draft


def _with_method(draft: Draft, owner: str, definition: Definition) -> Draft:
    text = textwrap.indent(definition.text.partition("\n")[2], "  ")
    draft = _with_imports(draft, CLASSES[owner], definition)
    return draft.with_method(owner, definition.name, text)


def _with_lowering(draft: Draft, definition: Definition) -> Draft:
    file = _FILES[definition.decorator]
    for op in definition.ops:
        key = pkgutil.resolve_name(op if op.startswith("torch.") else f"torch:ops.{op}")
        found = draft.registration(key)
        # Its namesake is replaced where it stands, which makes the diff easier to read.
        draft = draft.without(key, bool(found and found.function.name == definition.name))
    # A helper that jaten.py and jtorch.py both need is written into each.
    helpers = [
        each
        for each in lowering_library.with_callees([definition])
        if not (each.decorator or draft.function(file, each.name))
    ]
    for each in (*helpers, definition):
        draft = _with_imports(draft, file, each)
    source = "\n\n\n".join(each.text for each in (*helpers, definition))
    if old := draft.spare_function(file, definition.name):
        return draft.with_function_replaced(file, old, source)
    return draft.with_function(file, definition.name, source)


def _with_imports(draft: Draft, file: str, definition: Definition) -> Draft:
    for name, statement in definition.imports:
        imports = [n for n in draft.statements(file) if isinstance(n, ast.Import | ast.ImportFrom)]
        if all(name != (a.asname or a.name) for node in imports for a in node.names):
            is_standard = _is_standard(statement)
            alike = [node for node in imports if _is_standard(ast.unparse(node)) == is_standard]
            last = end_of((alike or imports)[-1])
            draft = draft.replaced(file, last + 1, last, f"{statement}\n")
    return draft


def _is_standard(statement: str) -> bool:
    return statement.split()[1].partition(".")[0] in sys.stdlib_module_names
