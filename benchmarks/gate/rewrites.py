"""Harmless rewrites of torchax 0.0.13's lowerings. None of them may fail a gate."""

import ast
import random
import re
from collections.abc import Callable

FILE = "torchax/ops/jaten.py"
# These compute the same in another way, so that most of them give another jaxpr.
_BY_HAND = [
    ("jax.nn.silu(x)", "x * jax.lax.logistic(x)"),
    ("return -1 * x", "return jnp.negative(x)"),
    ("jax.lax.rsqrt(x)", "1 / jnp.sqrt(x)"),
    ("jnp.log10(x)", "jnp.log(x) * (1 / math.log(10))"),
    ("jnp.isnan(input)", "input != input"),
    ("jnp.not_equal(x, y)", "~jnp.equal(x, y)"),
    ("return self >= other", "return jnp.less_equal(other, self)"),
    ("return jnp.outer(a, b)", "return a[:, None] * b[None, :]"),
    ("jnp.stack(tensors, dim)", "jnp.concatenate([jnp.expand_dims(t, dim) for t in tensors], dim)"),
    ("return jnp.logical_not(self)", "return self == 0"),
    ("jnp.logical_xor(self, other)", "(self != 0) != (other != 0)"),
    ("jnp.minimum(self, other)", "jnp.minimum(other, self)"),
    ("jax.nn.leaky_relu(x, negative_slope)", "jnp.where(x < 0, x * negative_slope, x)"),
    ("jnp.isfinite(x)", "~(jnp.isnan(x) | jnp.isinf(x))"),
    ("return jnp.dot(x, y)", "return jnp.einsum('i,i->', y, x)"),
    ("jnp.logaddexp(self, other)", "jnp.logaddexp(other, self)"),
    ("jnp.ceil(self).astype(self.dtype)", "(-jnp.floor(-(self * 1))).astype(self.dtype)"),
    ("jnp.triu(m, k)", "jnp.swapaxes(jnp.tril(jnp.swapaxes(m, -1, -2), -k), -1, -2)"),
    ("(input - mean) * rstd\n\n  # Apply", "rstd * (input - mean)\n\n  # Apply"),
    (
        "return jax.nn.softmax(x, dim)",
        "e = jnp.exp(x - jax.lax.stop_gradient(x.max(dim, keepdims=True, initial=-jnp.inf)))\n"
        "  return e / e.sum(dim, keepdims=True)",
    ),
    ("jnp.cumsum(x, y, dtype)", "jnp.moveaxis(jnp.cumsum(jnp.moveaxis(x, y, 0), 0, dtype), 0, y)"),
    ("jnp.hypot(input, other)", "jnp.hypot(other, input)"),
]
_COUNT = 40


def _rename_locals(node: ast.FunctionDef) -> str:
    names = [each for each in ast.walk(node) if isinstance(each, ast.Name)]
    parameters = {each.arg for each in ast.walk(node) if isinstance(each, ast.arg)}
    stored = {each.id for each in names if isinstance(each.ctx, ast.Store)} - parameters
    for each in names:
        each.id += "_value" * (each.id in stored)
    node.name += "_lowering" * (not stored)
    return ast.unparse(node) + ("" if stored else f"\n{node.name[:-9]} = {node.name}")


def _name_results(node: ast.FunctionDef) -> str:
    source = ast.unparse(node)
    return re.sub(r"(?m)^( +)return (.+)$", r"\1outcome = \2\n\1return outcome", source)


def _extract_helper(node: ast.FunctionDef) -> str:
    decorators, name = node.decorator_list, node.name
    node.decorator_list, node.name = [], f"{name}_body"
    head = "".join(f"@{ast.unparse(each)}\n" for each in decorators)
    caller = f"def {name}(*args, **kwargs):\n    return {node.name}(*args, **kwargs)"
    return f"{ast.unparse(node)}\n{head}{caller}"


_MECHANICAL: list[Callable[[ast.FunctionDef], str]] = [
    _rename_locals,
    _name_results,
    _extract_helper,
]


def draw(tree: dict[str, bytes], seed: int) -> dict[str, bytes]:
    """By name, the rewritten file: those above, and mechanical ones of random lowerings."""
    source, found = tree[FILE].decode(), {}
    for old, new in _BY_HAND:
        assert old in source, old
        found[new.partition("\n")[0]] = source.replace(old, new, 1).encode()
    lowerings = [
        node
        for node in ast.parse(source).body
        if any(ast.unparse(each).startswith("op(") for each in getattr(node, "decorator_list", ()))
    ]
    lines = source.split("\n")
    for at, node in enumerate(random.Random(seed).sample(lowerings, _COUNT - len(found))):
        rewrite, first = _MECHANICAL[at % len(_MECHANICAL)], node.decorator_list[0].lineno
        name = f"{rewrite.__name__.strip('_')} in {node.name}"
        parts = [*lines[: first - 1], rewrite(node), *lines[node.end_lineno :]]
        found[name] = "\n".join(parts).encode()
    return found
