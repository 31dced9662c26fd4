"""The lowerings that opcov ships for torchax, read as source. This imports neither torch nor JAX.

A patch and workaround.py both take their code from here, so that the two cannot differ.
"""

import ast
import functools
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from importlib.resources import files

from opcov.backends.source_lines import start_of
from opcov.records.op_stems import stem

BACKEND = "torchax"
_PACKAGE = "opcov.backends.torchax_lowerings"


@dataclass(frozen=True)
class Definition:
    """One function of the library: a lowering, a method, or a helper of those."""

    name: str
    # With its decorators.
    text: str
    # `op`, `register_function` or `method_of`. A helper has none.
    decorator: str
    # What it implements, as opcov names ops: `aten.copy_` or `torch.Tensor.__getitem__`.
    ops: tuple[str, ...]
    # The classes of which it is a method.
    classes: tuple[str, ...]
    # The other functions of the library that it calls.
    calls: tuple[str, ...]
    # For each name that it needs from another module, the statement that imports it.
    imports: tuple[tuple[str, str], ...]


@functools.cache
def definitions() -> dict[str, Definition]:
    """By name."""
    sources = sorted(files(_PACKAGE).iterdir(), key=lambda file: file.name)
    texts = [file.read_text(encoding="utf-8") for file in sources if file.name.endswith(".py")]
    modules = [(text.split("\n"), ast.parse(text).body) for text in texts]
    names = {n.name for _, body in modules for n in body if isinstance(n, ast.FunctionDef)}
    return {
        node.name: _read(node, lines, dict(_imports(body)), names)
        for lines, body in modules
        for node in body
        if isinstance(node, ast.FunctionDef)
    }


def _imports(body: list[ast.stmt]) -> Iterator[tuple[str, str]]:
    for node in body:
        if isinstance(node, ast.Import):
            yield from ((a.asname or a.name, ast.unparse(ast.Import([a]))) for a in node.names)
        elif isinstance(node, ast.ImportFrom) and not str(node.module).startswith("opcov."):
            for alias in node.names:
                yield alias.asname or alias.name, f"from {node.module} import {ast.unparse(alias)}"


def _read(
    node: ast.FunctionDef, lines: list[str], imports: dict[str, str], functions: Collection[str]
) -> Definition:
    calls = [each for each in node.decorator_list if isinstance(each, ast.Call)]
    decorator = ast.unparse(calls[0].func) if calls else ""
    given = [ast.unparse(a) for c in calls if ast.unparse(c.func) == decorator for a in c.args]
    is_method = decorator == "method_of"
    parts = (node.args, *node.body, *filter(None, [node.returns]), *calls[is_method:])
    used = dict.fromkeys(n.id for part in parts for n in ast.walk(part) if isinstance(n, ast.Name))
    ops = [f"torch.Tensor.{node.name}"] if is_method else given
    return Definition(
        node.name,
        "\n".join(lines[start_of(node) - 1 : node.end_lineno]),
        decorator,
        tuple(op.removeprefix("torch.ops.") for op in ops),
        tuple(given) if is_method else (),
        tuple(name for name in used if name in functions and name != node.name),
        tuple((name, imports[name]) for name in used if name in imports and name != decorator),
    )


def ops_like(names: Iterable[str]) -> tuple[str, ...]:
    """The library's ops that are these under another name or overload, if it has any."""
    stems = {(stem(name), _is_in_place(name)) for name in names}
    every = (op for each in definitions().values() for op in each.ops)
    return tuple(dict.fromkeys(op for op in every if (stem(op), _is_in_place(op)) in stems))


def _is_in_place(op: str) -> bool:
    return any(part.endswith("_") and not part.endswith("__") for part in op.split("."))


def candidates(op: str, calls: Iterable[str]) -> Iterator[tuple[str, ...]]:
    """The sets of its ops that may cure a fault in `op` that these calls meet, smallest first."""
    own, called = ops_like([op]), ops_like(calls)
    return filter(None, dict.fromkeys((own, called, tuple(dict.fromkeys((*own, *called))))))


def implementing(ops: Collection[str]) -> list[Definition]:
    """Those that implement any of these ops, after all that they call."""
    return with_callees(each for each in definitions().values() if set(each.ops) & set(ops))


def with_callees(wanted: Iterable[Definition]) -> list[Definition]:
    found: dict[str, Definition] = {}

    def add(definition: Definition) -> None:
        for name in definition.calls:
            add(definitions()[name])
        found[definition.name] = definition

    for each in wanted:
        add(each)
    return list(found.values())


def as_module(ops: Collection[str]) -> str:
    """Source that registers these ops in a running torchax. It needs no opcov."""
    found = implementing(ops)
    prelude = files("opcov.backends").joinpath("jax_registering.py").read_text(encoding="utf-8")
    imports = sorted({statement for each in found for _, statement in each.imports})
    return "\n\n\n".join((prelude.rstrip(), "\n".join(imports), *(e.text for e in found))) + "\n"
