"""One fault at a time in torchax's lowerings, drawn at random. The gate has no say in the draw."""

import ast
import contextlib
import copy
import random
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from combining import Edit

FILES = ("torchax/ops/jaten.py", "torchax/ops/jtorch.py")
KINDS = ("value", "dtype", "edge", "gradient", "tracing")
# These need what no sample of OpInfo has in float32.
RARE_KINDS = ("size", "rare dtype", "rank")
_ANY_KIND, _FURTHER_RARE = 150, 50
_PAIRS = (
    "sin cos, sinh cosh, min max, minimum maximum, argmin argmax, floor ceil, any all, sum mean, "
    "zeros ones, tril triu, log log2, exp exp2, logical_and logical_or, cumsum cumprod"
)
_SWAPS = {a: b for pair in _PAIRS.split(", ") for a, b in (pair.split(), pair.split()[::-1])}
_OPERATORS = {ast.Add: ast.Sub, ast.Sub: ast.Add, ast.Mult: ast.Add, ast.Div: ast.Mult}
_FLOAT = "isinstance({x}, jax.Array) and jnp.issubdtype({x}.dtype, jnp.floating)"
_ARRAY = "isinstance({x}, jax.Array)"
_SPOIL = "{x} = (jnp.roll({x}, 1) + 1).astype({x}.dtype)"
_RARE = ("float16", "int8", "int16")
# By kind: what the op must take, and a statement to put first. `x` is its first tensor.
_PROLOGUES = {
    "value": [("float32", f"if {_FLOAT}: {{x}} = {{x}} * 1.01 + 0.01")],
    "dtype": [
        ("bfloat16", f"if {_FLOAT}: {{x}} = {{x}}.astype(jnp.float32)"),
        ("gradient", f"if {_FLOAT}: {{x}} = {{x}}.astype(jnp.bfloat16).astype({{x}}.dtype)"),
        (
            "int64",
            "if getattr({x}, 'dtype', 0) == 'int32': {x} = {x}.astype('float32').astype('int32')",
        ),
    ],
    "edge": [
        ("float32", f"if {_FLOAT}: {{x}} = jnp.where(jnp.isnan({{x}}), 0, {{x}})"),
        ("gradient", f"if {_FLOAT}: {{x}} = jnp.clip({{x}}, -1e9, 1e9)"),
        ("gradient", f"if {_FLOAT}: {{x}} = jnp.where(abs({{x}}) < 1e-6, 0, {{x}})"),
        ("float32", "if isinstance({x}, jax.Array): jnp.max({x})"),
        ("dim", "if isinstance(dim, int): dim = abs(dim)"),
    ],
    "gradient": [
        ("gradient", f"if {_FLOAT}: {{x}} = jax.lax.stop_gradient({{x}})"),
        (
            "gradient",
            f"if {_FLOAT}: {{x}} = jnp.where({{x}} > 0.5, jax.lax.stop_gradient({{x}}), {{x}})",
        ),
    ],
    "tracing": [
        ("tensor", "if isinstance({x}, jax.Array): {x} = jnp.asarray(np.asarray({x}))"),
        ("tensor", "if isinstance({x}, jax.Array) and jnp.any({x} != {x}): pass"),
    ],
    "size": [
        ("tensor", f"if {_ARRAY} and max({{x}}.shape, default=0) > 3000: {_SPOIL}"),
        ("tensor", f"if {_ARRAY} and {{x}}.size >= 200 * 1000: {_SPOIL}"),
        ("tensor", f"if {_ARRAY} and 768 in {{x}}.shape: {_SPOIL}"),
        # With neither a branch nor a number to go by.
        (
            "float32",
            f"if {_FLOAT}: {{x}} = jnp.roll({{x}}, int({{x}}.size > jnp.iinfo('int16').max)) "
            "* (1 + ({x}.size > jnp.iinfo('int16').max))",
        ),
    ],
    "rare dtype": [
        *((name, f"if {_ARRAY} and {{x}}.dtype == jnp.{name}: {_SPOIL}") for name in _RARE),
        ("uint8", f"if {_ARRAY} and {{x}}.dtype.kind == 'u': {_SPOIL}"),
        (
            "complex64",
            f"if {_ARRAY}: {{x}} = jnp.conj({{x}}) if {{x}}.dtype.kind == 'c' else {{x}}",
        ),
    ],
    "rank": [
        ("any rank", f"if {_ARRAY} and {{x}}.ndim > 5: {_SPOIL}"),
        ("any rank", f"if {_ARRAY} and len({{x}}.shape) == 7: {_SPOIL}"),
    ],
}
# The mutants that no valid call can tell from torchax 0.0.13, which are therefore not tried.
# The reasons are model-labelled, from its source.
EQUIVALENT = {
    "_aten_acosh:2334": "its decorator has made the integer a float",
    "_aten_special_modified_bessel_i1:4080": "its decorator has made the integer a float",
    "_aten_special_i1e:3939": "its decorator has made the integer a float",
    "_aten_bernoulli:3712": "it reads only the shape of what was changed",
    "_aten_normal:3818": "it reads only the shape of what was changed",
    "repeat_interleave:395": "PyTorch takes repeats of one dimension only",
    "_aten_cauchy_:125": "it overwrites the values that were changed",
    "_aten_uniform:3832": "it reads only the shape of what was changed",
    "_aten_local_scalar_dense:3679": "it could not be traced before either",
    "empty_strided:345": "the size is never an array of floats",
    "rand:364": "a size by keyword raises with and without that branch",
    "one_hot:154": "PyTorch takes no floats for it",
    "_aten_avg_pool:2204": "the divisor that lost its batch axis is broadcast to the same values",
    "_aten_exponential_:170": "it overwrites the values that were changed",
    "_aten_expm1:2737": "beyond 1e9 either way, expm1 is infinite or -1 with and without the clip",
    "_aten_embedding_renorm_:572": "it could not be traced before either",
}


@dataclass(frozen=True)
class Mutant:
    file: str
    function: str
    op: str
    kind: str
    change: str
    # The lines of the file to replace, and the function that takes their place.
    first: int
    last: int
    source: str

    @property
    def edit(self) -> Edit:
        lines = tuple(self.source.encode().split(b"\n"))
        # Some functions share a name.
        return Edit(f"{self.function}:{self.first}", self.file, self.first - 1, self.last, lines)


def draw(tree: dict[str, bytes], seed: int) -> list[Mutant]:
    """One for each registered function that any fault applies to, in random order."""
    generator, found = random.Random(seed), []
    for file in FILES:
        for node in ast.parse(tree[file]).body:
            decorators = " ".join(map(ast.unparse, getattr(node, "decorator_list", ())))
            if not (named := re.search(r"\b(?:op|register_function)\(([\w.]+)", decorators)):
                continue
            op = named[1].removeprefix("torch.ops.")
            traits = set() if "is_jax_function=False" in decorators else _traits(op, node)
            options = {kind: list(_faults(node, kind, traits)) for kind in (*KINDS, *RARE_KINDS)}
            if kinds := [kind for kind in options if options[kind]]:
                kind = generator.choice(kinds)
                change, changed = generator.choice(options[kind])
                span = (node.decorator_list[0].lineno, node.end_lineno)
                found.append(Mutant(file, node.name, op, kind, change, *span, ast.unparse(changed)))
    generator.shuffle(found)
    return found


def chosen(drawn: list[Mutant]) -> list[Mutant]:
    """The first of any kind, then enough of the rare kinds to make up a third of all faults."""
    rare = [each for each in drawn[_ANY_KIND:] if each.kind in RARE_KINDS]
    return drawn[:_ANY_KIND] + rare[:_FURTHER_RARE]


def _traits(op: str, node: ast.FunctionDef) -> set[str]:
    """What PyTorch says that the op takes, so that few faults are put where they cannot matter."""
    import torch

    from opcov.records.op_stems import stem
    from opcov.tracers.loading.opinfo import entries

    name = stem(op)
    if not node.args.args or re.search(r"_like$|^new_|^sym_", name):
        return set()
    entry = next((e for n, e in entries().items() if name in map(stem, n.split("."))), None)
    if op.startswith("aten."):
        packet = getattr(torch.ops.aten, op.split(".")[1])
        schemas = (getattr(packet, overload)._schema for overload in packet.overloads())
        if not any(s.arguments and str(s.arguments[0].type) == "Tensor" for s in schemas):
            return set()
    elif entry is None or entry.is_factory_function:
        return set()
    traits = {"tensor", *(each.arg for each in node.args.args if each.arg == "dim")}
    if entry is not None:
        traits |= {str(dtype).removeprefix("torch.") for dtype in entry.supported_dtypes("cpu")}
        traits |= {"any rank"} if "float32" in traits and _takes_any_rank(entry) else set()
        # An op that has no gradient mostly returns bools or indices, whatever its input's dtype.
        traits = (
            traits | {"gradient"} if entry.supports_autograd else traits - {"bfloat16", "int64"}
        )
    return traits


def _takes_any_rank(entry: Any) -> bool:
    import torch

    for sample in entry.sample_inputs("cpu", torch.float32):
        with contextlib.suppress(Exception):
            high = sample.input.reshape(*[1] * (7 - sample.input.dim()), *sample.input.shape)
            entry.op(high, *sample.args, **sample.kwargs)
            return True
    return False


def _faults(node: ast.FunctionDef, kind: str, traits: set[str]) -> Iterator[tuple[str, ast.AST]]:
    own = list(_edits_in_place(node, kind))
    yield from own
    for needed, template in () if own and kind == "value" else _PROLOGUES[kind]:
        if needed in traits:
            changed, statement = copy.deepcopy(node), template.format(x=node.args.args[0].arg)
            changed.body.insert(ast.get_docstring(node) is not None, ast.parse(statement).body[0])
            yield statement, changed


def _edits_in_place(node: ast.FunctionDef, kind: str) -> Iterator[tuple[str, ast.AST]]:
    def parts(function: ast.FunctionDef) -> list[ast.AST]:
        guards = (ast.Raise, ast.Assert)
        pending, found = list(function.body), []
        while pending:
            part = pending.pop()
            refuses = isinstance(part, ast.If) and isinstance(part.body[0], guards)
            is_dead = isinstance(part, ast.If) and "_jax_version" in ast.unparse(part.test)
            if not (isinstance(part, guards) or refuses or is_dead):
                found.append(part)
                pending += ast.iter_child_nodes(part)
        return found

    for at, original in enumerate(parts(node)):
        if _edit(copy.copy(original), kind):
            changed = copy.deepcopy(node)
            part = parts(changed)[at]
            before = ast.unparse(part).partition("\n")[0]
            _edit(part, kind)
            yield f"{before} -> {ast.unparse(part).splitlines()[0]}", changed
    if kind == "dtype" and "promote_int_input" in ast.unparse(node.decorator_list[-1]):
        changed = copy.deepcopy(node)
        changed.decorator_list[-1] = ast.parse(
            "lambda f: lambda x, *a, **k: f(x, *a, **k).astype(x.dtype)", mode="eval"
        ).body
        yield "integers are not promoted", changed


def _edit(part: ast.AST, kind: str) -> bool:
    match kind, part:
        case "value", ast.BinOp(op=operator) if type(operator) in _OPERATORS:
            part.op = _OPERATORS[type(operator)]()
        case "value", ast.Attribute(ast.Name("jnp"), name) if name in _SWAPS:
            part.attr = _SWAPS[name]
        case "value", ast.Constant(bool(value)):
            part.value = not value
        case "value", ast.Constant(int(value) | float(value)):
            part.value = value + 1
        case "edge", ast.If(test, orelse=[]) if not isinstance(test, ast.Constant):
            part.test = ast.Constant(False)
        case _:
            return False
    return True
