"""Ways to edit a scratch copy of torchax, such as pull requests make."""

import ast
import importlib.util
import shutil
from collections.abc import Callable
from pathlib import Path

Edit = Callable[[Path], None]
LOWERINGS = "ops/jaten.py"
# Lowerings that depend on other code in each of the ways that a cache could overlook.
_ADDED = """
_GAIN = 1.0
_GAINS = {"cos": 1.0}

@jax.jit
def _compiled_helper(x):
  return _behind_compiled(x)

def _behind_compiled(x):
  return x * 1.0

@functools.cache
def _remembered():
  return 1.0

def _in_table(x):
  return x * 1.0

def _with_default(x, gain=1.0):
  return x * gain

def _wrapping(function):
  return lambda *args: function(*args) * 1.0

_HELPERS = [_in_table]

@op(torch.ops.aten.sin)
def _own_sin(x):
  return _compiled_helper(jnp.sin(x)) * _GAIN

@op(torch.ops.aten.cos)
def _own_cos(x):
  return _compiled_helper(jnp.cos(x)) * _GAINS["cos"] * _remembered()

@op(torch.ops.aten.sinh)
@_wrapping
def _own_sinh(x):
  return _HELPERS[0](jnp.sinh(x))

@op(torch.ops.aten.cosh)
def _own_cosh(x):
  return _with_default(jnp.cosh(x)) * abs(1.0)

@op(torch.ops.aten.atan)
def _own_atan(x):
  return _not_yet_written(x)
"""


def scratch_copy(folder: Path, with_additions: bool = False) -> Path:
    spec = importlib.util.find_spec("torchax")
    assert spec is not None and spec.origin is not None
    package = folder / "torchax"
    shutil.rmtree(package, ignore_errors=True)
    shutil.copytree(Path(spec.origin).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    if with_additions:
        append(_ADDED)(package)
    return package


def append(text: str, file: str = LOWERINGS) -> Edit:
    return _on_text(file, lambda source: f"{source}\n{text}\n")


def swap(old: str, new: str, file: str = LOWERINGS) -> Edit:
    return _on_text(file, lambda source: source.replace(old, new))


def scale(function: str, file: str = LOWERINGS) -> Edit:
    """Make all that a function returns 1% too large."""

    def change(definition: ast.FunctionDef) -> None:
        for node in ast.walk(definition):
            if isinstance(node, ast.Return) and node.value:
                node.value = ast.BinOp(node.value, ast.Mult(), ast.Constant(1.01))

    return _on_function(file, function, change)


def prepend(function: str, statement: str, file: str = LOWERINGS) -> Edit:
    return _on_function(
        file, function, lambda node: node.body.insert(0, ast.parse(statement).body[0])
    )


def undecorate(function: str, position: int, file: str = LOWERINGS) -> Edit:
    return _on_function(file, function, lambda node: node.decorator_list.pop(position))


def _on_text(file: str, change: Callable[[str], str]) -> Edit:
    def edit(package: Path) -> None:
        before = (package / file).read_text()
        assert change(before) != before, "the edit changes nothing"
        (package / file).write_text(change(before))

    return edit


def _on_function(file: str, name: str, change: Callable[[ast.FunctionDef], object]) -> Edit:
    def rewritten(source: str) -> str:
        tree = ast.parse(source)
        found = [n for n in ast.walk(tree) if isinstance(n, ast.FunctionDef) and n.name == name]
        change(found[-1])
        return ast.unparse(ast.fix_missing_locations(tree))

    return _on_text(file, rewritten)


_FAIL = "raise ValueError('edited')"
EDITS: dict[str, Edit] = {
    "body: tanh": scale("_aten_tanh"),
    "body: gelu": scale("_aten_gelu"),
    "body: cumsum": scale("_aten_cumsum"),
    "body: mul, which decompositions reach": scale("_aten_mul"),
    "body: exp raises": prepend("_aten_exp", _FAIL),
    "body: a known failure raises": prepend("_aten_logcumsumexp", _FAIL),
    "body: an override": scale("pad", "ops/jtorch.py"),
    "body: a lowering that no case reaches": scale("_aten_erf"),
    "body: a default argument": swap("gain=1.0", "gain=1.5"),
    "helper: of pooling": prepend("pool", _FAIL),
    "helper: of reductions": scale("_with_reduction_scalar"),
    "helper: under jax.jit": scale("_compiled_helper"),
    "helper: behind one under jax.jit": scale("_behind_compiled"),
    "helper: under functools.cache": scale("_remembered"),
    "helper: reached through a list": scale("_in_table"),
    "helper: of in-place ops": prepend("__call__", _FAIL, "ops/op_base.py"),
    "helper: a tensor method": prepend("flatten", _FAIL, "tensor.py"),
    "helper: one that was undefined": append("def _not_yet_written(x):\n  return jnp.arctan(x)"),
    "helper: defined again below": append("def _with_default(x):\n  return 2 * x"),
    "helper: hides a builtin": append("def abs(x):\n  return 2.0"),
    "constant: a number": swap("_GAIN = 1.0", "_GAIN = 1.1"),
    "constant: in a dict": swap('{"cos": 1.0}', '{"cos": 1.1}'),
    "constant: set from another file": append("jaten._GAIN = 3.0", "ops/jtorch.py"),
    "decorator: removed": undecorate("_aten_sqrt", 1),
    "decorator: added": swap("def _own_cosh", "@op_base.convert_dtype()\ndef _own_cosh"),
    "decorator: its body": swap("function(*args) * 1.0", "function(*args) * 1.2"),
    "decorator: a flag": swap(
        "aten.cosh)\ndef _own", "aten.cosh, is_jax_function=False)\ndef _own"
    ),
    "registration: removed": undecorate("_aten_cumsum", 0),
    "registration: an override removed": undecorate("pad", 0, "ops/jtorch.py"),
    "registration: moved to another op": swap("aten.cosh)\ndef _own", "aten.tanh)\ndef _own"),
    "registration: added for a missing op": append(
        "@op(torch.ops.aten.exp_, is_jax_function=False)\ndef _own_exp_(x):\n"
        "  return x.copy_(x.exp())"
    ),
    "registration: added for one overload": append(
        "@op(torch.ops.aten.tanh.default)\ndef _own_tanh(x):\n  return x"
    ),
    "registration: added as an override": append(
        "@register_function(torch.tanh)\ndef _own_tanh(x):\n  return x", "ops/jtorch.py"
    ),
    "registration: a decomposition": append(
        "DECOMPOSITIONS[torch.ops.aten.exp_.default] = lambda x: x", "decompositions.py"
    ),
    "no change: a comment": swap("import jax\n", "# A remark.\n\nimport jax\n"),
    "no change: a renamed lowering": swap("_aten_logcumsumexp", "_aten_running_logsumexp"),
}
